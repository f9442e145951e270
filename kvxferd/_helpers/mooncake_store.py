"""Mooncake Store. This client lends no memory, so replacing it loses nothing."""

import contextlib
import ctypes
import socket
import threading
from collections.abc import Iterator
from typing import Any

from kvxferd._core.address import Address
from kvxferd._helpers import mooncake_setup
from kvxferd._helpers.process import VendorError
from kvxferd._helpers.store import Store

# Of Mooncake's ErrorCode.
_OUT_OF_RANGE = -600
_NOT_IN_MEMORY = -702  # at a session's start
_ABOUT_THE_OBJECT = range(-799, -699)  # not found, not ready, its lease is over, and the like
_ABOUT_THE_MASTER = (-900, -901)
# A ranged read polls for its end every 10 µs. This much timer slack leaves that time to the copies.
_PR_SET_TIMERSLACK, _SLACK_NS = 29, 300_000
_prctl = ctypes.CDLL(None).prctl
_ETCD = "etcd://"
_DIAL_SECONDS_MAX = 10.0


class MooncakeStore(Store):
    def __init__(
        self,
        memory_fd: int,
        master: str,
        metadata_server: str,
        host: str,
        protocol: str,
        devices: list[str],
        seconds: float,
    ) -> None:
        super().__init__(memory_fd)
        self.threads = {"read": 2}  # the link is busy with one while the other asks the master
        self._in_session: set[str] = set()
        self._session_ended = threading.Condition()
        library = mooncake_setup.load("store", protocol, devices, seconds)
        _check_reachable(master, min(seconds, _DIAL_SECONDS_MAX))
        self._store: Any = library.MooncakeDistributedStore()
        where = mooncake_setup.numeric(host), metadata_server
        if status := self._store.setup(*where, 0, 0, protocol, ",".join(devices), master):
            raise VendorError(
                f"cannot join the store of {master} (error {status}); check that a mooncake_master "
                f"of this Mooncake's version is there, and store.metadata_server"
            )
        status = self._store.register_buffer(self._staging.address, self._staging.size)
        mooncake_setup.check_registered(status, self._staging)

    def remove_all(self, prefix: str) -> None:
        if (status := self._store.remove_by_regex(f"^{prefix}.*", True)) < 0:
            raise _failed("a removal", status)

    def _exists(self, names: list[str]) -> list[bool]:
        found = self._store.batch_is_exist(names)
        if min(found) < 0:
            raise _failed("a lookup", min(found))
        return [status == 1 for status in found]

    def _write(self, names: list[str], addresses: list[int], size: int) -> int:
        statuses: list[int] = self._store.batch_put_from(names, addresses, [size] * len(names))
        for status in set(statuses).intersection(_ABOUT_THE_MASTER):
            raise _failed("a write", status)
        return statuses.count(0)

    def _read(
        self, names: list[str], addresses: list[int], offset: int, size: int
    ) -> list[int] | None:
        _prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_SLACK_NS))
        with self._session(names) as statuses:
            offloaded = [at for at, status in enumerate(statuses) if status == _NOT_IN_MEMORY]
            ready = [at for at, status in enumerate(statuses) if status == 0]
            if len(offloaded) + len(ready) < len(names):
                _judge(statuses)
                return None
            if not ready:
                return offloaded
            names, count = [names[at] for at in ready], len(ready)
            statuses = self._store.batch_get_into_multi_buffer_ranges(
                names, [[addresses[at]] for at in ready], [[size]] * count, [[offset]] * count
            )
        if short := [n for n, got in zip(names, statuses, strict=True) if got == _OUT_OF_RANGE]:
            self._remove(short)
        return offloaded if _judge(statuses) else None

    def _read_whole(self, names: list[str], addresses: list[int], size: int) -> bool:
        """A failure here may be that of one lender's SSD, so it does not count as the store's."""
        sizes = self._store.batch_get_into(names, addresses, [size] * len(names))
        pairs = zip(names, sizes, strict=True)
        if unfit := [name for name, got in pairs if got == _OUT_OF_RANGE or 0 <= got < size]:
            self._remove(unfit)
        return all(got == size for got in sizes)

    def _remove(self, names: list[str]) -> None:
        self._store.batch_remove(names, True)

    @contextlib.contextmanager
    def _session(self, names: list[str]) -> Iterator[list[int]]:
        """A client has one session for a name, so reads of the same object take turns."""
        with self._session_ended:
            self._session_ended.wait_for(lambda: self._in_session.isdisjoint(names))
            self._in_session.update(names)
        try:
            yield self._store.batch_get_session_start(names)
        finally:
            self._store.batch_get_session_end(names)
            with self._session_ended:
                self._in_session.difference_update(names)
                self._session_ended.notify_all()


def _check_reachable(master: str, seconds: float) -> None:
    """Mooncake takes several seconds to give up, and does not say why."""
    for address in master.removeprefix(_ETCD).split(";"):
        try:
            socket.create_connection(Address.parse(address), seconds).close()
        except (OSError, UnicodeError) as error:
            problem = error
        else:
            return
    server, program = ("etcd",) * 2 if _ETCD in master else ("Mooncake master", "mooncake_master")
    raise VendorError(
        f"no {server} answers at {master}: {problem}; start {program} there, or change store.master"
    )


def _judge(statuses: list[int]) -> bool:
    for status in statuses:
        if status < 0 and status != _OUT_OF_RANGE and status not in _ABOUT_THE_OBJECT:
            raise _failed("a read", status)
    return min(statuses) >= 0


def _failed(what: str, status: int) -> VendorError:
    cause = "the master does not answer" if status in _ABOUT_THE_MASTER else f"{what} failed"
    return VendorError(f"{cause} (Mooncake's error {status})")
