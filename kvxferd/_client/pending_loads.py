"""Which loads a rank's sends and saves must wait for. Every method needs the ledger's lock.

A load matters until it has succeeded. One that has failed matters until the engine has been told
so, since until then the engine takes its blocks to be filling.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvxferd._client.prefix import Load
    from kvxferd._client.readers import Reader


class PendingLoads:
    def __init__(self) -> None:
        self.readers: dict[Reader, None] = {}  # the open sends and saves
        self._by_block: dict[int, Load] = {}

    def readers_of(self, table: list[int]) -> "list[Reader]":
        blocks = set(table)
        return [reader for reader in self.readers if not blocks.isdisjoint(reader._table)]

    def loads_of(self, table: list[int]) -> "list[Load]":
        if not self._by_block:
            return []
        return [load for load in dict.fromkeys(map(self._by_block.get, table)) if load is not None]

    def snapshot(self) -> "PendingLoads":
        """Its `loads_of` gives the loads that matter now, also once they are forgotten here."""
        frozen = PendingLoads()
        frozen._by_block = self._by_block.copy()
        return frozen

    def add(self, load: "Load", table: list[int]) -> None:
        self._by_block.update(dict.fromkeys(table, load))

    def forget(self, load: "Load", table: list[int]) -> None:
        for block in table:
            if self._by_block.get(block) is load:
                del self._by_block[block]
