"""Turns the rounds' figures into the table of targets and the plot."""

import itertools
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import accelerator_rows
from benchmarks.contenders import Figures
from benchmarks.rows import HEAD, Series, row, verdict

Results = dict[str, list[Figures]]  # by launch, one entry per round
_RATE, _TIME, _CPU = "gb_per_second", "median_us", "cpu_seconds_per_gb"
_CASES = {
    "tcp_32k": "TCP, 32 KiB blocks",
    "tcp_4k": "TCP, 4 KiB blocks",
    "shm_32k": "Same host, 32 KiB blocks",
}


def _series(results: Results, launch: str, key: str, unit: str, label: str = "") -> Series:
    return Series(label, [figures[key] for figures in results[launch]], unit)


def _best(results: Results, case: str, contender: str, key: str) -> Series:
    """A contender at the setting whose median over the rounds is best."""
    unit, pick = {_RATE: ("GB/s", max), _TIME: ("µs", min), _CPU: ("s/GB", min)}[key]
    found = [
        _series(
            results, launch, key, unit, f"{contender} ({launch.split('/')[2]})".replace(" ()", "")
        )
        for launch in results
        if launch.startswith(f"{case}/{contender}/")
    ]
    return pick(found, key=lambda series: statistics.median(series.values))


def table(results: Results) -> str:
    def ours(case: str, key: str, unit: str, label: str = "") -> Series:
        return _series(results, f"{case}/kvxferd/", key, unit, label)

    rows = list(HEAD)
    for case, contender, low in (
        ("tcp_32k", "NIXL", 1.5),
        ("tcp_32k", "C", 0.9),
        ("tcp_32k", "Mooncake", 0),
        ("tcp_4k", "NIXL", 6),
        ("tcp_4k", "C", 0.9),
        ("tcp_4k", "Mooncake", 0),
        ("shm_32k", "NIXL", 2),
    ):
        theirs = _best(results, case, contender, _RATE)
        rows.append(row(_CASES[case], ours(case, _RATE, "GB/s"), theirs, low=low))
    pythons = _series(results, "tls_32k/ssl/", _RATE, "GB/s", "Python's ssl")
    rows.append(row("Mutual TLS, 32 KiB blocks", ours("tls_32k", _RATE, "GB/s"), pythons, low=1.5))
    median, nixl = ours("layer", _TIME, "µs"), _best(results, "layer", "NIXL", _TIME)
    rows.append(row("Last `layer_written` to `result()`, 8 x 32 KiB", median, nixl, high=1.2))
    p99, own_median = ours("layer", "p99_us", "µs"), ours("layer", _TIME, "µs", "its median")
    rows.append(row("The same, 99th percentile", p99, own_median, high=2.5))
    paced = (
        ours("paced", "layer_by_layer_ms", "ms"),
        ours("paced", "afterwards_ms", "ms", "sent afterwards"),
    )
    rows.append(row("The same for a paced prefill of 256 MiB", *paced, high=1 / 16))
    cost = ours("layer", "layer_written_us", "µs"), _best(results, "layer", "C", _TIME)
    rows.append(row("Cost of `layer_written`", *cost, high=2))
    for key, what in (("blocks", "blocks in one request"), ("requests", "open requests")):
        many, few = (
            ours("scale", f"{key}_5000", "GB/s"),
            ours("scale", f"{key}_500", "GB/s", "500:"),
        )
        rows.append(row(f"5,000 {what}", many, few, low=0.77))
    equal = _series(results, "reshard/kvxferd/8 to 8", _RATE, "GB/s", "TP8 to TP8")
    for sizes in ("8 to 1", "1 to 8"):
        what = f"TP{sizes.replace('to ', 'to TP')}, runs of 256 B"
        rate = _series(results, f"reshard/kvxferd/{sizes}", _RATE, "GB/s")
        rows.append(row(what, rate, equal, low=0.7))
        rows.append(row(what, rate, _best(results, "reshard", "NIXL", _RATE), low=50))
    for key, unit, limit in (("percent_of_a_core", "% of a core", 1), ("memory_mib", "MiB", 80)):
        idle = ours("paced", key, unit)
        outcome = verdict(max(idle.values) < limit)
        rows.append(f"| Idle daemon | {idle} | | | under {limit} | {outcome} |")
    return "\n".join(rows)


