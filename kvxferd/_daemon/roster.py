"""The attached ranks that have a cache."""

import operator

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout import Layout
from kvxferd._core.party import Party
from kvxferd._core.prefix_plan import can_be_pooled, entry_bytes
from kvxferd._daemon import logs
from kvxferd._daemon.calls import Calls
from kvxferd._daemon.crews import Crews
from kvxferd._daemon.movers import Movers
from kvxferd._daemon.node import Node
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.signal_sources import SignalSource


class Roster:
    def __init__(self, node: Node, movers: Movers) -> None:
        config = node.config
        self.served: dict[int, Calls] = {}  # by resident
        # By model and name, for lookups without a cache. They outlast a restart of the ranks.
        self.layouts: dict[tuple[str, str], Layout] = {}
        self.crews = Crews(config, node.hub)
        self.signal_sources: set[SignalSource] = set()  # of all ranks, with a cache or not
        self._movers = movers
        # By DP rank, what ranks that have left had moved, so that the metrics never fall.
        self.moved_before: dict[int, list[int]] = {}
        self._pool_bytes = config.pool.host_bytes

    def residents(self) -> list[Resident]:
        return [calls.resident for calls in self.served.values()]

    def admit(self, calls: Calls) -> int | None:
        """Returns what `Crews.join` does."""
        party = calls.resident.party
        self.served[calls.resident.id] = calls
        calls.resident.on_resumed = self._movers.ask_again
        self.layouts.pop((party.model, party.name), None)
        self.layouts[party.model, party.name] = party.layout
        if len(self.layouts) > 2 * limits.ENGINE_CONNECTIONS_MAX:
            del self.layouts[next(iter(self.layouts))]
        self._seat(party)
        size, block = self._pool_bytes, entry_bytes(party.layout)
        if 0 < size < block and can_be_pooled(party.layout):
            logs.warning("pool.host_bytes has no room for one block", bytes=size, block_bytes=block)
        return self.crews.join(calls.resident)

    def dismiss(self, calls: Calls, failure: Failure) -> None:
        resident = calls.resident
        del self.served[resident.id]
        calls.close(failure)
        self.crews.leave(resident)
        self._seat(resident.party)
        dp, moved = resident.party.rank.dp, resident.scheduler.standing().moved_bytes
        before = self.moved_before.get(dp, [0] * len(moved))
        self.moved_before[dp] = list(map(operator.add, before, moved))

    def tick(self) -> None:
        self.crews.tick()
        for source in self.signal_sources:
            source.tick()
        for calls in self.served.values():
            if calls.resident.staged and calls.resident.transfers:
                self._movers.check(calls)

    def _seat(self, party: Party) -> None:
        """Numbers this engine's ranks on this node, for the stagger of their windows."""
        fellows = [r for r in self.residents() if r.party.engine[:2] == party.engine[:2]]
        fellows.sort(key=lambda fellow: (fellow.party.rank.dp, fellow.party.shard))
        for seat, fellow in enumerate(fellows):
            fellow.scheduler.seat(seat, len(fellows))
