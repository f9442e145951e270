"""A rank's shared memories, who owns each block of its pool, and what the bytes should be.

Each 32-bit item of KV says where it belongs and who wrote it. Nothing here uses the planner.
"""

import functools
import os

import numpy as np

from kvxferd import _native
from kvxferd._core.pool_map import arrange, strand_sites
from kvxferd._memory import sealed_memfd

BLOCKS, TOKENS_MAX, CELLS = 12, 12, 16  # blocks for two open requests
_POOL_BYTES = 1 << 18
_JUNK = 0xFFFFFFFF
# An item's bits, from the lowest: its place in the prompt's KV, the prompt, the rank, the attempt.
_PROMPT, _WRITER, _ATTEMPT = 16, 20, 24


class _Seat:
    """Mapping memory takes longer than a seed, so the n-th rank of each seed uses the same."""

    def __init__(self):
        sizes = (_POOL_BYTES, _native.BOARD_BYTES, _native.PULSE_BYTES)
        self.pool_fd, board_fd, pulse_fd = (sealed_memfd("simulated", size) for size in sizes)
        self.fds = [os.open(f"/proc/self/fd/{fd}", os.O_RDONLY) for fd in (self.pool_fd, board_fd)]
        self.board, self.pulse = _native.Board(board_fd), _native.Pulse(pulse_fd)
        self.items = np.frombuffer(_native.Mapping(self.pool_fd), np.uint32)
        self.pulse_bytes = np.frombuffer(_native.Mapping(pulse_fd), np.uint8)


_seat = functools.cache(lambda number: _Seat())


@functools.cache
def _pool(seat, party):
    return _native.Pool(
        seat.pool_fd, seat.board, [BLOCKS], strand_sites(party, arrange(party, [BLOCKS]))
    )


@functools.cache
def _geometry(party, shape):
    """The pool's size in items; where each token slot's items lie; and what each token's are."""
    shape = dict(shape)
    rank, size, heads, dim = party.rank, shape["block_size"], shape["kv_heads"], shape["head_dim"]
    held, first = max(heads // rank.tp_size, 1), rank.tp * heads // rank.tp_size
    plane = np.arange(BLOCKS * size * held * dim)
    if shape["order"] == "HND":
        plane = plane.reshape(BLOCKS, held, size, dim).swapaxes(1, 2)
    pool = arrange(party, [BLOCKS])
    starts = [[pool.sites[layer][name].offset // 4 for name in "kv"] for layer in party.layers]
    where = np.array(starts)[None, :, :, None] + plane.reshape(BLOCKS * size, 1, 1, held * dim)
    whole = (TOKENS_MAX, shape["layers"], 2, heads, dim)
    places = np.arange(np.prod(whole), dtype=np.uint32).reshape(whole)
    places = places[:, party.layers, :, first : first + held]
    layers = party.layer_count
    return (
        pool.size // 4,
        where.reshape(-1, layers, 2 * held * dim),
        places.reshape(TOKENS_MAX, layers, -1),
    )


class Memory:
    def __init__(self, number, party, shape):
        seat = _seat(number)
        self.party, self.pool = party, _pool(seat, party)
        self.board, self.pulse, self.fds = seat.board, seat.pulse, seat.fds
        self.block_size = shape["block_size"]
        size, self._where, self._places = _geometry(party, tuple(shape.items()))
        self._items = seat.items[:size]
        self._items.fill(_JUNK)
        seat.pulse_bytes.fill(0)
        # The pool as the engine last saw it. Two buffers compare much faster than two arrays.
        self._seen_bytes, self._bytes = bytearray(self._items), memoryview(self._items)
        self._seen = np.frombuffer(self._seen_bytes, np.uint32)
        self._free = list(range(BLOCKS))

    def take(self, tokens, rng):
        """A table of the blocks that were freed last, and where each token's items lie."""
        size = self.block_size
        table = [self._free.pop() for _ in range(0, tokens, size)]
        rng.shuffle(table)
        return table, self._where[[table[at // size] * size + at % size for at in range(tokens)]]

    def give_back(self, table, where):
        self._items[where] = self._seen[where] = _JUNK
        self._free += table

    def write(self, where, tokens, layers, prompt, attempt):
        writer = self.party.rank.pp * self.party.rank.tp_size + self.party.rank.tp
        stamp = prompt << _PROMPT | writer << _WRITER | attempt << _ATTEMPT
        where = where[tokens, layers]
        self._items[where] = self._seen[where] = self._places[tokens, layers] | stamp

    def has_changed(self):
        return self._seen_bytes != self._bytes

    def allow(self, where):
        """Takes note of what a daemon may have written."""
        self._seen[where] = self._items[where]

    def problem(self, where, have, layers, prompt):
        """`where` starts at token `have`."""
        found = self._items[where[:, layers]]
        expected = self._places[have : have + len(where), layers] | prompt << _PROMPT
        if (found & (1 << _WRITER) - 1 != expected).any():
            return "wrong bytes"
        stamps = set((found >> _WRITER).ravel().tolist())
        if len(stamps) > len({stamp % (1 << _ATTEMPT - _WRITER) for stamp in stamps}):
            return "bytes of two attempts"
        return None
