"""Makes the private signal queues, and removes those that a killed daemon left behind.

A queue outlives its processes. So a daemon draws all its keys at start, and lists them beside its
socket: a line with the format's version, then a key on each line.
"""

import contextlib
import os
import secrets
from collections import deque
from pathlib import Path

import sysv_ipc

from kvxferd._core import limits
from kvxferd._daemon.runtime import logs

_HEADING = "kvxferd queues 1"
_KEYS = limits.ENGINE_CONNECTIONS_MAX + 64  # with spares for keys that others hold


class OwnQueues:
    """Make and close it only while holding the socket's lock. Nothing else touches the file."""

    def __init__(self, socket: str) -> None:
        self._path = Path(f"{socket}.queues")
        if removed := sum(map(_remove_left_behind, self._read_keys())):
            logs.info("removed the signal queues of a killed daemon", queues=removed)
        # sysv_ipc's own random keys have 15 bits, which an engine's key could easily hit.
        self._free = deque(secrets.SystemRandom().sample(range(1 << 30, 1 << 31), _KEYS))
        self._write_keys()

    def create(self) -> sysv_ipc.MessageQueue:
        for _ in range(len(self._free)):
            self._free.rotate(-1)
            try:
                queue = sysv_ipc.MessageQueue(self._free[-1], sysv_ipc.IPC_CREX, 0o600)
            except sysv_ipc.ExistentialError:
                continue
            except (sysv_ipc.Error, OSError) as error:
                raise OSError(f"cannot create a signal queue ({error}); see `ipcs -l`") from None
            self._free.pop()
            return queue
        raise OSError("other programs hold the keys for signal queues; restart the daemon")

    def remove(self, queue: sysv_ipc.MessageQueue) -> None:
        with contextlib.suppress(sysv_ipc.Error):
            queue.remove()
        self._free.append(queue.key)

    def close(self) -> None:
        if len(self._free) == _KEYS:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _read_keys(self) -> list[int]:
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                ours = os.fstat(file.fileno()).st_uid == os.geteuid()
                heading, *keys = file.read(1 << 20).splitlines()
            return [int(key) for key in keys] if ours and heading == _HEADING else []
        except (OSError, ValueError):
            return []

    def _write_keys(self) -> None:
        fresh = self._path.with_suffix(".queues-new")
        try:
            fresh.unlink(missing_ok=True)
            with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                print(_HEADING, *self._free, sep="\n", file=file)
            fresh.replace(self._path)
        except OSError as error:
            logs.warning("cannot list the signal queues, so a kill would leak them", error=error)


def _remove_left_behind(key: int) -> bool:
    with contextlib.suppress(sysv_ipc.Error, OSError, ValueError):
        queue = sysv_ipc.MessageQueue(key)
        if key >> 30 == 1 and (queue.cuid, queue.mode & 0o777) == (os.geteuid(), 0o600):
            queue.remove()
            return True
    return False
