"""A rank inside the daemon that sends the test pattern. It exists only while that is asked for."""

import asyncio
import contextlib
import itertools
import os
from typing import Protocol

from kvxferd import _native
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.cache_map import arrange, segment_sites
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import client, pattern
from kvxferd._core.protocol.framing import Message
from kvxferd._core.transfer.rendezvous import PullRecord
from kvxferd._daemon.ranks.attached_rank import AttachedRank, RankMemory
from kvxferd._daemon.ranks.rank_table import RankTable
from kvxferd._memory import reopen_read_only, sealed_memfd

_SENDS_MAX = 4
_SEND_SECONDS = 30.0
_LINGER_SECONDS = 2.0
_DESC = RankDescriptor(pattern.MODEL, "pattern", Rank(), pattern.LAYOUT, 0, pattern.LAYOUT.layers)
_GONE = Failure(Reason.ENGINE_LOST, "the test pattern is gone")


class _Sends(Protocol):
    def attach(self, attached: AttachedRank) -> None: ...

    def open(self, attached: AttachedRank, call: client.Send, held: bool) -> None: ...

    def detach(self, attached: AttachedRank, failure: Failure) -> None: ...


class PatternRank:
    def __init__(self, ranks: RankTable, sends: _Sends) -> None:
        self._ranks, self._sends = ranks, sends
        self._attached: AttachedRank | None = None
        self._held = contextlib.ExitStack()
        self._handles = itertools.count(1)
        self._entries: dict[int, int] = {}  # the control entry of each open send, by handle
        self._leaving: asyncio.TimerHandle | None = None

    def offer(self, pull: PullRecord) -> Failure | None:
        """Opens the send that this pull asks for, or returns why not."""
        if len(self._entries) == _SENDS_MAX:
            detail = f"a daemon sends its test pattern to {_SENDS_MAX} peers at a time"
            return Failure(Reason.OVERLOADED, detail)
        try:
            self._attached = self._attached or self._attach()
        except (OSError, RuntimeError) as error:
            self._held.close()
            return Failure(Reason.OVERLOADED, f"cannot make the test pattern: {error}")
        handle = next(self._handles)
        entry = self._entries[handle] = min(set(range(_SENDS_MAX)) - set(self._entries.values()))
        self._control_table.open(entry, handle)
        table = [block % pattern.PERIOD for block in range(pattern.BLOCKS_MAX)]
        tokens = len(table) * pattern.LAYOUT.block_size
        call = client.Send(handle, entry, pull.request, table, tokens, tokens, None, _SEND_SECONDS)
        self._sends.open(self._attached, call, held=False)
        return None

    def _attach(self) -> AttachedRank:
        places = arrange(_DESC, [pattern.PERIOD])
        cache_fd, table_fd, progress_fd = (
            self._keep(sealed_memfd("kvxferd-pattern", size))
            for size in (places.size, _native.CONTROL_TABLE_BYTES, _native.DEVICE_PROGRESS_BYTES)
        )
        for layer, plane in pattern.PLANES:
            os.pwrite(cache_fd, pattern.content(layer, plane), places.sites[layer][plane].offset)
        self._control_table = table = _native.ControlTable(table_fd)
        cache = _native.KvCache(cache_fd, table, [pattern.PERIOD], segment_sites(_DESC, places))
        read_only = [self._keep(reopen_read_only(fd)) for fd in (cache_fd, table_fd)]
        memory = RankMemory(cache, _native.DeviceProgress(progress_fd), None, read_only)
        attached = self._ranks.create(_DESC, os.geteuid(), memory, self._hear)
        self._sends.attach(attached)
        return attached

    def _keep(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    def _hear(self, message: Message) -> None:
        assert isinstance(message, client.Ended)
        del self._entries[message.handle]
        if self._leaving is not None:
            self._leaving.cancel()
        self._leaving = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._detach)

    def _detach(self) -> None:
        if self._attached is not None and not self._entries:
            attached, self._attached = self._attached, None
            self._sends.detach(attached, _GONE)
            attached.close(_GONE)
            del self._control_table
            self._held.close()
