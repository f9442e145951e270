"""A rank's blocks. A free one holds only canaries, so any write after done shows."""

import random
from collections import deque

import numpy as np

import kvxferd
from chaos.request import LAYERS, TOKENS_MAX

HEADS, HEAD_WORDS = 4, 8
CANARY = np.uint64(0xA5A5_A5A5_A5A5_A5A5)
_POOL_TOKENS = 12 * TOKENS_MAX
_STARTS = 262_139  # a prime
_REQUEST_WORDS = LAYERS * 2 * TOKENS_MAX * HEADS * HEAD_WORDS
_NOISE = np.frombuffer(random.Random(0).randbytes(8 * (_STARTS + _REQUEST_WORDS)), np.uint64)


class Pool:
    def __init__(self, engine, rank, complain, registered=False, block_size=16, order="NHD"):
        self._complain, self._block_size = complain, block_size
        heads, blocks = HEADS // rank.tp_size, _POOL_TOKENS // block_size
        self._heads = slice(rank.tp * heads, (rank.tp + 1) * heads)
        self._free = deque(range(blocks))
        layout = kvxferd.Layout.attention(
            layers=LAYERS,
            kv_heads=HEADS,
            head_dim=4 * HEAD_WORDS,
            block_size=block_size,
            dtype="float16",
            order=order,
        )
        shape = (blocks, block_size, heads) if order == "NHD" else (blocks, heads, block_size)
        memory = (_register if registered else _allocate)(engine, layout, (*shape, HEAD_WORDS))
        # As [layers, K and V, blocks, tokens, heads, words].
        self._memory = memory if order == "NHD" else memory.swapaxes(3, 4)
        self._memory[:] = CANARY

    def take(self, tokens):
        table = [self._free.popleft() for _ in range(max(-(-tokens // self._block_size), 1))]
        self._check_unused(table)
        return table

    def give_back(self, table):
        """Half are the next to be used. The rest lie free for long, as a trap for late writes."""
        self._memory[:, :, table] = CANARY
        random.choice([self._free.extend, self._free.extendleft])(table)

    def check_free_blocks(self):
        self._check_unused(list(self._free))

    def write(self, number, table, begin, end, layer=slice(None)):
        self._memory[layer][self._rows(table, begin, end)] = self._kv(number, begin, end)[layer]

    def holds(self, number, table, begin, end):
        found = self._memory[self._rows(table, begin, end)]
        return np.array_equal(found, self._kv(number, begin, end))

    def untouched_outside(self, table, begin, end):
        rows = self._rows(table, end - len(table) * self._block_size, begin)  # it wraps around
        return (self._memory[rows] == CANARY).all()

    def _check_unused(self, blocks):
        if (self._memory[:, :, blocks] != CANARY).any():
            self._complain("write after done: a free block has changed")

    def _rows(self, table, begin, end):
        blocks, offsets = np.divmod(np.arange(begin, end), self._block_size)
        return ..., np.array(table)[blocks], offsets, slice(None), slice(None)

    def _kv(self, number, begin, end):
        start = number * 100_003 % _STARTS
        words = _NOISE[start : start + _REQUEST_WORDS].reshape(LAYERS, 2, -1, HEADS, HEAD_WORDS)
        return words[:, :, begin:end, self._heads]


def _allocate(engine, layout, shape):
    """As one array, since a call of numpy for each plane would cost more than the transfer."""
    cache = engine.allocate(layout, shape[0])
    memories = [cache.memory(layer, plane) for layer in cache.layers for plane in "kv"]
    planes = [np.frombuffer(memory, np.uint64).reshape(shape) for memory in memories]
    (distance,) = set(np.diff([plane.ctypes.data for plane in planes]))
    strides = (2 * distance, distance, *planes[0].strides)
    return np.lib.stride_tricks.as_strided(planes[0], (LAYERS, 2, *shape), strides)


def _register(engine, layout, shape):
    memory = np.empty((LAYERS, 2, *shape), np.uint64)
    engine.register(layout, [{"k": k, "v": v} for k, v in memory.view(np.float16)])
    return memory
