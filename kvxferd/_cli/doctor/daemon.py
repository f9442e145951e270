"""Checks the running daemon, or else whether one could start."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._cli.errors import CommandError
from kvxferd._cli.operator.status import fetch_overview
from kvxferd._core.protocol.overview import Details, Overview
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.runtime import sockets
from kvxferd._daemon.runtime.errors import StartError

_OLD_SECONDS = 60


def examine(config: Config) -> tuple[list[Finding], Overview | None]:
    try:
        answer = fetch_overview(config.socket)
    except CommandError as error:
        if "no kvxferd daemon is running" in str(error):
            return list(_absent(config)), None
        fix = "Restart it if it is silent. To be let in, run this as its user or in socket_group."
        return [failure(error, fix)], None
    if answer.details is None:
        return [warning("it is older than this command", "Restart it, to upgrade it.")], None
    return list(_running(answer.details)), answer


def _running(details: Details) -> Iterator[Finding]:
    if details.state == "wedged":
        yield failure("a thread that moves KV has stopped", "Restart the daemon, and report this.")
    else:
        counts = f"ranks: {len(details.ranks)}, links: {len(details.peers)}"
        yield fine(f"{details.version} at {details.address} is {details.state}; {counts}")
    if details.reload_problem:
        yield warning(
            f"it runs with an earlier config: {details.reload_problem}",
            "Correct the file and send SIGHUP again, or restart the daemon.",
        )
    fallbacks = Counter((f.title, f.cause, f.fix) for rank in details.ranks for f in rank.fallbacks)
    for (title, cause, fix), count in fallbacks.items():
        yield warning(f"{count} of its ranks go without {title}: {cause}", fix)
    if details.transfers and (oldest := details.transfers[0]).age_seconds > _OLD_SECONDS:
        yield warning(
            f"a {oldest.direction} has been open for {oldest.age_seconds:.0f} s",
            f"See `kvxferd status`, and `{oldest.waits_for}` in docs/diagnosis.md. "
            f"`kvxferd cancel` ends it.",
        )


def _absent(config: Config) -> Iterator[Finding]:
    yield warning(
        f"none is running at {config.socket}",
        "Start `kvxferd serve`, or give this command the config of the one that runs.",
    )
    for key, address in (("listen", config.listen), ("metrics.listen", config.metrics.listen)):
        try:
            sockets.listen_tcp(address, key).close()
        except StartError as error:
            yield failure(error, f"Free that address, or set another in {key}.")
    folder = next(path for path in Path(config.socket).absolute().parents if os.path.exists(path))
    if not os.access(folder, os.W_OK | os.X_OK):
        yield warning(
            f"this user cannot make the socket in {folder}",
            "The systemd unit and the chart see to that. Otherwise, set `socket` to another path.",
        )
