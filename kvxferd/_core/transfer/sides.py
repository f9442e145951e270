"""The ranks of one engine that have called for a request.

A rank that joins is compared with one rank of each kind on the other side, and then meets only
those with which it has a part. So a request costs in proportion to its ranks, not to their pairs.
"""

from typing import Generic, Protocol, TypeVar

from msgspec import field

from kvxferd._core.layout.rank_descriptor import EngineKey, RankDescriptor, Shard
from kvxferd._core.planner import known_partners, part_between
from kvxferd._core.transfer.lifecycle import Record


class _Call(Protocol):
    rank_desc: RankDescriptor
    tag: bytes | None

    @property
    def terms(self) -> object:
        """All that must fit the other side, besides its rank descriptor."""


Member = TypeVar("Member", bound=_Call)


class _Kind(Record, Generic[Member]):
    """Members that differ only in `tp`. If one of them fits a rank of the other side, all do."""

    first: Member
    by_tp: dict[int, Member]
    present: int  # a bit for each `tp`


class Side(Record, Generic[Member]):
    engine: EngineKey | None = None
    rank_desc: RankDescriptor | None = None  # that of its first member
    members: dict[Shard, Member] = field(default_factory=dict)
    closed: bool = False  # no further rank may join
    _kinds: list[_Kind[Member]] = field(default_factory=list)

    def shares_ids_with(self, rank_desc: RankDescriptor) -> bool:
        return self.rank_desc is not None and self.rank_desc.shares_ids_with(rank_desc)

    def admits(self, rank_desc: RankDescriptor) -> bool:
        if self.engine is None:
            return not self.closed
        joined = rank_desc.shard in self.members
        return self.engine == rank_desc.engine and not joined and not self.closed

    def fits(self, tag: bytes | None) -> bool:
        return tag is None or all(kind.first.tag in (None, tag) for kind in self._kinds)

    def join(self, member: Member) -> bool:
        """Returns whether it is the first of its kind."""
        desc = member.rank_desc
        self.members[desc.shard], tp = member, desc.rank.tp
        if self.rank_desc is None:
            self.engine, self.rank_desc = desc.engine, desc
        for kind in self._kinds:
            if kind.first.rank_desc.stage == desc.stage and kind.first.terms == member.terms:
                kind.by_tp[tp] = member
                kind.present |= 1 << tp
                return False
        self._kinds.append(_Kind(member, {tp: member}, 1 << tp))
        return True

    def one_of_each_kind(self) -> list[Member]:
        return [kind.first for kind in self._kinds]

    def candidates(self, other: RankDescriptor, other_sends: bool) -> list[Member]:
        """All that have a part with that rank of the other side, which fits them, and few more."""
        found = []
        for kind in self._kinds:
            if len(kind.by_tp) == 1:
                found.append(kind.first)
                continue
            known = known_partners(other, kind.first.rank_desc.stage, other_sends)
            for tp in _bits(kind.present & ~known.tried):
                own = kind.by_tp[tp].rank_desc
                if part_between(other, own) if other_sends else part_between(own, other):
                    known.found |= 1 << tp
            known.tried |= kind.present
            found += [kind.by_tp[tp] for tp in _bits(kind.present & known.found)]
        return found

    def clear(self) -> None:
        self.members, self._kinds, self.rank_desc = {}, [], None


def _bits(mask: int) -> list[int]:
    found = []
    while mask:
        found.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return found
