"""The attached ranks that have a cache."""

import operator
from collections.abc import Callable, Iterator

import msgspec

from kvxferd import _native
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import overview
from kvxferd._core.protocol.framing import Message, pack_rank_desc
from kvxferd._daemon.config.keys import Config, GateConfig
from kvxferd._daemon.ranks.attached_rank import AttachedRank, RankMemory
from kvxferd._daemon.ranks.dp_groups import DpGroups
from kvxferd._daemon.runtime.affinity import threads_on


class RankTable:
    def __init__(
        self,
        config: Config,
        data_plane: _native.DataPlane,
        cpus: set[int],
        ids: Iterator[int],
        on_count: Callable[[int], None],
    ) -> None:
        """`on_count` hears how many ranks there are, whenever one is added."""
        self._on_count = on_count
        self.by_id: dict[int, AttachedRank] = {}
        self.dp_groups = DpGroups(config)
        # By DP rank, what ranks that have left had moved, so that the metrics never fall.
        self.moved_before: dict[int, list[int]] = {}
        self.on_added: Callable[[AttachedRank], None] | None = None
        self._data_plane, self.cpus, self._ids = data_plane, cpus, ids
        self.set_gate(config.gate)

    def __iter__(self) -> Iterator[AttachedRank]:
        return iter(self.by_id.values())

    def set_gate(self, gate: GateConfig) -> None:
        self._gate_rules = _native.GateRules(
            (gate.loads, gate.saves, gate.sends),
            gate.window_bytes,
            gate.prefetch_layers,
            gate.prefetch_share,
            gate.stagger_seconds,
            gate.deadline_seconds,
        )
        for attached in self:
            attached.thread.set_rules(self._gate_rules)

    def create(
        self, desc: RankDescriptor, uid: int, memory: RankMemory, tell: Callable[[Message], None]
    ) -> AttachedRank:
        """Starts a rank's thread. The rank is not in the table until it is added."""
        with threads_on(self.cpus):
            id = next(self._ids)
            return AttachedRank(self._data_plane, self._gate_rules, id, desc, uid, memory, tell)

    def add(self, attached: AttachedRank) -> None:
        desc = attached.rank_desc
        self.by_id[attached.id] = attached
        self._stagger(desc)
        self.dp_groups.join(attached)
        self._on_count(len(self.by_id))
        if self.on_added is not None:
            self.on_added(attached)

    def remove(self, attached: AttachedRank) -> None:
        """Call it when the rank is closed."""
        del self.by_id[attached.id]
        self.dp_groups.leave(attached)
        self._stagger(attached.rank_desc)
        dp, moved = attached.rank_desc.rank.dp, attached.thread.statistics().moved_bytes
        before = self.moved_before.get(dp, [0] * len(moved))
        self.moved_before[dp] = list(map(operator.add, before, moved))

    def engines(self) -> list[msgspec.Raw]:
        """One packed rank descriptor of each engine, which tells what it can pair with."""
        engines = {attached.rank_desc.engine[:2]: attached.rank_desc for attached in self}
        found, room = [], overview.RANK_DESCS_BYTES_MAX
        for desc in list(engines.values())[: overview.RANK_DESCS_MAX]:
            if (room := room - len(packed := pack_rank_desc(desc))) < 0:
                break
            found.append(packed)
        return found

    def _stagger(self, desc: RankDescriptor) -> None:
        """Numbers this engine's ranks on this node, so that their windows open one by one."""
        ranks = [attached for attached in self if attached.rank_desc.engine[:2] == desc.engine[:2]]
        ranks.sort(key=lambda attached: (attached.rank_desc.rank.dp, attached.rank_desc.shard))
        for index, attached in enumerate(ranks):
            attached.thread.stagger(index, len(ranks))
