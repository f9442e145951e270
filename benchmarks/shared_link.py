"""Two ranks whose all-reduces share a slow link with the KV that they send each other.

Each rank and its daemon have a network namespace, and a shaped veth pair joins the two.
"""

import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed

import kvxferd
from benchmarks.namespaces import HOSTS, cap_link, inside, joined_namespaces
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.child import Child
from kvxferd._cli.launch import LocalDaemon

_LINK_BITS = 400_000_000  # 1 MiB takes 22 ms
_LAYERS = 16
_BLOCKS = 16  # of 32 KiB in K and in V: 1 MiB a layer
_LAYER_BYTES = _REDUCED_BYTES = 1 << 20
_ATTENTION_SECONDS = 0.030
_GATED = {"sends": True, "deadline_seconds": 10}
WAYS: dict[str, dict[str, Any]] = {
    "capped": {"gate": _GATED, "send_rate_bytes_per_second": int(0.9 * _LINK_BITS / 8)},
    "gated": {"gate": _GATED | {"window_bytes": _LAYER_BYTES}},
    "ungated": {},
}


def measure(way: str, steps: int) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvxferd-")))
        ranks = []
        cap_link(namespaces := stack.enter_context(joined_namespaces()), _LINK_BITS)
        for index, namespace in enumerate(namespaces):
            settings = {"listen": f"{HOSTS[index]}:7440", "allow_unauthenticated_peers": True}
            with inside(namespace):
                daemon = stack.enter_context(
                    LocalDaemon(folder, f"d{index}", **WAYS[way], **settings)
                )
                rank = Child(f"{__name__}:Rank", daemon.socket, index, str(folder / "rendezvous"))
                ranks.append(stack.enter_context(rank))
        for rank in ranks:
            rank.result()

        def step(with_kv: bool) -> list[dict[str, float]]:
            for rank in ranks:
                rank.start("step", with_kv)
            return [rank.result() for rank in ranks]

        step(True)
        quiet, loaded = [], []
        for _ in range(steps):
            quiet += step(False)
            loaded += step(True)
    return {
        "quiet_ms": statistics.median(one["all_reduce"] for one in quiet) * 1e3,
        "all_reduce_ms": statistics.median(one["all_reduce"] for one in loaded) * 1e3,
        "delivered_in_step": statistics.mean(one["delivered"] for one in loaded),
    }


class Rank:
    def __init__(self, socket: str, index: int, rendezvous: str) -> None:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = f"link{index}"
        torch.distributed.init_process_group(
            "gloo", f"file://{rendezvous}", rank=index, world_size=2
        )
        layout = kvxferd.Layout.attention(layers=_LAYERS, kv_heads=8, head_dim=128)
        self._index, self._steps = index, 0
        self._prefill, self._decode = (
            kvxferd.connect(socket, model="bench", name=name) for name in ("prefill", "decode")
        )
        self._computed, self._fetched = (
            [
                plane.view(torch.int32)
                for layer in engine.allocate(layout, _BLOCKS)
                for plane in layer.values()
            ]
            for engine in (self._prefill, self._decode)
        )
        torch.manual_seed(0)  # both ranks send the same bytes, and so know what to expect
        for plane in self._computed:
            plane.random_()

    def step(self, with_kv: bool) -> dict[str, float]:
        """The KV is ready from the start, as a prefix hit or an earlier chunk would be."""
        self._steps += 1
        table, tokens, other = list(range(_BLOCKS)), 16 * _BLOCKS, 1 - self._index
        matrix, summed, seconds = torch.randn(128, 128), torch.zeros(_REDUCED_BYTES // 4), []
        for plane in self._fetched:
            plane.zero_()
        if with_kv:
            id, source = f"{self._steps}-{other}", f"{HOSTS[other]}:7440"
            into = self._decode.receive(id, source=source, blocks=table, tokens=tokens)
        torch.distributed.barrier()
        with self._prefill.step([]) as step:
            if with_kv:
                out = self._prefill.send(
                    f"{self._steps}-{self._index}", blocks=table, tokens=tokens
                )
            for layer in range(_LAYERS):
                step.attention_start(layer)
                until = time.monotonic() + _ATTENTION_SECONDS
                while time.monotonic() < until:
                    torch.mm(matrix, matrix)
                step.attention_end(layer)
                began = time.monotonic()
                torch.distributed.all_reduce(summed)
                seconds.append(time.monotonic() - began)
            delivered = with_kv and into.done()
        if with_kv:
            into.result()
            out.result()
            if not all(map(torch.equal, self._computed, self._fetched)):
                raise WrongBytesError("the receiver's pool does not hold what was sent")
        return {"all_reduce": statistics.mean(seconds), "delivered": delivered}
