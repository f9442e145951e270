"""The throughput benchmark's engines, with SmolLM2's KV in place of random bits."""

from functools import cached_property

from benchmarks import real_kv
from kvxferd._cli.bench import ranks


class _Real(ranks.Rank):
    @cached_property
    def _planes(self) -> list[bytes]:
        return real_kv.planes("SmolLM2")

    def _content(self, plane_index: int) -> bytes:
        """A real plane over and over. The code gains nothing from repeats."""
        size = len(super()._content(plane_index))
        plane = self._planes[plane_index % len(self._planes)]
        return (plane * (size // len(plane) + 1))[:size]


class Prefill(_Real, ranks.Prefill):
    pass


class Decode(_Real, ranks.Decode):
    pass
