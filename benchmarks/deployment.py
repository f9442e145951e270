"""Two daemons on TCP and two engines, for requests of any length on any ranks. No torch.

One process holds all of an engine's ranks, and one thread takes them through a step in lockstep.
"""

import contextlib
import math
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import kvxferd
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.child import Child
from kvxferd._cli.launch import LocalDaemon
from kvxferd._core.planes import DTYPE_BYTES

BLOCK_TOKENS = 16
_Words = npt.NDArray[np.uint64]


@dataclass(frozen=True)
class Shape:
    layers: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    dtype: str = "float16"
    order: str = "NHD"

    @property
    def head_bytes(self) -> int:
        return self.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_bytes


@dataclass(frozen=True)
class Side:
    tp_size: int = 1
    dp_size: int = 1
    staged: bool = False
    nodes: int = 1  # of a prefill side: each has a daemon, and the next DP ranks


@dataclass(frozen=True)
class Pace:
    """A layer is written, then has its attention, then the rest: the MLP and the collectives."""

    attention_seconds: float = 0
    rest_seconds: float = 0
    metadata: bool = True


@contextlib.contextmanager
def deployment(
    shape: Shape, tokens_max: int, prefill: Side, decode: Side, **near_settings: Any
) -> Iterator["Deployment"]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvxferd-")))
        near = [
            stack.enter_context(LocalDaemon(folder, f"near{n}", transport="tcp", **near_settings))
            for n in range(prefill.nodes)
        ]
        far = stack.enter_context(LocalDaemon(folder, "far", transport="tcp"))
        engines = []
        for kind, daemons, side in (("Prefill", near, prefill), ("Decode", [far], decode)):
            arguments = [each.socket for each in daemons], asdict(shape), tokens_max, asdict(side)
            engines.append(stack.enter_context(Child(f"{__name__}:{kind}", *arguments)))
        for engine in engines:
            engine.result()
        yield Deployment([*near, far], *engines)


class Deployment:
    """`tokens` has an entry for each DP rank: the length of its one request, or 0."""

    def __init__(self, daemons: list[LocalDaemon], prefill: Child, decode: Child) -> None:
        self.sources = [each.address for each in daemons[:-1]]
        self.pids = [each.process.pid for each in daemons]
        self.pids += [prefill.process.pid, decode.process.pid]
        self._prefill, self._decode = prefill, decode

    def open(self, tokens: Sequence[int]) -> None:
        """Calls `send` and `receive`, with no token written yet."""
        self._prefill.start("send", tokens)
        self._decode.call("receive", tokens, self.sources)
        self._prefill.result()

    def step(self, tokens: Sequence[int], pace: Pace) -> list[float]:
        """For each request, the seconds from the last `layer_written` to its last `result()`."""
        self._decode.start("ends")
        last_layer = self._prefill.call("step", tokens, asdict(pace))
        return [end - last_layer for end in self._decode.result()]

    def burst(self, tokens: Sequence[int]) -> list[float]:
        """The same from a step's end, which marks all its layers as written at once."""
        self._decode.start("ends")
        written = self._prefill.call("burst", tokens)
        return [end - written for end in self._decode.result()]

    def check(self, tokens: Sequence[int]) -> None:
        """Verifies every byte of the receivers' pools, and clears them."""
        if not self._decode.call("verify_and_clear", tokens):
            raise WrongBytesError("the receivers' pools do not hold what was sent")

    def run(self, tokens: Sequence[int], pace: Pace) -> list[float]:
        self.open(tokens)
        exposed = self.step(tokens, pace)
        self.check(tokens)
        return exposed


