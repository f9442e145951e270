"""The direct path, beside the staged path and beside its library alone.

`make bench` runs it on CPU tensors. For a device: python -m benchmarks.direct cuda|npu|cpu
"""

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import kvxferd
from benchmarks import peers
from benchmarks.device_twin import DeviceTwin
from benchmarks.peers import Setting
from benchmarks.rows import HEAD, Series, row, verdict
from kvxferd._cli.bench import ranks
from kvxferd._cli.bench.rig import WrongBytesError, cpu_seconds
from kvxferd._cli.child import Child
from kvxferd._cli.launch import private_daemon

Figures = dict[str, float]
KIB, MIB = 1 << 10, 1 << 20
_REPEATS = 7
_ENV = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp", "NIXL_LOG_LEVEL": "ERROR"}
_MOONCAKE = {
    "MC_FORCE_TCP": "1",
    "MC_LOG_LEVEL": "ERROR",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}
# A piece's name, its bytes, the target, and the bytes of our run and of the library's.
_CASES = (
    ("32 KiB", 32 * KIB, 1, 512 * MIB, 256 * MIB),
    ("4 KiB", 4 * KIB, 4, 512 * MIB, 64 * MIB),
    ("256 B", 256, 30, 64 * MIB, 2 * MIB),
)
_TITLES = {"nixl": "NIXL", "mooncake": "Mooncake"}


def _settings_of(library: str) -> dict[str, Setting]:
    """Those that have been the fastest on some host."""
    if library == "mooncake":
        return {
            f"{operation}, {lanes} lanes": Setting(
                library, operation, env=_MOONCAKE | {"MC_TCP_LANES_PER_PEER": lanes}
            )
            for operation, lanes in (("write", "4"), ("write", "16"), ("read", "4"))
        }
    found = {}
    for operation, size in itertools.product(("write", "read"), ("64k", "256k")):
        env = _ENV | {"UCX_TCP_TX_SEG_SIZE": size, "UCX_TCP_RX_SEG_SIZE": size}
        found[f"{operation}, {size} segments"] = Setting(library, operation, env=env)
    deep = replace(found["write, 64k segments"], layers_in_flight=4)
    return found | {"write, 4 layers in flight": deep}


def launches() -> dict[str, Callable[[], Figures]]:
    found: dict[str, Callable[[], Figures]] = {}
    for library, (name, piece, _, ours, theirs) in itertools.product(_TITLES, _CASES):
        case = f"direct_{library} {name}"
        found[f"{case}/kvxferd/"] = partial(measure, library, piece, ours)
        for title, setting in _settings_of(library).items():
            found[f"{case}/alone/{title}"] = partial(
                peers.measure, setting, piece, theirs, theirs, 2
            )
    for library, count in (("none", 1), ("none", 8), ("nixl", 8)):
        launch = partial(measure, library, 32 * KIB, 512 * MIB, count)
        found[f"direct_ranks/{library}/{count}"] = launch
    return found


def table(results: Mapping[str, list[Figures]]) -> str:
    def series(label: str, start: str, key: str = "gb_per_second", unit: str = "GB/s") -> Series:
        """Of the launches whose names start so, the best."""
        found = [[f[key] for f in results[name]] for name in results if name.startswith(start)]
        return Series(label, max(found, key=statistics.median), unit)

    lines = list(HEAD)
    for library, (name, _, target, _, _) in itertools.product(_TITLES, _CASES):
        case, title = f"direct_{library} {name}", _TITLES[library]
        ours, theirs = series("", f"{case}/kvxferd"), series(f"{title} alone", f"{case}/alone")
        lines.append(row(f"Direct through {title}, {name} pieces", ours, theirs, low=target))
    cpu = partial(series, key="daemons_cpu_seconds_per_gb", unit="s")
    for library, title in _TITLES.items():
        ours = cpu("", f"direct_{library} 32 KiB/kvxferd")
        what = f"The daemons' CPU time per GB, through {title}"
        lines.append(row(what, ours, cpu("staged", "direct_ranks/none/1"), high=0.1))
    for path, many, one in (
        ("staged", "direct_ranks/none/8", "direct_ranks/none/1"),
        ("through NIXL", "direct_ranks/nixl/8", "direct_nixl 32 KiB/kvxferd"),
    ):
        lines.append(row(f"8 ranks at once, {path}", series("", many), series("1 rank", one), 0.9))
    return "\n".join(lines)


def on_a_device(device: str) -> str:
    """Between two processes on one card. On an NPU, Mooncake is not measured alone."""
    library, lines = "mooncake" if device == "npu" else "nixl", list(HEAD)
    for name, piece, target, theirs in (("32 KiB", 32 * KIB, 1, 256), ("4 KiB", 4 * KIB, 5, 32)):
        figures = measure(library, piece, 256 * MIB, device=device, paced=piece == 32 * KIB)
        ours, what = Series("", [figures["gb_per_second"]], "GB/s"), f"Direct, {name} pieces"
        if library == "nixl":
            sizes, env = (piece, theirs * MIB, theirs * MIB), _environment(device)
            settings = (Setting(library, way, 4, env, device) for way in ("write", "read"))
            best = max(peers.measure(setting, *sizes, 3)["gb_per_second"] for setting in settings)
            lines.append(row(what, ours, Series("NIXL alone", [best], "GB/s"), low=target))
        else:
            lines.append(f"| {what} | {ours} | | | | |")
        if (ms := figures.get("last_layer_ms")) is not None:
            outcome = verdict(ms < 1)
            lines.append(f"| A last layer of 8 MiB | {ms:.2f} ms | | | under 1 ms | {outcome} |")
    return "\n".join(lines)


