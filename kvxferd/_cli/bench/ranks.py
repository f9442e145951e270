"""The benchmark's two engines, each in its own process. They use the public API, and no torch.

Times are time.monotonic(), which all processes of a host share.
"""

import itertools
import random
import time

import kvxferd

LAYERS = 32
BLOCK_TOKENS = 16
_HEAD_DIM = 128
_HEAD_BYTES = BLOCK_TOKENS * _HEAD_DIM * 2
_PLANES = [(layer, plane) for layer in range(LAYERS) for plane in ("k", "v")]


def _shuffled(blocks: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(blocks), blocks)


def _sleep_until(when: float) -> None:
    time.sleep(max(when - time.monotonic(), 0))


class Rank:
    rank, dtype = kvxferd.Rank(), "bfloat16"

    def __init__(self, socket: str, block_bytes: int, blocks: int, seed: int) -> None:
        self.heads = max(block_bytes // _HEAD_BYTES, 1)
        self.head_dim = _HEAD_DIM * block_bytes // (self.heads * _HEAD_BYTES)
        layout = kvxferd.Layout.attention(
            layers=LAYERS,
            kv_heads=self.heads * self.rank.tp_size,
            head_dim=self.head_dim,
            block_size=BLOCK_TOKENS,
            dtype=self.dtype,
        )
        self._engine = kvxferd.connect(socket, model="bench", rank=self.rank)
        self._cache = self._make_cache(layout, blocks)
        self._block_bytes = block_bytes
        self._table = _shuffled(blocks, seed)
        self._noise = random.Random(0).randbytes(blocks * block_bytes + len(_PLANES))

    def _make_cache(self, layout: kvxferd.Layout, blocks: int) -> kvxferd.Cache:
        return self._engine.allocate(layout, blocks)

    def _memory(self, layer: int, plane: str) -> memoryview:
        return self._cache.memory(layer, plane)

    def _requests(self, count: int, blocks: int) -> list[list[int]]:
        return [self._table[i * blocks : (i + 1) * blocks] for i in range(count)]

    def _content(self, plane_index: int) -> bytes:
        """Each plane holds the noise from another offset, so no two blocks are alike."""
        return self._noise[plane_index : plane_index - len(_PLANES)]


class Prefill(Rank):
    def __init__(self, socket: str, block_bytes: int, blocks: int) -> None:
        super().__init__(socket, block_bytes, blocks, seed=1)
        for index, plane in enumerate(_PLANES):
            self._memory(*plane)[:] = self._content(index)

    def run(
        self, at: float, count: int, blocks: int, pace: float, overlap: bool
    ) -> dict[str, float]:
        """One step for `count` requests, with `pace` seconds of stand-in compute for each layer."""
        tokens, tables, engine = blocks * BLOCK_TOKENS, self._requests(count, blocks), self._engine
        costs = []
        _sleep_until(at)
        began = time.monotonic()
        with engine.batch():
            sends = [
                engine.send(f"r{slot}", blocks=table, tokens=tokens, slot=slot)
                for slot, table in enumerate(tables)
            ]
        with engine.step([(slot, 0, tokens) for slot in range(count)]) as step:
            for layer in range(LAYERS):
                if pace:
                    time.sleep(pace)
                last_layer = time.monotonic()
                if overlap:
                    step.layer_written(layer)
                    signalled = time.monotonic()
                    costs.append(signalled - last_layer)
        for send in sends:
            send.result()
        engine.finished()
        cost = sorted(costs)[len(costs) // 2] if costs else 0.0
        return {"began": began, "last_layer": last_layer, "signal_cost": cost}


class Decode(Rank):
    def __init__(self, socket: str, block_bytes: int, blocks: int, source: str) -> None:
        super().__init__(socket, block_bytes, blocks, seed=2)
        self._sources = [source]

    def run(self, at: float, count: int, blocks: int) -> dict[str, float]:
        tokens, tables = blocks * BLOCK_TOKENS, self._requests(count, blocks)
        sources = itertools.cycle(self._sources)
        _sleep_until(at)
        began = time.monotonic()
        with self._engine.batch():
            receives = [
                self._engine.receive(f"r{index}", source=next(sources), blocks=table, tokens=tokens)
                for index, table in enumerate(tables)
            ]
        for receive in receives:
            receive.result()
        ended = time.monotonic()
        self._engine.finished()
        time.sleep(0.001)  # answering now would compete with what is left of the sender's work
        return {"began": began, "ended": ended}

    def clear(self) -> None:
        zeros = bytes(self._cache.blocks * self._block_bytes)
        for plane in _PLANES:
            self._memory(*plane)[:] = zeros

    def verify(self, blocks: int) -> bool:
        """Whether the table's first `blocks` entries hold what was sent, and the rest zeros."""
        size = self._block_bytes
        pairs = list(zip(_shuffled(len(self._table), seed=1), self._table, strict=True))[:blocks]
        for index, plane in enumerate(_PLANES):
            content = self._content(index)
            expected = bytearray(len(content))
            for source, target in pairs:
                expected[target * size : (target + 1) * size] = content[
                    source * size : (source + 1) * size
                ]
            if expected != self._memory(*plane):
                return False
        return True
