"""The Prometheus metrics. No label ever holds a user's text, so the set of series is bounded.

The parts of the daemon keep plain numbers, which are read here at each scrape.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Reason
from kvxferd._core.protocol.client import FEATURES
from kvxferd._daemon.config import transports
from kvxferd._daemon.daemon import Daemon
from kvxferd._daemon.observe.dp_statistics import dp_ranks
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.prefix.tiers.disk import CAUSES as DISK_CAUSES
from kvxferd._daemon.ranks.attached_rank import Transfer
from kvxferd._daemon.ranks.rank_table import RankTable
from kvxferd._daemon.runtime import logs

# These are in the order of the native counters.
_DIRECTIONS = ("send", "receive", "save", "load")
_GATED = ("load", "save", "send")
_RING_DIRECTIONS = ("to_host", "to_device")
_READ_IN_PLACE = ("shm", "direct")  # their frames only say where the KV lies

# One number, or a number for each value of the labels: a string, or a tuple if there are several.
_Values = float | Mapping[Any, float]


def registry(daemon: Daemon) -> CollectorRegistry:
    collectors = CollectorRegistry()
    ProcessCollector(namespace="kvxferd", registry=collectors)
    collectors.register(_DaemonCollector(daemon))
    return collectors


class _DaemonCollector(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._dp_labels: dict[int, str] = {}

    def collect(self) -> Iterator[Metric]:
        daemon, stats = self._daemon, self._daemon.data_plane.stats()
        yield from _totals(daemon, stats)
        yield from _signals(daemon, stats)
        yield from _health(daemon)
        yield from _open_now(daemon)
        yield from _gate(stats)
        yield from _rings(daemon.ranks, stats)
        yield from _pool(daemon.pool, stats)
        yield from _disk(daemon.pool)
        yield from _store(daemon.pool)
        yield from _helpers(daemon)
        yield from self._dp(daemon.ranks)

    def _dp(self, ranks: RankTable) -> Iterator[Metric]:
        """Engines that share a daemon add up."""
        present = dp_ranks(ranks)
        for field, text in (
            ("tokens", "New tokens in the latest step."),
            ("step_bytes", "The KV that the latest step's prefill tokens make."),
            ("window_bytes", "The budget of gated bytes for a window, now."),
            ("staging_bytes", "The budget of shared staging memory, now."),
            ("waiting_bytes", "KV that is written and not yet on its way."),
        ):
            sums = self._by_dp((rank.dp, getattr(rank, field)) for rank in present)
            yield _gauge(f"dp_{field}", text, sums, "dp")
        rows = [*ranks.moved_before.items(), *((rank.dp, rank.moved_bytes) for rank in present)]
        moved = {
            (dp, direction): value
            for index, direction in enumerate(_DIRECTIONS)
            for dp, value in self._by_dp((dp, counts[index]) for dp, counts in rows).items()
        }
        yield _counter("dp_bytes", "KV bytes moved.", moved, "dp", "direction")

    def _by_dp(self, rows: Iterable[tuple[int, int]]) -> dict[str, int]:
        """A DP rank keeps its label for good, so that no counter falls."""
        sums = Counter[str]()
        for dp, value in rows:
            if len(self._dp_labels) < limits.DP_LABELS_MAX:
                self._dp_labels[dp] = str(dp)
            sums[self._dp_labels.get(dp, "other")] += value
        return dict(sorted(sums.items()))


def _totals(daemon: Daemon, stats: _native.Stats) -> Iterator[Metric]:
    ends = {}
    for direction, reason in itertools.product(_DIRECTIONS, (None, *Reason)):
        outcome = ("failure", reason.value) if reason else ("success", "none")
        ends[(direction, *outcome)] = daemon.outcomes.total(direction, reason)
    text = "Transfers that have ended, one per rank."
    yield _counter("transfers", text, ends, "direction", "outcome", "reason")
    text = "From a send's last written layer to its receiver's acknowledgement."
    exposed = stats.exposed
    yield HistogramMetricFamily("kvxferd_exposed_seconds", text, _buckets(exposed), exposed.seconds)
    text = "Links to a source that were resumed after a broken connection or damaged bytes."
    yield _counter("link_resumptions", text, daemon.link_context.resumptions)
    text = "Keys that lookups asked for."
    looked_up = {"hit": daemon.pool.hits.total(), "miss": daemon.pool.misses}
    yield _counter("pool_lookup_blocks", text, looked_up, "outcome")
    text = "Keys that lookups found, by the tier that added them to the hit."
    yield _counter("pool_hit_blocks", text, daemon.pool.hits, "tier")
    moved = {
        (direction, transport): counts.get(transport, 0)
        for direction, counts in (("send", stats.sent_bytes), ("receive", stats.received_bytes))
        for transport in transports.names()
    }
    yield _counter("bytes", "KV bytes moved, without framing.", moved, "direction", "transport")
    frames = {"send": stats.sent_wire_bytes, "receive": stats.received_wire_bytes}
    crossed = {
        (direction, name): kv if name in _READ_IN_PLACE else frames[direction].get(name, 0)
        for (direction, name), kv in moved.items()
    }
    text = "Bytes that crossed for that KV, after compression and with framing."
    yield _counter("wire_bytes", text, crossed, "direction", "transport")
    text = "Frames dropped because their transfer or attempt was over."
    yield _counter("stale_frames", text, stats.stale_frames)


def _open_now(daemon: Daemon) -> Iterator[Metric]:
    peers = {
        (direction, transport): sum(link.transport == transport for link in side.links.values())
        for direction, side in (("send", daemon.sends), ("receive", daemon.receives))
        for transport in transports.names()
    }
    yield _gauge("peers", "Links to other daemons.", peers, "direction", "transport")
    routes = Counter(daemon.transports.routes())
    text = "Pairs of ranks that this daemon receives for on direct links. Those that are off stage."
    yield _gauge("direct_routes", text, {"on": routes[True], "off": routes[False]}, "state")
    open: dict[str, list[Transfer]] = {direction: [] for direction in _DIRECTIONS}  # oldest first
    open["send"] += daemon.sends.transfers.values()
    open["receive"] += daemon.receives.transfers.values()
    for transfer in daemon.pool.transfers.values():
        open[transfer.direction].append(transfer)
    now = time.monotonic()
    counts = {direction: len(some) for direction, some in open.items()}
    blocks = {direction: sum(t.blocks for t in some) for direction, some in open.items()}
    ages = {d: now - some[0].record.opened_at if some else 0.0 for d, some in open.items()}
    yield _gauge("open_transfers", "Transfers that have not ended.", counts, "direction")
    yield _gauge("held_blocks", "Blocks in the tables of open transfers.", blocks, "direction")
    yield _gauge("held_blocks_age_seconds", "Age of the oldest open transfer.", ages, "direction")


def _signals(daemon: Daemon, stats: _native.Stats) -> Iterator[Metric]:
    ignored, malformed = stats.signals_ignored, stats.signals_malformed
    read = {"accepted": stats.signals_read - ignored, "ignored": ignored, "malformed": malformed}
    yield _counter("signals", "Layer signals read.", read, "outcome")
    yield HistogramMetricFamily(
        "kvxferd_signal_to_send_seconds",
        "From reading a layer's signal to starting on its bytes, where a receiver was waiting.",
        _buckets(stats.signal_to_send),
        stats.signal_to_send.seconds,
    )
    sources = daemon.clients.signal_sources()
    depth = max((source.depth() for source in sources), default=0)
    yield _gauge("queue_depth", "Messages in the fullest signal queue.", depth)
    text = "Ranks whose external signals are ignored until their open steps end."
    yield _gauge("ranks_in_doubt", text, sum(source.in_doubt() for source in sources))
    yield _gauge("ranks", "Attached ranks.", len(sources))


def _health(daemon: Daemon) -> Iterator[Metric]:
    yield _gauge("wedged_threads", "Threads that move KV and have stopped.", daemon.watchdog.wedged)
    refused = daemon.reload_problem is not None
    yield _gauge("reload_failed", "Whether the latest reload was refused.", refused)
    yield _counter("log_dropped_lines", "Log lines that stderr did not take.", logs.dropped_lines())


def _helpers(daemon: Daemon) -> Iterator[Metric]:
    helpers = {tier.name: tier.helper for tier in daemon.pool.uploads}
    helpers |= daemon.transports.helpers()
    up = {name: helper.up.is_set() for name, helper in helpers.items()}
    failures = {name: helper.failures for name, helper in helpers.items()}
    yield _gauge("helper_up", "Whether it can be used.", up, "helper")
    yield _counter("helper_failures", "Times that it went down.", failures, "helper")


def _gate(stats: _native.Stats) -> Iterator[Metric]:
    text = "From a gated layer being ready to its first bytes passing the gate."
    waits = HistogramMetricFamily("kvxferd_gate_wait_seconds", text, labels=["direction"])
    for direction, wait in zip(_GATED, stats.gate_waits, strict=True):
        waits.add_metric([direction], _buckets(wait), wait.seconds)
    yield waits
    late = dict(zip(_GATED, stats.gate_deadlines, strict=True))
    text = "Layers that went outside a window, since their deadline had passed."
    yield _counter("gate_deadlines", text, late, "direction")


def _rings(ranks: RankTable, stats: _native.Stats) -> Iterator[Metric]:
    rings = [attached.thread.ring_bytes() for attached in ranks]  # in use each way, then the size
    size = dict.fromkeys(_RING_DIRECTIONS, sum(ring[-1] for ring in rings))
    used = {way: sum(ring[side] for ring in rings) for side, way in enumerate(_RING_DIRECTIONS)}
    waits = dict(zip(_RING_DIRECTIONS, stats.ring_waits, strict=True))
    yield _gauge("ring_capacity_bytes", "Of all staging rings.", size, "direction")
    yield _gauge("ring_used_bytes", "Of slots in use.", used, "direction")
    yield _counter("ring_waits", "Waits for a free slot.", waits, "direction")
    without = Counter(name for rank in ranks for name in {f.feature for f in rank.fallbacks})
    text = "Ranks that go without a feature of their device, and so are slower."
    yield _gauge("fallback_ranks", text, {name: without[name] for name in FEATURES}, "feature")


def _pool(pool: PrefixPool, stats: _native.Stats) -> Iterator[Metric]:
    index, copied = pool.host.index, {"save": stats.saved_bytes, "load": stats.loaded_bytes}
    yield _gauge("pool_capacity_bytes", "Of the prefix pool.", index.size)
    yield _gauge("pool_used_bytes", "Taken by its blocks.", index.used_bytes)
    yield _gauge("pool_blocks", "Blocks in it, whole or not.", index.entries)
    yield _counter("pool_evictions", "Blocks evicted.", index.evictions)
    yield _counter("pool_bytes", "KV bytes copied to and from it.", copied, "direction")


def _disk(pool: PrefixPool) -> Iterator[Metric]:
    disk = pool.disk
    counts, files = (disk.counts, disk.files) if disk else (Counter[str](), None)
    moved = {"save": counts["write_bytes"], "load": counts["read_bytes"]}
    outcomes = "stored", "refused", "dropped", "evicted", "missing", "damaged"
    yield _gauge("disk_capacity_bytes", "Of the disk tier.", files.capacity if files else 0)
    yield _gauge("disk_used_bytes", "Taken by its files.", files.used_bytes if files else 0)
    yield _gauge("disk_held_blocks", "Blocks in them.", files.index.blocks if files else 0)
    waiting = pool.uploads[disk].waiting if disk else 0
    yield _gauge("disk_waiting_blocks", "Yet to go to the disk.", waiting)
    yield _counter("disk_bytes", "Of its objects.", moved, "direction")
    yield _counter(
        "disk_blocks", "What became of them.", {o: counts[o] for o in outcomes}, "outcome"
    )
    errors = {cause: disk.errors[cause] if disk else 0 for cause in DISK_CAUSES}
    yield _counter("disk_errors", "Faults of the disk, which gave misses.", errors, "cause")


def _store(pool: PrefixPool) -> Iterator[Metric]:
    counts = (pool.store.counts if pool.store else Counter()) + Counter(hit=pool.hits["store"])
    waiting = pool.uploads[pool.store].waiting if pool.store else 0
    moved = {"save": counts["write_bytes"], "load": counts["read_bytes"]}
    outcomes = "stored", "refused", "dropped", "hit", "from_ssd", "missing", "damaged"
    blocks = {outcome: counts[outcome] for outcome in outcomes}
    yield _gauge("store_waiting_blocks", "Yet to go to the store.", waiting)
    yield _counter("store_bytes", "Of its objects.", moved, "direction")
    yield _counter("store_blocks", "What became of them.", blocks, "outcome")
    late = counts["late_lookups"]
    yield _counter("store_late_lookups", "Lookups that went on without its answer.", late)


def _counter(name: str, text: str, values: _Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"kvxferd_{name}", text, labels=labels), values)


def _gauge(name: str, text: str, values: _Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"kvxferd_{name}", text, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: _Values) -> Metric:
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family


def _buckets(histogram: _native.Histogram) -> list[tuple[str, float]]:
    bounds = [floatToGoString(us / 1e6) for us in histogram.bounds_us]  # type: ignore[no-untyped-call]
    return list(zip([*bounds, "+Inf"], itertools.accumulate(histogram.counts), strict=True))
