"""A daemon with a prefix pool, and one rank on it that holds random KV."""

import contextlib
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import torch

import kvxferd
from benchmarks.staged_ranks import register
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.launch import LocalDaemon, private_daemon
from kvxferd._cli.trace.recording import Recording, Span

LAYERS = 32
BLOCK_BYTES = 2 * LAYERS * (32 << 10)  # over all layers
_HEADS = 8
_LAYOUT = kvxferd.Layout.attention(layers=LAYERS, kv_heads=_HEADS, head_dim=128)


@contextlib.contextmanager
def local_rank(blocks: int, device: str | None, **settings: Any) -> Iterator["LocalRank"]:
    """Mapped, or staged on `device`."""
    pool = {"host_bytes": blocks * BLOCK_BYTES, **settings.pop("pool", {})}
    with (
        private_daemon(pool=pool, **settings) as daemon,
        kvxferd.connect(daemon.socket, model="bench") as engine,
    ):
        yield LocalRank(daemon, engine, blocks, device)


class LocalRank:
    def __init__(
        self, daemon: LocalDaemon, engine: kvxferd.Engine, blocks: int, device: str | None
    ) -> None:
        self.engine = engine
        self.daemon = daemon
        self.cache = cache = (
            register(engine, _LAYOUT, blocks, _HEADS, device)
            if device
            else engine.allocate(_LAYOUT, blocks)
        )
        self._planes = [plane.view(torch.int32) for layer in cache for plane in layer.values()]
        seeded = torch.Generator(self._planes[0].device).manual_seed(0)
        self._noise = torch.empty_like(self._planes[0]).random_(generator=seeded)
        self._sources, self._targets = (
            random.Random(seed).sample(range(blocks), blocks) for seed in (1, 2)
        )
        self.keys: list[bytes] = []
        for index, plane in enumerate(self._planes):
            torch.add(self._noise, index, out=plane)

    def save(self, slot: int | None = None) -> kvxferd.Transfer:
        """Under new keys, so that it evicts the last save and copies every block."""
        self.keys = [random.randbytes(32) for _ in self._sources]
        return self.engine.save(self.keys, blocks=self._sources, slot=slot)

    def load(self) -> kvxferd.Transfer:
        return self.engine.load(self.keys, blocks=self._targets)

    def clear(self) -> None:
        for plane in self._planes:
            plane.zero_()

    def verify(self) -> None:
        for index, plane in enumerate(self._planes):
            if not torch.equal(plane[self._targets], self._noise[self._sources] + index):
                raise WrongBytesError("the blocks do not hold what was saved")

    def traced(self, seconds: float, work: Callable[[], object]) -> list[Span]:
        recording, started = Recording(), Event()
        with ThreadPoolExecutor() as executor:
            recorded = executor.submit(recording.record, self.daemon.socket, seconds, started.set)
            started.wait(10)
            work()
            if recorded.done():
                recorded.result()
                raise RuntimeError("the work outlasted its recording")
            recorded.result()
        (rank,) = recording.ranks.values()
        return rank.spans
