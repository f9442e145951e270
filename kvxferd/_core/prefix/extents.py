"""Hands out parts of one range of memory.

A request may be met in several runs, so entries of different sizes waste nothing between them.
"""

import itertools

Run = tuple[int, int]  # offset, bytes

_TRIES = 16  # for a place in one piece


class Extents:
    def __init__(self, size: int) -> None:
        self.free_bytes = 0
        self._by_start: dict[int, int] = {}  # the end of each free run
        self._by_end: dict[int, int] = {}
        if size:
            self.give_back([(0, size)])

    def take(self, size: int) -> list[Run]:
        assert 0 < size <= self.free_bytes
        self.free_bytes -= size
        runs = []
        while size:
            for start, end in itertools.islice(reversed(self._by_start.items()), _TRIES):
                if end - start >= size:
                    break
            taken = min(end - start, size)
            del self._by_start[start], self._by_end[end]
            if start + taken < end:
                self._add(start + taken, end)
            runs.append((start, taken))
            size -= taken
        return runs

    def give_back(self, runs: list[Run]) -> None:
        for start, size in runs:
            self.free_bytes += size
            end = start + size
            if start in self._by_end:
                start = self._by_end.pop(start)
            if end in self._by_start:
                end = self._by_start.pop(end)
            self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        self._by_start[start], self._by_end[end] = end, start