def measure(
    library: str,
    piece_bytes: int,
    total_bytes: int,
    count: int = 1,
    device: str = "cpu",
    paced: bool = False,
) -> Figures:
    """`count` ranks on each side, each in a process of its own, share the bytes."""
    settings = {
        "transport": "tcp",
        "direct": {"library": library, "allow_open_ports": True},
        "mooncake": {"protocol": "rdma" if device == "npu" else "tcp"},
    }
    blocks = total_bytes // count // (2 * ranks.LAYERS) // piece_bytes
    with contextlib.ExitStack() as stack:
        near, far = daemons = [stack.enter_context(private_daemon(**settings)) for _ in range(2)]

        def start(side: str, tp: int, socket: str, *others: Any) -> Child:
            arguments = device, tp, count, socket, piece_bytes, blocks, *others
            child = Child(f"benchmarks.direct:{side}", *arguments, env=_environment(device))
            return stack.enter_context(child)

        prefill = [start("Prefill", tp, near.socket) for tp in range(count)]
        decode = [start("Decode", tp, far.socket, near.address) for tp in range(count)]
        for child in (*prefill, *decode):
            child.result()
        _run(prefill, decode, blocks)
        for child in decode:
            child.call("clear")
        groups = [d.process.pid for d in daemons], [c.process.pid for c in (*prefill, *decode)]
        before = [sum(map(cpu_seconds, pids)) for pids in groups]
        seconds = statistics.median(_run(prefill, decode, blocks)[0] for _ in range(_REPEATS))
        figures = {"gb_per_second": total_bytes / 1e9 / seconds}
        for name, pids, was in zip(("daemons", "engines"), groups, before, strict=True):
            used = sum(map(cpu_seconds, pids)) - was
            figures[f"{name}_cpu_seconds_per_gb"] = used / (_REPEATS * total_bytes / 1e9)
        if paced:
            pace = 3 * seconds / ranks.LAYERS + 0.001  # so each layer finds everyone asleep
            exposed = (_run(prefill, decode, blocks, pace)[1] for _ in range(_REPEATS))
            figures["last_layer_ms"] = 1e3 * statistics.median(exposed)
        if not all(child.call("verify", blocks) for child in decode):
            raise WrongBytesError("a receiver's cache does not hold what was sent")
        if staged := [line["because"] for line in far.log() if "staged" in line["message"]]:
            raise RuntimeError(f"not all of it went directly: {staged[0]}")
    return figures


def _environment(device: str) -> dict[str, str]:
    """On a GPU, UCX is left to choose, and takes CUDA IPC."""
    return {k: v for k, v in _ENV.items() if device == "cpu" or k != "UCX_TLS"}


def _run(
    prefill: list[Child], decode: list[Child], blocks: int, pace: float = 0.0
) -> tuple[float, float]:
    """The seconds to its end from the first call, and from the last layer's signal."""
    at = time.monotonic() + 0.002 * len(prefill)
    for child in prefill:
        child.start("run", at, 1, blocks, pace, True)
    for child in decode:
        child.start("run", at, 1, blocks)
    sent, received = ([child.result() for child in side] for side in (prefill, decode))
    ended, began = max(r["ended"] for r in received), min(r["began"] for r in (*sent, *received))
    return ended - began, ended - max(r["last_layer"] for r in sent)


class _Registered(ranks.Rank):
    def __init__(self, device: str, tp: int, tp_size: int, *others: Any) -> None:
        self._device = device
        self.rank, self.dtype = kvxferd.Rank(tp=tp, tp_size=tp_size), "float16"
        super().__init__(*others)
        self._twin.upload()

    def _make_cache(self, layout: kvxferd.Layout, blocks: int) -> kvxferd.Cache:
        shape = ranks.LAYERS, 2, blocks, ranks.BLOCK_TOKENS, self.heads, self.head_dim
        self._kv = np.zeros(shape, np.float16)  # NumPy asks for huge pages, as the libraries get
        self._twin: DeviceTwin = DeviceTwin(self._kv, self._device)
        return self._engine.register(layout, [{"k": k, "v": v} for k, v in self._twin.array])

    def _memory(self, layer: int, plane: str) -> memoryview:
        return memoryview(self._kv[layer, "kv".index(plane)].reshape(-1).view(np.uint8))


class Prefill(_Registered, ranks.Prefill):
    pass


class Decode(_Registered, ranks.Decode):
    def clear(self) -> None:
        super().clear()
        self._twin.upload()

    def verify(self, blocks: int) -> bool:
        self._twin.download()
        return super().verify(blocks)


if __name__ == "__main__":
    print(on_a_device(sys.argv[1]))
