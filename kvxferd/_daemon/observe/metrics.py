"""The Prometheus metrics. No label ever holds a user's text, so the set of series is bounded."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.prefix.index import PrefixIndex
from kvxferd._core.protocol.operator import DpRank
from kvxferd._daemon.fabric import Fabric
from kvxferd._daemon.prefix.store.tier import Tier
from kvxferd._daemon.runtime import logs

DIRECTIONS = ("send", "receive")
TRANSPORTS = {"tcp": 0, "shm": 1, "mooncake": 3}  # with their places in the native counters
# These are in the order of the native counters.
_GATED = ("load", "save", "send")
_RING_DIRECTIONS = ("to_host", "to_device")
_MOVED = (*DIRECTIONS, "save", "load")
_EXPOSED_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


@dataclass
class Held:
    transfers: int
    blocks: int
    oldest_seconds: float


@dataclass
class Reading:
    """The daemon's state at one scrape."""

    stats: _native.Stats
    held: dict[str, Held]  # by direction
    peers: dict[tuple[str, str], int]  # by direction and transport
    ranks: int
    ranks_in_doubt: int
    wedged_threads: int
    reload_failed: bool
    queue_depth: int
    rings: list[list[int]]  # per rank: bytes in use in each direction, and what each has
    index: PrefixIndex
    tier: Tier | None
    fabric: Fabric | None
    dp_ranks: list[DpRank]
    dp_moved_before: dict[int, list[int]]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="kvxferd", registry=self.registry)
        self._ends = _Ends()
        self.registry.register(self._ends)
        self.exposed = Histogram(
            "kvxferd_exposed_seconds",
            "From a send's last written layer to its receiver's acknowledgement.",
            buckets=_EXPOSED_BOUNDS,
            registry=self.registry,
        )
        self.resumptions = Counter(
            "kvxferd_link_resumptions",
            "Links to a source that were resumed after a broken connection or damaged bytes.",
            registry=self.registry,
        )
        looked_up = Counter(
            "kvxferd_pool_lookup_blocks",
            "Keys that lookups asked for.",
            ["outcome"],
            registry=self.registry,
        )
        self._hits, self._misses = looked_up.labels("hit"), looked_up.labels("miss")

    def count_lookup(self, hits: int, misses: int) -> None:
        self._hits.inc(hits)
        self._misses.inc(misses)

    def count_end(self, direction: str, failure: Failure | None) -> None:
        self._ends.counts[direction, failure.reason if failure else None] += 1

    def watch(self, read: Callable[[], Reading]) -> None:
        self.registry.register(_StateCollector(read))