def stretch_table(results: Results) -> str:
    """The tighter targets for the same work."""
    series, rows = partial(_series, results), list(HEAD)
    for case, contender, low in (
        ("tcp_32k", "NIXL", 2),
        ("tcp_4k", "NIXL", 8),
        ("shm_32k", "C", 0.85),
    ):
        rate = series(f"{case}/kvxferd/", _RATE, "GB/s")
        rows.append(row(_CASES[case], rate, _best(results, case, contender, _RATE), low=low))
    median, p99 = (series("layer/scraped/", key, "µs") for key in (_TIME, "p99_us"))
    nixl = _best(results, "layer", "NIXL", _TIME)
    rows.append(row("Last layer, with `/metrics` being scraped", median, nixl, high=1.2))
    rows.append(
        row("The same, 99th percentile", p99, replace(median, label="its median"), high=2.5)
    )
    for case, low in (("32k", 2), ("4k", 8)):
        rate = series(f"reno_{case}/kvxferd/", _RATE, "GB/s")
        nixl = _best(results, f"reno_{case}", "NIXL", _RATE)
        rows.append(row(f"{_CASES[f'tcp_{case}']}, both with Reno", rate, nixl, low=low))
    for case, how in (("tcp_32k", ""), ("reno_32k", ", both with Reno")):
        times = series(f"{case}/kvxferd/", _CPU, "s/GB"), _best(results, case, "NIXL", _CPU)
        rows.append(row(f"CPU time, TCP, 32 KiB blocks{how}", *times, high=0.5))
    return "\n".join(rows)


def staging_table(results: Results) -> str:
    """Staged copies, the gate and the prefix pool."""
    series, rows = partial(_series, results), list(HEAD)
    staged = series("tcp_32k/staged/", _RATE, "GB/s")
    mapped = series("tcp_32k/kvxferd/", _RATE, "GB/s", "mapped")
    rows.append(row("Staged on both ends, TCP, 32 KiB blocks", staged, mapped, low=0.6))
    memcpy, futex = _best(results, "pool", "C", _RATE), _best(results, "gate", "C", _TIME)
    for access, copy in itertools.product(("mapped", "staged"), ("save", "load")):
        rate = series(f"pool/{access}/", copy, "GB/s")
        rows.append(row(f"Pool {copy}, {access}", rate, memcpy, low=0.7))
    for access in ("mapped", "staged"):
        median, p99 = (series(f"gate/{access}/", key, "µs") for key in (_TIME, "p99_us"))
        rows.append(row(f"Attention start to gated copy, {access}", median, futex, high=5))
        own = replace(median, label="its median")
        rows.append(row("The same, 99th percentile", p99, own, high=5))
    for way, what, high in (
        ("capped", "gated KV, with a rate cap", 1.05),
        ("gated", "gated KV, with `gate.window_bytes` alone", 1.05),
        ("ungated", "ungated KV", 0),
    ):
        loaded = series(f"link/{way}/", "all_reduce_ms", "ms")
        quiet = series(f"link/{way}/", "quiet_ms", "ms", "quiet link")
        rows.append(row(f"All-reduce beside {what}", loaded, quiet, high=high))
        share = statistics.mean(series(f"link/{way}/", "delivered_in_step", "").values)
        target = f"100% | {verdict(share == 1)}" if high else "|"
        rows.append(f"| Steps that delivered all of it | {share:.0%} | | | {target} |")
    resident = series("first_token/kvxferd/", "resident_ms", "ms", "prefix in the engine")
    for way, what, high in (
        ("overlapped", "First token, 90% of 2,048 tokens in the pool", 1.15),
        ("loaded_first", "The same, loading before computing", 0),
    ):
        rows.append(
            row(what, series("first_token/kvxferd/", f"{way}_ms", "ms"), resident, high=high)
        )
    gather = partial(series, "gather/kvxferd/")
    times = gather("gather_ms", "ms"), gather("padded_ms", "ms", "padded and masked")
    rows.append(row("`ops.gather_kv`, lengths 8192, 16, 16, 16", *times, high=0.5))
    sizes = gather("gather_peak_mib", "MiB"), gather("output_mib", "MiB", "its output")
    rows.append(row("The same, peak memory", *sizes, high=1.2))
    if "gpu/kvxferd/" in results:
        rows += accelerator_rows.rows(results["gpu/kvxferd/"], "GPU")
    return "\n".join(rows)


def sizing_table(results: Results) -> str:
    """Compact transfers, DP sizing and planning."""
    series, rows = partial(_series, results), list(HEAD)
    wire = partial(series, "wire/kvxferd/")
    sizes = wire("wire_kib", "KiB"), wire("valid_kib", "KiB", "valid KV")
    rows.append(row("Bytes on the wire, worst of 100 tokens and up", *sizes, high=1.02))
    for access in ("mapped", "staged"):
        block = partial(series, f"partial/{access}/")
        times = block("compact_us", "µs"), block("whole_us", "µs", "the whole block")
        rows.append(row(f"One token of an HND block, {access}", *times))
    auto, equal = partial(series, "dp_link/auto/"), partial(series, "dp_link/equal/")
    short = auto("short_ms", "ms")
    alone = auto("alone_ms", "ms", "alone on the link")
    rows.append(row("DP ranks with 4096, 256, 256 and 0 tokens: short", short, alone, high=1.25))
    rows.append(row("The same", short, equal("short_ms", "ms", "first come")))
    times = auto("long_ms", "ms"), equal("long_ms", "ms", "first come")
    rows.append(row("The same: long", *times, high=1.15))
    shares = series("dp_skew/equal/", "exposed_ms", "ms", "equal shares")
    for key, what, high in (
        ("exposed_ms", "Changing skew, staged and gated", 0.5),
        ("signals_ms", "The same, sized from signals alone", 0),
    ):
        rows.append(row(what, series("dp_skew/auto/", key, "ms"), shares, high=high))
    informed = series("dp_nodes/metadata/", "exposed_ms", "ms")
    alone = series("dp_nodes/signals/", "exposed_ms", "ms", "from signals alone")
    rows.append(row("Changing skew over two nodes that share a link", informed, alone))
    for tp_size in (1, 8):
        request = partial(series, f"planning/kvxferd/{tp_size} to 1")
        times = request("planning_ms", "ms"), request("transfer_ms", "ms", "its transfer")
        rows.append(row(f"Planning 128k tokens, TP{tp_size} to TP1", *times, high=0.02))
    return "\n".join(rows)


