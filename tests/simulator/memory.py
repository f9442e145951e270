"""A rank's shared memories, who owns each block of its pool, and what the bytes should be.

Each 32-bit item of KV says where it belongs and who wrote it. Nothing here uses the planner.
"""

import functools
import os
from dataclasses import dataclass, field

import numpy as np

from kvxferd import _native
from kvxferd._core.layout.cache_map import arrange, segment_sites
from kvxferd._memory import sealed_memfd
from simulator import _threads

TOKENS_MAX, PROMPTS, CONTROL_ENTRIES = 12, 16, 64
_TABLE_MAX, _SPARE_TABLES = 6, 3  # two requests have a table each; the spare ones are for the pool
_POOL_BYTES, _RING_BYTES = 1 << 18, 16 << 20
_JUNK = 0xFFFFFFFF
# An item's bits, from the lowest: its place in the prompt's KV, the prompt, the rank, the attempt.
_PROMPT, _WRITER, _ATTEMPT = 16, 20, 24


class _Seat:
    """Mapping memory takes longer than a seed, so the n-th rank of each seed uses the same."""

    def __init__(self):
        sizes = (_POOL_BYTES, _native.CONTROL_TABLE_BYTES, _native.DEVICE_PROGRESS_BYTES)
        self.pool_fd, control_table_fd, device_progress_fd = (
            sealed_memfd("simulated", size) for size in sizes
        )
        self.fds = [
            os.open(f"/proc/self/fd/{fd}", os.O_RDONLY) for fd in (self.pool_fd, control_table_fd)
        ]
        self.control_table, self.device_progress = (
            _native.ControlTable(control_table_fd),
            _native.DeviceProgress(device_progress_fd),
        )
        self.items = np.frombuffer(_native.Mapping(self.pool_fd), np.uint32)
        self.device_progress_bytes = np.frombuffer(_native.Mapping(device_progress_fd), np.uint8)

    @functools.cached_property
    def ring(self):
        return new_ring(_native.RingUse.OWN)


def new_ring(use):
    """Large enough for any shape that `renew_ring` is asked for."""
    fd = sealed_memfd("simulated", _native.ring_file_bytes(_RING_BYTES, use))
    return _native.Ring(fd, _RING_BYTES, use)


_seat = functools.cache(lambda number: _Seat())


@functools.cache
def _pool(seat, rank_desc, blocks, staged):
    """The daemon's view of it, and the tensors as the device copier takes them."""
    cache_map = arrange(rank_desc, [blocks])
    sites = [site for layer in cache_map.sites.values() for site in layer.values()]
    base = seat.items.ctypes.data
    tensors = [(at, base + at, 4, [(blocks * size // 4, 4)]) for at, size, _ in sites]
    fd = None if staged else seat.pool_fd
    return _native.KvCache(
        fd, seat.control_table, [blocks], segment_sites(rank_desc, cache_map)
    ), tensors


@functools.cache
def _geometry(rank_desc, shape, blocks):
    """The pool's size in items; where each token slot's items lie; and what each token's are."""
    shape = dict(shape)
    rank, size, heads, dim = (
        rank_desc.rank,
        shape["block_size"],
        shape["kv_heads"],
        shape["head_dim"],
    )
    held, first = max(heads // rank.tp_size, 1), rank.tp * heads // rank.tp_size
    plane = np.arange(blocks * size * held * dim)
    if shape["order"] == "HND":
        plane = plane.reshape(blocks, held, size, dim).swapaxes(1, 2)
    pool = arrange(rank_desc, [blocks])
    starts = [[pool.sites[layer][name].offset // 4 for name in "kv"] for layer in rank_desc.layers]
    where = np.array(starts)[None, :, :, None] + plane.reshape(blocks * size, 1, 1, held * dim)
    whole = (TOKENS_MAX, shape["layers"], 2, heads, dim)
    places = np.arange(np.prod(whole), dtype=np.uint32).reshape(whole)
    places = places[:, rank_desc.layers, :, first : first + held]
    layers = rank_desc.layer_count
    return (
        pool.size // 4,
        where.reshape(-1, layers, 2 * held * dim),
        places.reshape(TOKENS_MAX, layers, -1),
    )


@dataclass(eq=False)
class Blocks:
    table: list[int]
    where: np.ndarray  # each token's items
    spare: bool
    holders: set = field(default_factory=set)


class Memory:
    def __init__(self, number, rank_desc, shape, pooled, ring_shape):
        """With a ring's slots and their size, the daemon does not map it."""
        self.seat = seat = _seat(number)
        self.rank_desc, self.block_size = rank_desc, shape["block_size"]
        self.control_table, self.device_progress = seat.control_table, seat.device_progress
        self._spare_tables = _SPARE_TABLES if pooled else 0
        self.blocks = blocks = (2 + self._spare_tables) * _TABLE_MAX
        self.pool, self.tensors = _pool(seat, rank_desc, blocks, ring_shape is not None)
        self.ring, self.fds = (seat.ring, []) if ring_shape else (None, seat.fds)
        if ring_shape:
            _threads.renew_ring(seat.ring, *ring_shape)
        size, self._where, self._places = _geometry(rank_desc, tuple(shape.items()), blocks)
        self._items = seat.items[:size]
        self._items.fill(_JUNK)
        seat.device_progress_bytes.fill(0)
        # The pool as the engine last saw it. Two buffers compare much faster than two arrays.
        self._seen_bytes, self._bytes = bytearray(self._items), memoryview(self._items)
        self._seen = np.frombuffer(self._seen_bytes, np.uint32)
        self._free = list(range(blocks))

    def has_spare_blocks(self):
        return self._spare_tables > 0

    def take(self, tokens, rng, spare=False):
        """The blocks that were freed last."""
        size = self.block_size
        self._spare_tables -= spare
        table = [self._free.pop() for _ in range(0, tokens, size)]
        rng.shuffle(table)
        where = self._where[[table[at // size] * size + at % size for at in range(tokens)]]
        return Blocks(table, where, spare)

    def give_back(self, blocks):
        self._free += blocks.table
        self._spare_tables += blocks.spare

    def spoil(self, where):
        self._items[where] = self._seen[where] = _JUNK

    def write(self, blocks, tokens, layers, prompt, attempt):
        writer = self.rank_desc.rank.pp * self.rank_desc.rank.tp_size + self.rank_desc.rank.tp
        stamp = prompt << _PROMPT | writer << _WRITER | attempt << _ATTEMPT
        where = blocks.where[tokens, layers]
        self._items[where] = self._seen[where] = self._places[tokens, layers] | stamp

    def has_changed(self):
        return self._seen_bytes != self._bytes

    def allow(self, where):
        """Takes note of what a daemon may have written."""
        self._seen[where] = self._items[where]

    def prompts_in(self, blocks, start, stop, layers):
        """Whose KV those tokens hold. An item that is out of place counts as no prompt's."""
        found = self._items[blocks.where[start:stop, layers]]
        if (found & (1 << _PROMPT) - 1 != self._places[start:stop, layers]).any():
            return {None}
        return set((found >> _PROMPT & PROMPTS - 1).ravel().tolist())

    def problem(self, blocks, start, stop, layers, prompt):
        found = self._items[blocks.where[start:stop, layers]]
        expected = self._places[start:stop, layers] | prompt << _PROMPT
        if (found & (1 << _WRITER) - 1 != expected).any():
            return "wrong bytes"
        stamps = set((found >> _WRITER).ravel().tolist())
        if len(stamps) > len({stamp % (1 << _ATTEMPT - _WRITER) for stamp in stamps}):
            return "bytes of two attempts"
        return None
