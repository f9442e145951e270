"""The connector's statistics, for vLLM's log line and its /metrics."""

import statistics
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

_BUCKETS_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 300]


class Stats(metrics.KVConnectorStats):
    """`data` has the seconds that each rank's transfers were open, by "kind outcome"."""

    def add(self, kind: str, outcome: str, seconds: float) -> None:
        self.data.setdefault(f"{kind} {outcome}", []).append(seconds)

    def reset(self) -> None:
        self.data: dict[str, list[float]] = {}

    def aggregate(self, other: "Stats") -> "Stats":
        keys = {**self.data, **other.data}
        return Stats({key: self.data.get(key, []) + other.data.get(key, []) for key in keys})

    def reduce(self) -> dict[str, int | float]:
        summary: dict[str, int | float] = {}
        for key, seconds in sorted(self.data.items()):
            summary[key] = len(seconds)
            summary[f"{key}, median ms"] = round(statistics.median(seconds) * 1000, 1)
        return summary

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(metrics.KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seconds = self._histogram_cls(
            name="kvxferd_vllm_transfer_seconds",
            documentation="From a rank's call to the end of its transfer.",
            labelnames=[*self._labelnames, "kind", "outcome"],
            buckets=_BUCKETS_SECONDS,
        )

    def observe(self, transfer_stats_data: dict[str, list[float]], engine_idx: int = 0) -> None:
        for key, samples in transfer_stats_data.items():
            series = self._seconds.labels(*self.per_engine_labelvalues[engine_idx], *key.split())
            for seconds in samples:
                series.observe(seconds)