def recovery_table(results: Results) -> str:
    """A limit on a time must hold in every round."""

    def limited(what: str, launches: list[str], key: str, unit: str, limit: float) -> str:
        worst = max(figures[key] for launch in launches for figures in results[launch])
        outcome = verdict(worst <= limit)
        figure = Series("at worst", [worst], unit)
        return f"| {what} | {figure} | | | at most {limit:g} | {outcome} |"

    rows, killed = list(HEAD), ["killed/tcp/", "killed/shm/"]
    for side, part in itertools.product(("prefill", "decode"), ("daemon", "engine")):
        key = f"{side}_{part}"
        what = f"Killed {side} {part}, noticed"
        rows.append(limited(what, killed, f"{key}_noticed_ms", "ms", 100))
        rows.append(limited("Its return to the next success", killed, f"{key}_back_ms", "ms", 1000))
    what = "Killed decode daemon with a message unread, noticed"
    rows.append(limited(what, killed, "decode_unread_noticed_ms", "ms", 100))
    rows.append(limited("Silent peer, noticed", ["silent/kvxferd/"], "noticed_seconds", "s", 3))
    beside = _series(results, "silent/kvxferd/", "beside_us", "µs")
    quiet = _series(results, "silent/kvxferd/", "quiet_us", "µs", "without it")
    rows.append(row("Another peer's small request meanwhile", beside, quiet, high=1.2))
    return "\n".join(rows)


def cluster_table(results: Results) -> str:
    series, rows = partial(_series, results), list(HEAD)
    for size, low in ((32, 1), (4, 5)):
        ours = series(f"cluster_{size}k/kvxferd/", _RATE, "GB/s")
        theirs = _best(results, f"cluster_{size}k", "Mooncake", _RATE)
        rows.append(row(f"Over Mooncake, {size} KiB blocks", ours, theirs, low=low))
    load = "cluster_load/kvxferd/"
    ways = results[load][0].keys() - {"kvxferd", "master_us"}
    reads = [series(load, way, "GB/s", f"the store ({way})") for way in ways]
    best = max(reads, key=lambda read: statistics.median(read.values))
    rows.append(row("Load from Mooncake Store", series(load, "kvxferd", "GB/s"), best, low=0.8))
    rows.append(
        f"| Its master's CPU time, a saved block | {series(load, 'master_us', 'µs')} | | | | |"
    )
    token = partial(series, "cluster_token/kvxferd/")
    full = token("full_ms", "ms", "full prefill")
    for key, what, high in (
        ("shared_ms", "First token, 90% of 2,048 tokens from another node", 0.25),
        ("resident_ms", "The same, with those tokens in the engine", 0),
    ):
        rows.append(row(what, token(key, "ms"), full, high=high))
    peers = partial(series, "cluster_peers/kvxferd/")
    rates = peers(f"many_{_RATE}", "GB/s"), peers(f"one_{_RATE}", "GB/s", "one peer")
    rows.append(row("256 peers", *rates, low=0.8))
    own, kernel = peers("kib_per_peer", "KiB"), peers("kernel_kib_per_peer", "KiB")
    outcome = verdict(max(own.values) + max(kernel.values) < 1024)
    rows.append(
        f"| An idle peer | {own}, and {kernel} in the kernel | | | under 1024 | {outcome} |"
    )
    rows.append(f"| The same, CPU time | {peers('cpu_us_per_second_per_peer', 'µs/s')} | | | | |")
    return "\n".join(rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, (case, title) in zip(figure.subplots(1, len(_CASES)), _CASES.items(), strict=True):
        names = [
            n
            for n in ("Mooncake", "NIXL", "C", "kvxferd")
            if any(k.startswith(f"{case}/{n}/") for k in results)
        ]
        for place, name in enumerate(names):
            values = _best(results, case, name, _RATE).values
            middle = statistics.median(values)
            axes.barh(place, middle, color="#1f6fb2" if name == "kvxferd" else "#b5bcc4")
            axes.plot(values, [place] * len(values), "k|", markersize=7)
            axes.annotate(
                f"{middle:.2f}", (max(values), place), (5, -3), textcoords="offset points"
            )
        axes.set_yticks(range(len(names)), [{"C": "C, one stream"}.get(n, n) for n in names])
        axes.set(title=title, xlabel="GB/s (bar: median; ticks: launches)")
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
