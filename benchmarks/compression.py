"""Compression on shaped and free links, and the codec alone."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from benchmarks import peers, real_kv
from benchmarks.namespaces import inside, run
from benchmarks.rows import HEAD, Series, row, verdict
from kvxferd import _native
from kvxferd._cli.bench.rig import rig

Figures = dict[str, float]
_BLOCK, _MIB = 32 << 10, 1 << 20
_SHAPED = {1: 64 * _MIB, 4: 128 * _MIB}  # by Gbit/s
_FREE_BYTES = 256 * _MIB
_RANKS = {"real": "benchmarks.real_ranks", "random": "kvxferd._cli.bench.ranks"}
_MODES = "auto", "never"
_RATE = "gb_per_second"


def launches(nixl: Mapping[str, peers.Setting]) -> dict[str, Callable[[], Figures]]:
    found: dict[str, Callable[[], Figures]] = {}
    for gbits in _SHAPED:
        found[f"compression/{gbits}/real"] = partial(_both_modes, gbits, "real")
        for name, setting in nixl.items():
            found[f"compression/{gbits}/NIXL ({name})"] = partial(_nixl, gbits, setting)
    for gbits, content in ((4, "random"), (0, "real"), (0, "random")):
        found[f"compression/{gbits}/{content}"] = partial(_both_modes, gbits, content)
    for model in real_kv.MODELS:
        for kernel in _native.codec_kernels()[:-1]:  # the last is the portable one
            found[f"compression/codec/{model}, {kernel}"] = partial(real_kv.codec, model, kernel)
    return found


def table(results: Mapping[str, list[Figures]]) -> str:
    def series(launch: str, key: str, label: str = "", unit: str = "GB/s") -> Series:
        return Series(label, [each[key] for each in results[f"compression/{launch}"]], unit)

    def modes(launch: str) -> tuple[Series, Series]:
        return series(launch, "auto"), series(launch, "never", "`never`")

    def under(start: str) -> list[str]:
        return [name.split("/")[2] for name in results if name.startswith(f"compression/{start}")]

    rows = list(HEAD)
    for gbits in _SHAPED:
        what, (auto, never) = f"Real KV at {gbits} Gbit/s", modes(f"{gbits}/real")
        theirs = [series(f"{gbits}/{name}", _RATE, name) for name in under(f"{gbits}/NIXL")]
        best = max(theirs, key=lambda each: statistics.median(each.values))
        rows += [row(what, auto, best, low=1.3), row(what, auto, never, low=1.3)]
    rows.append(row("Random bits at 4 Gbit/s", *modes("4/random"), low=0.97))
    rows.append(row("Real KV on a free link", *modes("0/real"), low=0.97))
    rows.append(row("Random bits on a free link", *modes("0/random"), low=0.97))
    for name in under("codec"):
        ways = [series(f"codec/{name}", way, way) for way in ("encode", "decode")]
        gain = series(f"codec/{name}", "gain", "gain", "")
        met = verdict(all(statistics.median(way.values) >= 5 for way in ways))
        rows.append(f"| The codec: {name} | {ways[0]}, {ways[1]} | | {gain} | at least 5 | {met} |")
    return "\n".join(rows)


@contextlib.contextmanager
def _link(gbits: int) -> Iterator[None]:
    """A loopback of its own, which is free at 0."""
    with inside(None):
        run("ip link set lo up")
        if gbits:
            run(f"tc qdisc add dev lo root tbf rate {gbits}gbit burst 256kb latency 50ms")
        yield


def _both_modes(gbits: int, content: str) -> Figures:
    """Two pairs of daemons take turns. A free link's rate varies more, and so gets more turns."""
    total, (turns, repeats) = _SHAPED.get(gbits, _FREE_BYTES), (1, 3) if gbits else (12, 2)
    with _link(gbits), contextlib.ExitStack() as stack:
        rigs = {
            mode: stack.enter_context(rig("tcp", _BLOCK, total, _RANKS[content], compression=mode))
            for mode in _MODES
        }
        rates: dict[str, list[float]] = {mode: [] for mode in _MODES}
        for turn in range(turns):
            for mode in _MODES[:: 1 if turn % 2 else -1]:
                rates[mode].append(rigs[mode].throughput(total, repeats)[_RATE])
    return {mode: statistics.median(each) for mode, each in rates.items()}


def _nixl(gbits: int, setting: peers.Setting) -> Figures:
    with _link(gbits):
        return peers.measure(setting, _BLOCK, _SHAPED[gbits], _SHAPED[gbits], 3)
