"""A rank inside the daemon that sends the test pattern. It exists only while that is asked for."""

import asyncio
import contextlib
import itertools
import os

from kvxferd import _native
from kvxferd._core import messages, pattern
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.meetings import Want
from kvxferd._core.party import Party
from kvxferd._core.pool_map import arrange, strand_sites
from kvxferd._core.rank import Rank
from kvxferd._daemon.node import Node
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.sends import Sends
from kvxferd._memory import reopen_read_only, sealed_memfd

_SENDS_MAX = 4
_SEND_SECONDS = 30.0
_LINGER_SECONDS = 2.0
_PARTY = Party(pattern.MODEL, "pattern", Rank(), pattern.LAYOUT, 0, pattern.LAYOUT.layers)


class PatternRank:
    def __init__(self, node: Node, sends: Sends) -> None:
        self._node = node
        self._sends = sends
        self._resident: Resident | None = None
        self._held = contextlib.ExitStack()
        self._tickets = itertools.count(1)
        self._cells: dict[int, int] = {}  # by ticket
        self._leaving: asyncio.TimerHandle | None = None

    def offer(self, want: Want) -> Failure | None:
        """Opens the send that this want asks for, or returns why not."""
        if len(self._cells) == _SENDS_MAX:
            detail = f"a daemon sends its test pattern to {_SENDS_MAX} peers at a time"
            return Failure(Reason.OVERLOADED, detail)
        try:
            self._resident = self._resident or self._arrive()
        except (OSError, RuntimeError) as error:
            self._held.close()
            return Failure(Reason.OVERLOADED, f"cannot make the test pattern: {error}")
        ticket = next(self._tickets)
        cell = self._cells[ticket] = min(set(range(_SENDS_MAX)) - set(self._cells.values()))
        self._board.open(cell, ticket)
        table = [block % pattern.PERIOD for block in range(pattern.BLOCKS_MAX)]
        tokens = len(table) * pattern.LAYOUT.block_size
        call = messages.Send(ticket, cell, want.request, table, tokens, tokens, None, _SEND_SECONDS)
        self._sends.open(self._resident, call, held=False)
        return None

    def _arrive(self) -> Resident:
        places = arrange(_PARTY, [pattern.PERIOD])
        pool_fd, board_fd, pulse_fd = (
            self._keep(sealed_memfd("kvxferd-pattern", size))
            for size in (places.size, _native.BOARD_BYTES, _native.PULSE_BYTES)
        )
        for layer, plane in pattern.PLANES:
            os.pwrite(pool_fd, pattern.content(layer, plane), places.sites[layer][plane].offset)
        self._board = _native.Board(board_fd)
        pool = _native.Pool(pool_fd, self._board, [pattern.PERIOD], strand_sites(_PARTY, places))
        lent = [self._keep(reopen_read_only(fd)) for fd in (pool_fd, board_fd)]
        pulse, uid = _native.Pulse(pulse_fd), os.geteuid()
        resident = Resident(self._node, _PARTY, uid, pool, pulse, None, lent, self._hear)
        self._sends.table.attach(_PARTY)
        return resident

    def _keep(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    def _hear(self, message: messages.Message) -> None:
        assert isinstance(message, messages.Ended)
        del self._cells[message.handle]
        if self._leaving is not None:
            self._leaving.cancel()
        self._leaving = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._leave)

    def _leave(self) -> None:
        if self._resident is not None and not self._cells:
            resident, self._resident = self._resident, None
            self._sends.detach(resident, Failure(Reason.ENGINE_LOST, "the test pattern is gone"))
            resident.close()
            del self._board
            self._held.close()
