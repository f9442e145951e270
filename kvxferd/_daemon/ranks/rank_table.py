"""The attached ranks that have a cache."""

import operator

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout.layout import Layout
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.prefix.entry_plan import can_be_pooled, entry_bytes
from kvxferd._daemon.node import Node
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.ranks.calls import Calls
from kvxferd._daemon.ranks.device_copiers import DeviceCopiers
from kvxferd._daemon.ranks.dp_groups import DpGroups
from kvxferd._daemon.ranks.signal_sources import SignalSource
from kvxferd._daemon.runtime import logs


class RankTable:
    def __init__(self, node: Node, device_copiers: DeviceCopiers) -> None:
        config = node.config
        self.served: dict[int, Calls] = {}  # by attached rank
        # By model and name, for lookups without a cache. They outlast a restart of the ranks.
        self.layouts: dict[tuple[str, str], Layout] = {}
        self.dp_groups = DpGroups(config, node.data_plane)
        self.signal_sources: set[SignalSource] = set()  # of all ranks, with a cache or not
        self._device_copiers = device_copiers
        # By DP rank, what ranks that have left had moved, so that the metrics never fall.
        self.moved_before: dict[int, list[int]] = {}
        self._pool_bytes = config.pool.host_bytes

    def attached_ranks(self) -> list[AttachedRank]:
        return [calls.attached for calls in self.served.values()]

    def admit(self, calls: Calls) -> int | None:
        """Returns what `DpGroups.join` does."""
        rank_desc = calls.attached.rank_desc
        self.served[calls.attached.id] = calls
        calls.attached.on_resumed = self._device_copiers.ask_again
        self.layouts.pop((rank_desc.model, rank_desc.name), None)
        self.layouts[rank_desc.model, rank_desc.name] = rank_desc.layout
        if len(self.layouts) > 2 * limits.ENGINE_CONNECTIONS_MAX:
            del self.layouts[next(iter(self.layouts))]
        self._seat(rank_desc)
        size, block = self._pool_bytes, entry_bytes(rank_desc.layout)
        if 0 < size < block and can_be_pooled(rank_desc.layout):
            logs.warning("pool.host_bytes has no room for one block", bytes=size, block_bytes=block)
        return self.dp_groups.join(calls.attached)

    def dismiss(self, calls: Calls, failure: Failure) -> None:
        attached = calls.attached
        del self.served[attached.id]
        calls.close(failure)
        self.dp_groups.leave(attached)
        self._seat(attached.rank_desc)
        dp, moved = attached.rank_desc.rank.dp, attached.scheduler.standing().moved_bytes
        before = self.moved_before.get(dp, [0] * len(moved))
        self.moved_before[dp] = list(map(operator.add, before, moved))

    def tick(self) -> None:
        self.dp_groups.tick()
        for source in self.signal_sources:
            source.tick()
        for calls in self.served.values():
            if calls.attached.staged and calls.attached.transfers:
                self._device_copiers.check(calls)

    def _seat(self, rank_desc: RankDescriptor) -> None:
        """Numbers this engine's ranks on this node, for the stagger of their windows."""
        fellows = [
            r for r in self.attached_ranks() if r.rank_desc.engine[:2] == rank_desc.engine[:2]
        ]
        fellows.sort(key=lambda fellow: (fellow.rank_desc.rank.dp, fellow.rank_desc.shard))
        for seat, fellow in enumerate(fellows):
            fellow.scheduler.seat(seat, len(fellows))
