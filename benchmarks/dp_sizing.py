"""Four DP ranks with unequal requests, on one capped link: on one node, or on two."""

import statistics

from benchmarks.deployment import Pace, Shape, Side, deployment
from benchmarks.namespaces import inside, run

_SHAPE = Shape(kv_heads=1)  # 512 B for a token and a layer
_RATE = 400_000_000
_SKEWED, _SHORTS_ALONE = [4096, 256, 256, 0], [0, 256, 256, 0]
# Each has the tokens of _SKEWED, whose layer takes the link 5.9 ms.
_CHANGING = (_SKEWED, [0, 512, 1024, 3072], [256, 2048, 2048, 256], [512, 0, 3584, 512])
_ATTENTION_SECONDS = 0.0065
WAYS_ACROSS_NODES = "metadata", "signals"


def short_and_long(sizing: str, repeats: int) -> dict[str, float]:
    """Layers come a little faster than the link takes them, so there is a queue to be in."""
    pace, side = Pace(rest_seconds=0.005), Side(dp_size=4)
    settings = {"send_rate_bytes_per_second": _RATE, "dp": {"sizing": sizing}}
    long, short, alone = [], [], []
    with deployment(_SHAPE, max(_SKEWED), side, side, **settings) as ours:
        ours.run(_SKEWED, pace)
        for _ in range(repeats):
            first, *others = ours.run(_SKEWED, pace)
            long.append(first)
            short.append(statistics.mean(others))
            if sizing == "auto":
                alone.append(statistics.mean(ours.run(_SHORTS_ALONE, pace)))
    times = {"long_ms": long, "short_ms": short, "alone_ms": alone}
    return {name: statistics.median(seconds) * 1e3 for name, seconds in times.items() if seconds}


def changing_skew(sizing: str) -> dict[str, float]:
    """The mean over the steps, of the time by which a step's last request is late."""
    settings = {
        "send_rate_bytes_per_second": _RATE,
        "dp": {"sizing": sizing},
        "gate": {"sends": True, "window_bytes": int(_RATE * _ATTENTION_SECONDS / 4)},
        "staging": {"ring_bytes": "1MiB", "shared_bytes": "4MiB"},
    }
    paces = {"exposed_ms": Pace(_ATTENTION_SECONDS, 0.003)}
    if sizing == "auto":
        paces["signals_ms"] = Pace(_ATTENTION_SECONDS, 0.003, metadata=False)
    prefill, decode = Side(dp_size=4, staged=True), Side(dp_size=4)
    with deployment(_SHAPE, max(_SKEWED), prefill, decode, **settings) as ours:
        ours.run(_CHANGING[-1], Pace())
        return {
            name: statistics.mean(max(ours.run(tokens, pace)) for tokens in _CHANGING) * 1e3
            for name, pace in paces.items()
        }


def across_nodes(way: str) -> dict[str, float]:
    """As `changing_skew`, with two ranks on each node, and a link that the kernel shapes."""
    settings = {
        "dp": {"across_nodes": True},
        "gate": {"sends": True, "window_bytes": int(_RATE * _ATTENTION_SECONDS / 4)},
    }
    pace = Pace(_ATTENTION_SECONDS, 0.003, metadata=way == "metadata")
    with inside(None):
        run("ip link set lo up")
        run(f"tc qdisc add dev lo root tbf rate {_RATE}bps burst 256kb latency 50ms")
        prefill, decode = Side(dp_size=4, nodes=2), Side(dp_size=4)
        with deployment(_SHAPE, max(_SKEWED), prefill, decode, **settings) as ours:
            ours.run(_CHANGING[-1], Pace())
            late = [max(ours.run(tokens, pace)) for tokens in _CHANGING]
    return {"exposed_ms": statistics.mean(late) * 1e3}
