"""The Prometheus metrics. No label ever holds a user's text, so the set of series is fixed."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvxferd import _native
from kvxferd._core.errors import Failure, Reason

DIRECTIONS = ("send", "receive")
TRANSPORTS = ("tcp", "shm")  # in the order of the native counters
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
    queue_depth: int


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="kvxferd", registry=self.registry)
        transfers = Counter(
            "kvxferd_transfers",
            "Transfers that have ended, one per rank.",
            ["direction", "outcome", "reason"],
            registry=self.registry,
        )
        self._ends = {
            (direction, reason): transfers.labels(
                direction, "failure" if reason else "success", reason.value if reason else "none"
            )
            for direction in DIRECTIONS
            for reason in (None, *Reason)
        }
        self.exposed = Histogram(
            "kvxferd_exposed_seconds",
            "From a send's last written layer to its receiver's acknowledgement.",
            buckets=_EXPOSED_BOUNDS,
            registry=self.registry,
        )

    def count_end(self, direction: str, failure: Failure | None) -> None:
        self._ends[direction, failure.reason if failure else None].inc()

    def watch(self, read: Callable[[], Reading]) -> None:
        self.registry.register(_StateCollector(read))


class _StateCollector(Collector):
    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        reading = self._read()
        yield from _traffic(reading.stats)
        yield from _signals(reading)
        yield from _state(reading)


def _traffic(stats: _native.Stats) -> Iterator[Metric]:
    moved = CounterMetricFamily(
        "kvxferd_bytes", "KV bytes moved, without framing.", labels=["direction", "transport"]
    )
    for direction, counts in zip(DIRECTIONS, (stats.sent_bytes, stats.received_bytes), strict=True):
        for transport, count in zip(TRANSPORTS, counts, strict=True):
            moved.add_metric([direction, transport], count)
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
    bounds = [floatToGoString(us / 1e6) for us in _native.DELAY_BOUNDS_US]  # type: ignore[no-untyped-call]
    yield HistogramMetricFamily(
        "kvxferd_signal_to_send_seconds",
        "From reading a layer's signal to starting on its bytes, where a receiver was waiting.",
        list(zip([*bounds, "+Inf"], itertools.accumulate(stats.delay_counts), strict=True)),
        stats.delay_seconds,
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
