"""The two ends of the Mooncake transport, each a Transfer Engine in a process of its own.

So the reader can be replaced, which is what stops its writes, and no other daemon notices.
"""

import os
import re
import select
import socket
import struct
import threading
import time
import traceback
from collections import deque
from typing import Any, NamedTuple

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._helpers import mooncake_setup
from kvxferd._helpers.process import Staging

# As ReadRequest and ReadAnswer in native/transports/mooncake/inbox.h.
_REQUEST, _ANSWER = struct.Struct("<IIQ64s"), struct.Struct("<II")
_ENGINE_NAME = re.compile(r"([\d.]+|\[[\da-f:.]+\]):\d{1,5}")
# Mooncake's calls that wait for a transfer spin, and it has no way to wake a thread.
_POLL_SECONDS = 100e-6
_SOURCES_MAX = 4 * limits.PEERS_MAX
_FAILED, _READ, _NOT_BEGUN = range(3)
_GREETING, _ANSWERING, _SILENT = range(3)


class Engine:
    """As it is, it serves the outbox to other daemons' readers."""

    def __init__(
        self, memory_fd: int, host: str, protocol: str, devices: list[str], seconds: float
    ) -> None:
        self._engine: Any = mooncake_setup.load(
            "engine", protocol, devices, seconds
        ).TransferEngine()
        self._host = mooncake_setup.start_engine(self._engine, host, protocol, devices)
        self._staging = staging = Staging(memory_fd)
        status = self._engine.register_memory(staging.address, staging.size)
        mooncake_setup.check_registered(status, staging)

    def place(self) -> tuple[str, int]:
        return f"{self._host}:{self._engine.get_rpc_port()}", self._staging.address


class _Read(NamedTuple):
    slot: int
    size: int
    address: int
    source: str
    deadline: float


class Reader(Engine):
    """Takes its requests from the daemon's data threads, and answers each once."""

    def __init__(self, requests_fd: int, **settings: Any) -> None:
        super().__init__(**settings)
        self._seconds: float = settings["seconds"]
        self._requests = socket.socket(fileno=requests_fd)
        self._sources: dict[str, int] = {}
        self._waiting: deque[_Read] = deque()
        self._under_way: dict[int, _Read] = {}  # by Mooncake's batch
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        """Mooncake never forgets a source, so a new process takes over after too many."""
        try:
            while len(self._sources) <= _SOURCES_MAX and self._take_requests():
                for _ in range(len(self._waiting)):
                    self._begin(self._waiting.popleft())
                self._collect()
        finally:
            traceback.print_exc()
            os._exit(1)

    def _take_requests(self) -> bool:
        seconds = _POLL_SECONDS if self._waiting or self._under_way else None
        while select.select([self._requests], [], [], seconds)[0]:
            if not (request := self._requests.recv(_REQUEST.size)):
                return False
            slot, size, address, name = _REQUEST.unpack(request)
            source = name.rstrip(b"\0").decode("ascii", "replace")
            self._waiting.append(
                _Read(slot, size, address, source, time.monotonic() + self._seconds)
            )
            seconds = 0
        return True

    def _begin(self, read: _Read) -> None:
        """A first read blocks all others until its source has answered. So a probe goes first."""
        if read.source not in self._sources and _ENGINE_NAME.fullmatch(read.source):
            self._sources[read.source] = _GREETING
            threading.Thread(target=self._greet, args=[read.source], daemon=True).start()
        state = self._sources.get(read.source, _SILENT)
        if state == _GREETING and time.monotonic() < read.deadline:
            self._waiting.append(read)
            return
        into = self._staging.address + read.slot * _native.FRAME_SLOT_BYTES
        if state == _ANSWERING and (
            batch := self._engine.batch_transfer_async_read(
                read.source, [into], [read.address], [read.size]
            )
        ):
            self._under_way[batch] = read
        else:
            self._answer(read, _FAILED if state == _ANSWERING else _NOT_BEGUN)

    def _greet(self, source: str) -> None:
        self._sources[source] = _ANSWERING if self._engine.send_probe(source) == 0 else _SILENT

    def _collect(self) -> None:
        now = time.monotonic()
        for batch, read in list(self._under_way.items()):
            status = self._engine.transfer_check_status(batch)
            if status != 0 or now > read.deadline:
                del self._under_way[batch]
                self._answer(read, _READ if status == 1 else _FAILED)

    def _answer(self, read: _Read, outcome: int) -> None:
        if outcome != _READ and self._sources.get(read.source) != _GREETING:
            self._sources.pop(read.source, None)
        self._requests.send(_ANSWER.pack(read.slot, outcome))
