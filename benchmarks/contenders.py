"""Every launch of one round. Each starts its own processes and ends them before the next begins."""

import importlib
import itertools
import json
import subprocess
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import compression, direct, dp_sizing, namespaces, peers, planning, scraped, wire
from benchmarks.peers import Setting
from kvxferd._cli.bench.rig import rig
from kvxferd._cli.child import Child

Figures = dict[str, float]
KIB, MIB = 1 << 10, 1 << 20
TOTAL = 512 * MIB
MOONCAKE_OVER_TCP = {"allow_open_ports": True, "protocol": "tcp"}
_REPEATS = 5

_UCX = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}
_TCP = {**_UCX, "UCX_TLS": "tcp"}
_SEGMENTS = {**_TCP, "UCX_TCP_TX_SEG_SIZE": "64k", "UCX_TCP_RX_SEG_SIZE": "64k"}
_NIXL_TCP = {
    "write": Setting("nixl", env=_TCP),
    "write, 64 KiB segments": Setting("nixl", env=_SEGMENTS),
    "read, 64 KiB segments": Setting("nixl", "read", env=_SEGMENTS),
}
_NIXL_TCP_DEEP = {"write, 4 layers in flight": Setting("nixl", layers_in_flight=4, env=_SEGMENTS)}
_NIXL_CMA = {op: Setting("nixl", op, env={**_UCX, "UCX_TLS": "sm,tcp"}) for op in ("write", "read")}
_MOONCAKE = Setting(
    "mooncake",
    env={
        "MC_FORCE_TCP": "1",
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "MC_LOG_LEVEL": "ERROR",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_LANES_PER_PEER": "16",
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    },
)


def launches(limits: Path) -> dict[str, Callable[[], Figures]]:
    """Named "case/contender/setting", and ordered so that what is compared runs close together."""
    found: dict[str, Callable[[], Figures]] = {}
    launch: Callable[[], Figures]
    for case, block in (("tcp_32k", 32 * KIB), ("tcp_4k", 4 * KIB)):
        if case == "tcp_32k":
            found["tcp_32k/staged/"] = _staged
        found[f"{case}/kvxferd/"] = partial(_throughput, "tcp", block)
        for name, setting in (_NIXL_TCP | _NIXL_TCP_DEEP).items():
            found[f"{case}/NIXL/{name}"] = partial(peers.measure, setting, block, TOTAL, TOTAL, 3)
        for mode in ("iov", "bounce"):
            for chunk in (256 * KIB, MIB):
                launch = partial(_c, limits, mode, block, chunk, TOTAL, _REPEATS)
                found[f"{case}/C/{mode}, {chunk // KIB} KiB a call"] = launch
        found[f"{case}/Mooncake/16 lanes"] = partial(
            peers.measure, _MOONCAKE, block, TOTAL, TOTAL, 1
        )
    for name, launch in list(found.items()):
        if name.split("/")[1] in ("kvxferd", "NIXL"):
            found[name.replace("tcp", "reno")] = partial(_without_pacing, launch)
    for name, function in (("kvxferd", "tls:ours"), ("ssl", "tls:pythons")):
        found[f"tls_32k/{name}/"] = partial(_apart, function, 32 * KIB, TOTAL, _REPEATS)
    found["shm_32k/kvxferd/"] = partial(_throughput, "shm", 32 * KIB)
    found["shm_32k/C/non-temporal"] = partial(_c, limits, "stream", 32 * KIB, TOTAL, _REPEATS)
    for name, setting in _NIXL_CMA.items():
        found[f"shm_32k/NIXL/cma {name}"] = partial(
            peers.measure, setting, 32 * KIB, TOTAL, TOTAL, 5
        )
    found["layer/C/msgsnd"] = partial(_c, limits, "msgsnd", 20, 2000)
    found["layer/kvxferd/"] = _last_layer
    found["layer/scraped/"] = partial(scraped.last_layer, 32 * KIB, TOTAL, 300)
    for name, setting in _NIXL_TCP.items():
        found[f"layer/NIXL/{name}"] = partial(peers.measure, setting, 32 * KIB, 8 * MIB, TOTAL, 30)
    found["paced/kvxferd/"] = _paced_then_idle
    found["scale/kvxferd/"] = _scale
    for sizes in ((8, 1), (8, 8), (1, 8)):
        name = "reshard/kvxferd/{} to {}".format(*sizes)
        found[name] = partial(_apart, "resharding:measure", *sizes, _REPEATS)
    for name, setting in _NIXL_TCP.items():
        found[f"reshard/NIXL/{name}"] = partial(peers.measure, setting, 256, 8 * MIB, 8 * MIB, 1)
    for transport in ("tcp", "shm"):
        found[f"killed/{transport}/"] = partial(_apart, "recovery:killed", transport, 2)
    found["silent/kvxferd/"] = partial(_apart, "recovery:silent")
    found["pool/C/memcpy"] = partial(_c, limits, "memcpy", 32 * KIB, TOTAL, _REPEATS)
    for name, device in (("mapped", None), ("staged", "cpu")):
        found[f"pool/{name}/"] = partial(_apart, "prefix_pool:copy_rates", device, TOTAL, _REPEATS)
    found["gate/C/futex"] = partial(_c, limits, "futex", 1000)
    for name, device in (("mapped", None), ("staged", "cpu")):
        found[f"gate/{name}/"] = partial(_apart, "prefix_pool:gate_latency", device, 30)
    for way in ("capped", "gated", "ungated"):
        found[f"link/{way}/"] = partial(_apart, "shared_link:measure", way, 3)
    found["first_token/kvxferd/"] = partial(_apart, "first_token:measure", _REPEATS)
    found["gather/kvxferd/"] = partial(_apart, "gather:measure")
    found |= _sizing_launches() | _cluster_launches() | direct.launches()
    found |= compression.launches(_NIXL_TCP | _NIXL_TCP_DEEP)
    if _apart("accelerator:presence")["gpus"]:
        found["gpu/kvxferd/"] = partial(_apart, "accelerator:measure", "cuda")
    return found


