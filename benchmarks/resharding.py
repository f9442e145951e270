"""KV between two TP sizes over TCP. One process holds all of an engine's ranks."""

import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch

import kvxferd
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.child import Child
from kvxferd._cli.launch import LocalDaemon

_LAYERS, _HEADS, _BLOCKS = 32, 8, 256  # 512 MiB, in runs of 256 B where the sizes differ
_TOKENS = 16 * _BLOCKS
_LAYOUT = kvxferd.Layout.attention(layers=_LAYERS, kv_heads=_HEADS, head_dim=128)


def measure(sending: int, receiving: int, repeats: int) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvxferd-")))
        near, far = (
            stack.enter_context(LocalDaemon(folder, name, transport="tcp"))
            for name in ("near", "far")
        )
        prefill = stack.enter_context(Child(f"{__name__}:Engine", near.socket, sending, 1))
        decode = stack.enter_context(Child(f"{__name__}:Engine", far.socket, receiving, 2))
        prefill.result()
        decode.result()
        prefill.call("fill")

        def run() -> float:
            prefill.start("send")
            decode.start("receive", near.address)
            began, (asked, ended) = prefill.result(), decode.result()
            return float(ended - min(began, asked))

        run()
        decode.call("clear")
        seconds = statistics.median(run() for _ in range(repeats))
        if not decode.call("verify"):
            raise WrongBytesError("the receivers' pools do not hold what was sent")
    return {"gb_per_second": 2 * _LAYERS * _TOKENS * _HEADS * 256 / 1e9 / seconds}


class Engine:
    def __init__(self, socket: str, tp_size: int, seed: int) -> None:
        self._ranks = [
            kvxferd.connect(socket, model="bench", rank=kvxferd.Rank(tp, tp_size))
            for tp in range(tp_size)
        ]
        self._table = random.Random(seed).sample(range(_BLOCKS), _BLOCKS)
        torch.manual_seed(0)
        noise = torch.empty(_BLOCKS, 16, _HEADS, 64, dtype=torch.int32).random_()
        # Each plane, with its heads of the noise and a number to add to them.
        self._planes = [
            (plane.view(torch.int32), heads, number)
            for rank, heads in zip(self._ranks, noise.chunk(tp_size, dim=2), strict=True)
            for number, plane in enumerate(
                plane for layer in rank.allocate(_LAYOUT, _BLOCKS) for plane in layer.values()
            )
        ]

    def fill(self) -> None:
        for plane, heads, number in self._planes:
            plane[self._table] = heads + number

    def clear(self) -> None:
        for plane, _, _ in self._planes:
            plane.zero_()

    def verify(self) -> bool:
        return all(torch.equal(plane[self._table], heads + n) for plane, heads, n in self._planes)

    def send(self) -> float:
        began = time.monotonic()
        for send in [rank.send("r", blocks=self._table, tokens=_TOKENS) for rank in self._ranks]:
            send.result()
        return began

    def receive(self, source: str) -> tuple[float, float]:
        began, table = time.monotonic(), self._table
        for into in [
            r.receive("r", source=source, blocks=table, tokens=_TOKENS) for r in self._ranks
        ]:
            into.result()
        return began, time.monotonic()
