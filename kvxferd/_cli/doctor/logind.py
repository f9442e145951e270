"""Checks whether systemd-logind would remove the signal queues when a user logs out."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvxferd._cli.doctor.findings import Finding, warning

_FOLDERS = ("usr/lib", "usr/local/lib", "run", "etc")  # a later one wins
_SYSTEM_UID_MAX = 999


def examine(uids: Iterable[int], root: Path = Path("/")) -> Iterator[Finding]:
    """`uids` own the queues. logind spares those of root and of system users."""
    hit = sorted({uid for uid in uids if uid > _SYSTEM_UID_MAX})
    if hit and (root / "run/systemd/seats").is_dir() and _removes_ipc(root):
        yield warning(
            f"logind removes the queues of user {', '.join(map(str, hit))} when that user logs out",
            "Set RemoveIPC=no in /etc/systemd/logind.conf and restart systemd-logind, "
            "or run the engines and the daemon as system users.",
        )


def _removes_ipc(root: Path) -> bool:
    folders = [root / folder / "systemd" for folder in _FOLDERS]
    main = [path for folder in folders for path in folder.glob("logind.conf")][-1:]
    drop_ins = {p.name: p for folder in folders for p in folder.glob("logind.conf.d/*.conf")}
    text = ""
    for path in (*main, *(drop_ins[name] for name in sorted(drop_ins))):
        with contextlib.suppress(OSError):
            text += f"{path.read_text(errors='replace')}\n"
    # Distributions build it with different defaults, which their file shows as a comment.
    defaults = re.findall(r"^#RemoveIPC=(\w+)", text, re.M)[:1]
    given = re.findall(r"^[ \t]*RemoveIPC[ \t]*=[ \t]*(\w+)", text, re.M)
    return ["yes", *defaults, *given][-1].lower() not in ("0", "no", "n", "false", "f", "off")