def _sizing_launches() -> dict[str, Callable[[], Figures]]:
    found: dict[str, Callable[[], Figures]] = {"wire/kvxferd/": wire.overhead}
    for access in ("mapped", "staged"):
        found[f"partial/{access}/"] = partial(wire.partial_block, access == "staged", 30)
    for sizing in ("auto", "equal"):
        found[f"dp_link/{sizing}/"] = partial(dp_sizing.short_and_long, sizing, _REPEATS)
    for sizing in ("auto", "equal"):
        found[f"dp_skew/{sizing}/"] = partial(dp_sizing.changing_skew, sizing)
    for way in dp_sizing.WAYS_ACROSS_NODES:
        found[f"dp_nodes/{way}/"] = partial(dp_sizing.across_nodes, way)
    for tp_size in (1, 8):
        found[f"planning/kvxferd/{tp_size} to 1"] = partial(planning.measure, tp_size, 2)
    return found


def _cluster_launches() -> dict[str, Callable[[], Figures]]:
    found: dict[str, Callable[[], Figures]] = {}
    for case, block, total in (
        ("cluster_32k", 32 * KIB, 256 * MIB),
        ("cluster_4k", 4 * KIB, 64 * MIB),
    ):
        found[f"{case}/kvxferd/"] = partial(_over_mooncake, block, total)
        for operation, lanes in itertools.product(("write", "read"), ("4", "16")):
            env = _MOONCAKE.env | {"MC_TCP_LANES_PER_PEER": lanes}
            setting = replace(_MOONCAKE, operation=operation, env=env)
            launch = partial(peers.measure, setting, block, total, total, 1)
            found[f"{case}/Mooncake/{operation}, {lanes} lanes"] = launch
    found["cluster_load/kvxferd/"] = partial(_apart, "cluster_load:measure", 256 * MIB, _REPEATS)
    found["cluster_token/kvxferd/"] = partial(_apart, "first_token:from_another_node", 3)
    found["cluster_peers/kvxferd/"] = partial(_apart, "many_peers:measure", 3)
    return found


class Apart:
    """Calls a function of this package in a new process, which takes torch and its threads away
    with it."""

    def call(self, function: str, *arguments: object) -> object:
        module, _, name = function.partition(":")
        return getattr(importlib.import_module(f"benchmarks.{module}"), name)(*arguments)


def _apart(function: str, *arguments: object) -> Figures:
    with Child(f"{__name__}:Apart", env={"HF_HUB_DISABLE_PROGRESS_BARS": "1"}) as child:
        child.result()
        return dict(child.call("call", function, *arguments))


def _c(program: Path, *arguments: object) -> Figures:
    return dict(json.loads(subprocess.check_output([str(program), *map(str, arguments)])))


def _without_pacing(launch: Callable[[], Figures]) -> Figures:
    """Reno, unlike CUBIC, may be chosen in any namespace. On loopback neither limits a sender."""
    with namespaces.inside(None):
        namespaces.run("ip link set lo up")
        Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
        return launch()


def _throughput(transport: str, block_bytes: int) -> Figures:
    with rig(transport, block_bytes, TOTAL) as ours:
        return ours.throughput(TOTAL, _REPEATS)


def _over_mooncake(block_bytes: int, total: int) -> Figures:
    with rig("mooncake", block_bytes, total, mooncake=MOONCAKE_OVER_TCP) as ours:
        return ours.throughput(total, _REPEATS)


def _staged() -> Figures:
    with rig("tcp", 32 * KIB, TOTAL, "benchmarks.staged_ranks") as ours:
        return ours.throughput(TOTAL, _REPEATS)


def _last_layer() -> Figures:
    with rig("tcp", 32 * KIB, TOTAL) as ours:
        return ours.last_layer(samples=200)


def _paced_then_idle() -> Figures:
    with rig("tcp", 32 * KIB, TOTAL) as ours:
        return ours.paced(256 * MIB, _REPEATS) | ours.idle(seconds=3.0)


def _scale() -> Figures:
    """In GB/s. A block of the table is 256 KiB over all layers."""
    block = 256 * KIB
    with rig("tcp", 4 * KIB, 5000 * block) as ours:
        figures = {}
        for count in (500, 5000):
            one = ours.throughput(count * block, _REPEATS)
            many = ours.throughput(count * block, _REPEATS, requests=count)
            figures[f"blocks_{count}"] = one["gb_per_second"]
            figures[f"requests_{count}"] = many["gb_per_second"]
        return figures
