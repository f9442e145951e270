"""Which of an engine's ranks are on this node, and so which heads make a block a hit here."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.segments import Segment
from kvxferd._core.prefix.entry_plan import part_bits, rank_bits, whole_part
from kvxferd._core.prefix.hits import PoolGroup, pool_groups
from kvxferd._core.prefix.parts import parts_of, saved_by_others, union
from kvxferd._core.prefix.store_plan import object_format


class LocalGroup:
    """One of an engine's cache groups, as far as its ranks on this node hold it."""

    def __init__(self, ranks: list[RankDescriptor], group: PoolGroup) -> None:
        self.model, self.layout, self.tp_size = (
            ranks[0].model,
            ranks[0].layout,
            ranks[0].rank.tp_size,
        )
        self.group, self.number = group, group.number
        self.bits = union(rank_bits(desc, self.number) for desc in ranks)
        self.parts = parts_of(ranks, self.number)  # in which this node writes to a tier
        first, end = min(d.layers.start for d in ranks), max(d.layers.stop for d in ranks)
        self.layers = range(first, end)
        whole = whole_part(self.layout)
        self.own_parts = tuple(dict.fromkeys([*self.parts, whole]))  # that it would rather read
        self.digests = [
            object_format("", self.model, self.layout, self.number, part).digest
            for part in self.own_parts
        ]
        self.label = self.digests[self.own_parts.index(whole)]  # of its scope
        self.head_bytes = -(-part_bits(self.layout, self.number, whole).bit_length() // 8)
        self.heads = self.heads_of(self.bits)

    def heads_of(self, bits: int) -> _native.Heads:
        return _native.Heads(bits.to_bytes(self.head_bytes, "little"))

    def block_keys(self, keys: bytes) -> bytes:
        return keys if self.group.per_key == 1 else _native.block_keys(keys, self.group.per_key)


@dataclass(eq=False)
class Placement:
    """A rank that leaves stays in it, so that its engine's other ranks get no false hits."""

    ranks: dict[tuple[object, ...], RankDescriptor] = field(default_factory=dict)  # oldest first
    attached: int = 0

    @property
    def layout(self) -> Layout:
        return next(iter(self.ranks.values())).layout

    @functools.cached_property
    def groups(self) -> list[LocalGroup]:
        """But for those of which the node has no layer."""
        ranks = list(self.ranks.values())
        held = (g for g in pool_groups(self.layout) if any(rank_bits(d, g.number) for d in ranks))
        return [LocalGroup(ranks, group) for group in held]

    def add(self, desc: RankDescriptor) -> frozenset[Segment]:
        """Returns the segments that the rank's saves leave to others."""
        self.attached += 1
        if (place := (desc.shard, desc.layers)) not in self.ranks:
            self.ranks[place] = desc
            vars(self).pop("groups", None)
        return saved_by_others(desc, list(self.ranks.values())[: list(self.ranks).index(place)])

    def takes(self, desc: RankDescriptor) -> bool:
        first = next(iter(self.ranks.values()))
        return self.attached > 0 and _split(first) == _split(desc)


class Placements:
    def __init__(self) -> None:
        # By model and name, for lookups without a cache. They outlast a restart of the ranks.
        self._named: dict[tuple[str, str], Placement] = {}
        self._by_rank: dict[int, tuple[Placement, frozenset[Segment]]] = {}

    def attach(self, id: int, desc: RankDescriptor) -> None:
        placement = self._named.pop((desc.model, desc.name), None)
        if placement is None or not placement.takes(desc):
            placement = Placement()
        self._named[desc.model, desc.name] = placement
        if len(self._named) > 2 * limits.ENGINE_CONNECTIONS_MAX:
            del self._named[next(iter(self._named))]
        self._by_rank[id] = placement, placement.add(desc)

    def detach(self, id: int) -> None:
        self._by_rank.pop(id)[0].attached -= 1

    def of(self, id: int) -> Placement:
        return self._by_rank[id][0]

    def left_to_others(self, id: int) -> frozenset[Segment]:
        return self._by_rank[id][1]

    def named(self, model: str, name: str) -> Placement | None:
        return self._named.get((model, name))

    def in_use(self) -> Iterator[tuple[str, Layout]]:
        """The model and layout of each engine that has a rank attached."""
        return ((model, p.layout) for (model, _), p in self._named.items() if p.attached)


def _split(desc: RankDescriptor) -> tuple[Layout, int, int]:
    return desc.layout, desc.rank.tp_size, desc.rank.pp_size
