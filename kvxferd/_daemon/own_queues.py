"""Makes the private signal queues, and removes those that a killed daemon left behind.

A queue outlives its processes. So each key is noted beside the daemon's socket before its queue is
made: a line with the format's version, then a key on each line.
"""

import contextlib
import os
import secrets
from pathlib import Path

import sysv_ipc

from kvxferd._daemon import logs

_HEADING = "kvxferd queues 1"


class OwnQueues:
    """Make it only while holding the socket's lock."""

    def __init__(self, socket: str) -> None:
        self._path = Path(f"{socket}.queues")
        self._keys: set[int] = set()
        if removed := sum(map(_remove_left_behind, self._noted())):
            logs.info("removed the signal queues of a killed daemon", queues=removed)
        self._note()

    def create(self) -> sysv_ipc.MessageQueue:
        """sysv_ipc's own random keys have 15 bits, which an engine's key could easily hit."""
        while True:
            key = 1 << 30 | secrets.randbits(30)
            if key in self._keys:
                continue
            self._keys.add(key)
            self._note()
            try:
                return sysv_ipc.MessageQueue(key, sysv_ipc.IPC_CREX, 0o600)
            except (sysv_ipc.Error, OSError) as error:
                self._keys.remove(key)
                if not isinstance(error, sysv_ipc.ExistentialError):
                    raise OSError(
                        f"cannot create a signal queue ({error}); see `ipcs -l`"
                    ) from None

    def remove(self, queue: sysv_ipc.MessageQueue) -> None:
        with contextlib.suppress(sysv_ipc.Error):
            queue.remove()
        self._keys.discard(queue.key)
        self._note()

    def _noted(self) -> list[int]:
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                ours = os.fstat(file.fileno()).st_uid == os.geteuid()
                heading, *keys = file.read(1 << 20).splitlines()
            return [int(key) for key in keys] if ours and heading == _HEADING else []
        except (OSError, ValueError):
            return []

    def _note(self) -> None:
        fresh = self._path.with_suffix(".queues-new")
        try:
            fresh.unlink(missing_ok=True)
            if not self._keys:
                self._path.unlink(missing_ok=True)
                return
            with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                print(_HEADING, *self._keys, sep="\n", file=file)
            fresh.replace(self._path)
        except OSError as error:
            logs.warning("cannot note the signal queues, so a kill would leak them", error=error)


def _remove_left_behind(key: int) -> bool:
    with contextlib.suppress(sysv_ipc.Error, OSError, ValueError):
        queue = sysv_ipc.MessageQueue(key)
        if key >> 30 == 1 and (queue.cuid, queue.mode & 0o777) == (os.geteuid(), 0o600):
            queue.remove()
            return True
    return False
