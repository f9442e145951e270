"""The attached ranks that have a cache."""

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout import Layout
from kvxferd._core.party import Party
from kvxferd._core.prefix_plan import entry_bytes
from kvxferd._daemon import logs
from kvxferd._daemon.calls import Calls
from kvxferd._daemon.config import Config
from kvxferd._daemon.resident import Resident


class Roster:
    def __init__(self, config: Config) -> None:
        self.served: dict[int, Calls] = {}  # by resident
        # By model and name, for lookups without a cache. They outlast a restart of the ranks.
        self.layouts: dict[tuple[str, str], Layout] = {}
        self._pool_bytes = config.pool.host_bytes

    def residents(self) -> list[Resident]:
        return [calls.resident for calls in self.served.values()]

    def admit(self, calls: Calls) -> None:
        party = calls.resident.party
        self.served[calls.resident.id] = calls
        self.layouts.pop((party.model, party.name), None)
        self.layouts[party.model, party.name] = party.layout
        if len(self.layouts) > 2 * limits.ENGINE_CONNECTIONS_MAX:
            del self.layouts[next(iter(self.layouts))]
        self._seat(party)
        if 0 < (size := self._pool_bytes) < (block := entry_bytes(party.layout)):
            logs.warning("pool.host_bytes has no room for one block", bytes=size, block_bytes=block)

    def dismiss(self, calls: Calls, failure: Failure) -> None:
        del self.served[calls.resident.id]
        calls.close(failure)
        self._seat(calls.resident.party)

    def tick(self) -> None:
        for calls in self.served.values():
            resident = calls.resident
            if resident.staged and resident.transfers and (failure := resident.device_failure()):
                calls.cancel_all(failure)

    def _seat(self, party: Party) -> None:
        """Numbers this engine's ranks on this node, for the stagger of their windows."""
        fellows = [r for r in self.residents() if r.party.engine[:2] == party.engine[:2]]
        fellows.sort(key=lambda fellow: (fellow.party.rank.dp, fellow.party.shard))
        for seat, fellow in enumerate(fellows):
            fellow.scheduler.seat(seat, len(fellows))