class _Ends(Collector):
    """Plain numbers: a Counter with this many labels is slow to collect."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(itertools.product(_MOVED, (None, *Reason)), 0)

    def collect(self) -> Iterator[Metric]:
        ends = CounterMetricFamily(
            "kvxferd_transfers",
            "Transfers that have ended, one per rank.",
            labels=["direction", "outcome", "reason"],
        )
        for (direction, reason), count in self.counts.items():
            outcome = ("failure", reason.value) if reason else ("success", "none")
            ends.add_metric([direction, *outcome], count)
        yield ends


class _StateCollector(Collector):
    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read
        self._dp_labels: dict[int, str] = {}

    def collect(self) -> Iterator[Metric]:
        reading = self._read()
        yield from _traffic(reading.stats)
        yield from _signals(reading)
        yield from _state(reading)
        yield from _gate(reading.stats)
        yield from _rings(reading)
        yield from _pool(reading)
        yield from _store(reading.tier)
        yield from _helpers(reading)
        yield from _dp(reading, self._dp_label)

    def _dp_label(self, dp: int) -> str:
        """A DP rank keeps its label for good, so that no counter falls."""
        if len(self._dp_labels) < limits.DP_LABELS_MAX:
            self._dp_labels[dp] = str(dp)
        return self._dp_labels.get(dp, "other")


def _traffic(stats: _native.Stats) -> Iterator[Metric]:
    moved = CounterMetricFamily(
        "kvxferd_bytes", "KV bytes moved, without framing.", labels=["direction", "transport"]
    )
    for direction, counts in zip(DIRECTIONS, (stats.sent_bytes, stats.inbound_bytes), strict=True):
        for transport, place in TRANSPORTS.items():
            moved.add_metric([direction, transport], counts[place])
    yield moved
    yield CounterMetricFamily(
        "kvxferd_stale_frames",
        "Frames dropped because their transfer or attempt was over.",
        stats.stale_frames,
    )


def _signals(reading: Reading) -> Iterator[Metric]:
    stats = reading.stats
    signals = CounterMetricFamily("kvxferd_signals", "Layer signals read.", labels=["outcome"])
    signals.add_metric(["accepted"], stats.signals_read - stats.signals_ignored)
    signals.add_metric(["ignored"], stats.signals_ignored)
    signals.add_metric(["malformed"], stats.signals_malformed)
    yield signals
    yield HistogramMetricFamily(
        "kvxferd_signal_to_send_seconds",
        "From reading a layer's signal to starting on its bytes, where a receiver was waiting.",
        _buckets(stats.signal_to_send),
        stats.signal_to_send.seconds,
    )
    yield GaugeMetricFamily(
        "kvxferd_queue_depth", "Messages in the fullest signal queue.", reading.queue_depth
    )
    yield GaugeMetricFamily(
        "kvxferd_ranks_in_doubt",
        "Ranks whose external signals are ignored until their open steps end.",
        reading.ranks_in_doubt,
    )


def _state(reading: Reading) -> Iterator[Metric]:
    yield GaugeMetricFamily("kvxferd_ranks", "Attached ranks.", reading.ranks)
    yield GaugeMetricFamily(
        "kvxferd_wedged_threads", "Threads that move KV and have stopped.", reading.wedged_threads
    )
    yield GaugeMetricFamily(
        "kvxferd_reload_failed", "Whether the latest reload was refused.", reading.reload_failed
    )
    yield CounterMetricFamily(
        "kvxferd_log_dropped_lines", "Log lines that stderr did not take.", logs.dropped_lines()
    )
    peers = GaugeMetricFamily(
        "kvxferd_peers", "Links to other daemons.", labels=["direction", "transport"]
    )
    for labels in itertools.product(DIRECTIONS, TRANSPORTS):
        peers.add_metric(labels, reading.peers.get(labels, 0))
    yield peers
    for name, text, field in (
        ("kvxferd_open_transfers", "Transfers that have not ended.", "transfers"),
        ("kvxferd_held_blocks", "Blocks in the tables of open transfers.", "blocks"),
        ("kvxferd_held_blocks_age_seconds", "Age of the oldest open transfer.", "oldest_seconds"),
    ):
        gauge = GaugeMetricFamily(name, text, labels=["direction"])
        for direction, held in reading.held.items():
            gauge.add_metric([direction], getattr(held, field))
        yield gauge


def _gate(stats: _native.Stats) -> Iterator[Metric]:
    waits = HistogramMetricFamily(
        "kvxferd_gate_wait_seconds",
        "From a gated layer being ready to its first bytes passing the gate.",
        labels=["direction"],
    )
    late = CounterMetricFamily(
        "kvxferd_gate_deadlines",
        "Layers that went outside a window, since their deadline had passed.",
        labels=["direction"],
    )
    for direction, wait, count in zip(_GATED, stats.gate_waits, stats.gate_deadlines, strict=True):
        waits.add_metric([direction], _buckets(wait), wait.seconds)
        late.add_metric([direction], count)
    yield from (waits, late)


def _rings(reading: Reading) -> Iterator[Metric]:
    labels = ["direction"]
    size = GaugeMetricFamily("kvxferd_ring_capacity_bytes", "Of all staging rings.", labels=labels)
    used = GaugeMetricFamily("kvxferd_ring_used_bytes", "Of slots in use.", labels=labels)
    waits = CounterMetricFamily("kvxferd_ring_waits", "Waits for a free slot.", labels=labels)
    for side, direction in enumerate(_RING_DIRECTIONS):
        size.add_metric([direction], sum(ring[-1] for ring in reading.rings))
        used.add_metric([direction], sum(ring[side] for ring in reading.rings))
        waits.add_metric([direction], reading.stats.ring_waits[side])
    yield from (size, used, waits)


def _pool(reading: Reading) -> Iterator[Metric]:
    index, stats = reading.index, reading.stats
    yield GaugeMetricFamily("kvxferd_pool_capacity_bytes", "Of the prefix pool.", index.size)
    yield GaugeMetricFamily("kvxferd_pool_used_bytes", "Taken by its blocks.", index.used_bytes)
    yield GaugeMetricFamily("kvxferd_pool_blocks", "Blocks in it, whole or not.", len(index))
    yield CounterMetricFamily("kvxferd_pool_evictions", "Blocks evicted.", index.evictions)
    copied = CounterMetricFamily(
        "kvxferd_pool_bytes", "KV bytes copied to and from it.", labels=["direction"]
    )
    copied.add_metric(["save"], stats.saved_bytes)
    copied.add_metric(["load"], stats.inbound_bytes[2])
    yield copied


def _store(tier: Tier | None) -> Iterator[Metric]:
    counts: dict[str, int] = tier.client.counts if tier else {}
    waiting = len(tier.uploads.waiting) if tier else 0
    yield GaugeMetricFamily("kvxferd_store_waiting_blocks", "Yet to go to the store.", waiting)
    moved = CounterMetricFamily("kvxferd_store_bytes", "Of its objects.", labels=["direction"])
    moved.add_metric(["save"], counts.get("write_bytes", 0))
    moved.add_metric(["load"], counts.get("read_bytes", 0))
    blocks = CounterMetricFamily("kvxferd_store_blocks", "What became of them.", labels=["outcome"])
    for outcome in ("stored", "refused", "dropped", "hit", "missing", "damaged"):
        blocks.add_metric([outcome], counts.get(outcome, 0))
    yield from (moved, blocks)
    yield CounterMetricFamily(
        "kvxferd_store_late_lookups",
        "Lookups that went on without its answer.",
        counts.get("late_lookups", 0),
    )


def _helpers(reading: Reading) -> Iterator[Metric]:
    tier, fabric, labels = reading.tier, reading.fabric, ["helper"]
    helpers = {"store": tier.client.helper} if tier else {}
    helpers |= {"server": fabric.server, "reader": fabric.reader} if fabric else {}
    up = GaugeMetricFamily("kvxferd_helper_up", "Whether it can be used.", labels=labels)
    ends = CounterMetricFamily("kvxferd_helper_failures", "Times that it went down.", labels=labels)
    for name, helper in helpers.items():
        up.add_metric([name], helper.up.is_set())
        ends.add_metric([name], helper.failures)
    yield from (up, ends)


def _dp(reading: Reading, label: Callable[[int], str]) -> Iterator[Metric]:
    """Engines that share a daemon add up."""
    for field, text in (
        ("tokens", "New tokens in the latest step."),
        ("step_bytes", "The KV that the latest step's prefill tokens make."),
        ("window_bytes", "The budget of gated bytes for a window, now."),
        ("staging_bytes", "The budget of shared staging memory, now."),
        ("waiting_bytes", "KV that is written and not yet on its way."),
    ):
        gauge = GaugeMetricFamily(f"kvxferd_dp_{field}", text, labels=["dp"])
        for dp, value in _sums((label(r.dp), getattr(r, field)) for r in reading.dp_ranks):
            gauge.add_metric([dp], value)
        yield gauge
    moved = CounterMetricFamily("kvxferd_dp_bytes", "KV bytes moved.", labels=["dp", "direction"])
    rows = [*reading.dp_moved_before.items(), *((r.dp, r.moved_bytes) for r in reading.dp_ranks)]
    for index, direction in enumerate(_MOVED):
        for dp, value in _sums((label(dp), counts[index]) for dp, counts in rows):
            moved.add_metric([dp, direction], value)
    yield moved


def _sums(rows: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    sums: dict[str, int] = {}
    for key, value in rows:
        sums[key] = sums.get(key, 0) + value
    return sorted(sums.items())


def _buckets(histogram: _native.Histogram) -> list[tuple[str, float]]:
    bounds = [floatToGoString(us / 1e6) for us in _native.DELAY_BOUNDS_US]  # type: ignore[no-untyped-call]
    return list(zip([*bounds, "+Inf"], itertools.accumulate(histogram.counts), strict=True))