class _Engine:
    def __init__(
        self, sockets: list[str], shape: dict[str, Any], tokens_max: int, side: dict[str, Any]
    ) -> None:
        self._shape, self._side = Shape(**shape), Side(**side)
        blocks = math.ceil(tokens_max / BLOCK_TOKENS)
        self._table = random.Random(type(self).__name__).sample(range(blocks), blocks)
        self._ranks = {
            (dp, tp): kvxferd.connect(
                sockets[dp * len(sockets) // self._side.dp_size],
                model="bench",
                rank=kvxferd.Rank(tp, self._side.tp_size, dp=dp, dp_size=self._side.dp_size),
            )
            for dp in range(self._side.dp_size)
            for tp in range(self._side.tp_size)
        }
        self._caches = {place: self._new_cache(rank) for place, rank in self._ranks.items()}

    def _new_cache(self, rank: kvxferd.Engine) -> list[_Words]:
        """Its planes, each as [blocks, tokens, heads, words] whatever the order in memory."""
        shape, blocks = self._shape, len(self._table)
        layout = kvxferd.Layout.attention(**asdict(shape), block_size=BLOCK_TOKENS)
        grid = BLOCK_TOKENS, shape.kv_heads // self._side.tp_size
        axes = blocks, *(grid if shape.order == "NHD" else reversed(grid)), shape.head_dim
        memories: list[Any]
        if self._side.staged:
            tensors = [{p: np.zeros(axes, shape.dtype) for p in "kv"} for _ in range(shape.layers)]
            rank.register(layout, tensors)
            memories = [layer[plane] for layer in tensors for plane in "kv"]
        else:
            cache = rank.allocate(layout, blocks)
            memories = [cache.memory(layer, plane) for layer in cache.layers for plane in "kv"]
        planes = [np.frombuffer(memory, np.uint64).reshape(*axes[:3], -1) for memory in memories]
        return planes if shape.order == "NHD" else [plane.swapaxes(1, 2) for plane in planes]

    def _contents(self) -> Iterator[tuple[int, _Words, _Words]]:
        """Each plane with its DP rank, and what its blocks hold in the order of the table.

        The last is valid until the next is asked for.
        """
        axes = len(self._table), BLOCK_TOKENS, self._shape.kv_heads, self._shape.head_bytes // 8
        noise = np.random.default_rng(0).integers(1 << 62, size=axes, dtype=np.uint64)
        for (dp, tp), planes in self._caches.items():
            heads = np.ascontiguousarray(np.split(noise, self._side.tp_size, axis=2)[tp])
            content = np.empty_like(heads)
            for index, plane in enumerate(planes):
                yield dp, plane, np.add(heads, np.uint64(dp * len(planes) + index), out=content)

    def _blocks(self, tokens: int) -> list[int]:
        return self._table[: math.ceil(tokens / BLOCK_TOKENS)]


class Prefill(_Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for _, plane, content in self._contents():
            plane[self._table] = content

    def send(self, tokens: list[int]) -> None:
        self._sends = [
            rank.send(f"r{dp}", blocks=self._blocks(tokens[dp]), tokens=tokens[dp], slot=0)
            for (dp, _), rank in self._ranks.items()
            if tokens[dp]
        ]

    def step(self, tokens: list[int], settings: dict[str, Any]) -> float:
        pace = Pace(**settings)
        with self._steps(tokens, pace.metadata) as steps:
            due = time.monotonic() + pace.rest_seconds
            for layer in range(self._shape.layers):
                _compute(due - time.monotonic())  # by a schedule, so that late wakes do not add up
                due += pace.attention_seconds + pace.rest_seconds
                last_layer = time.monotonic()
                _layer(steps, layer, pace.attention_seconds)
        return last_layer

    def burst(self, tokens: list[int]) -> float:
        with self._steps(tokens, metadata=False):
            return time.monotonic()

    @contextlib.contextmanager
    def _steps(self, tokens: list[int], metadata: bool) -> Iterator[list[kvxferd.Step]]:
        """Waits for the sends afterwards."""
        view = kvxferd.AttentionMetadataView(dp_global_token_nums=tokens) if metadata else None
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(rank.step([(0, 0, tokens[dp])] if tokens[dp] else [], view))
                for (dp, _), rank in self._ranks.items()
            ]
        for send in self._sends:
            send.result()
        for rank in self._ranks.values():
            rank.finished()


def _layer(steps: list[kvxferd.Step], layer: int, attention_seconds: float) -> None:
    for step in steps:
        step.layer_written(layer)
        step.attention_start(layer)
    _compute(attention_seconds)
    for step in steps:
        step.attention_end(layer)


def _compute(seconds: float) -> None:
    if seconds > 0:
        time.sleep(seconds)


class Decode(_Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiters = ThreadPoolExecutor(self._side.dp_size)

    def receive(self, tokens: list[int], sources: list[str]) -> None:
        self._requests = [
            [
                self._ranks[dp, tp].receive(
                    f"r{dp}",
                    source=sources[dp * len(sources) // len(tokens)],
                    blocks=self._blocks(count),
                    tokens=count,
                )
                for tp in range(self._side.tp_size)
            ]
            for dp, count in enumerate(tokens)
            if count
        ]

    def ends(self) -> list[float]:
        ends = list(self._waiters.map(_end, self._requests))
        for rank in self._ranks.values():
            rank.finished()
        return ends

    def verify_and_clear(self, tokens: list[int]) -> bool:
        exact, found = True, np.empty(self._caches[0, 0][0].shape, np.uint64)
        for dp, plane, content in self._contents():
            content.reshape(-1, *content.shape[2:])[tokens[dp] :] = 0
            exact &= np.array_equal(plane.take(self._table, 0, found, "clip"), content)
            plane[:] = 0
        return exact


def _end(receives: list[kvxferd.Transfer]) -> float:
    for receive in receives:
        receive.result()
    return time.monotonic()
