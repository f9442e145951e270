"""Finds the open sends and saves that read a block, at a cost that others do not add to."""

from collections.abc import Iterable
from typing import Generic, TypeVar

_Reader = TypeVar("_Reader")


class ReadersByBlock(Generic[_Reader]):
    def __init__(self) -> None:
        self._first: dict[int, _Reader] = {}  # most blocks have only one
        self._others: dict[int, dict[_Reader, None]] = {}

    def add(self, reader: _Reader, blocks: Iterable[int]) -> None:
        claim = self._first.setdefault
        for block in blocks:
            if claim(block, reader) is not reader:
                self._others.setdefault(block, {})[reader] = None

    def remove(self, reader: _Reader, blocks: Iterable[int]) -> None:
        first, others = self._first, self._others
        for block in blocks:
            if first.get(block) is reader:
                del first[block]
            if block in others:
                others[block].pop(reader, None)
                if not others[block]:
                    del others[block]
        if not first:
            first.clear()  # or it would keep the room that it once needed

    def of(self, blocks: set[int]) -> set[_Reader]:
        found = {self._first[block] for block in blocks if block in self._first}
        return found.union(*(self._others[block] for block in blocks if block in self._others))
