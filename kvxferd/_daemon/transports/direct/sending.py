"""The sending end of a direct link. It proposes a route for each pair of ranks, and the receiving
daemon turns that on and off."""

import asyncio
import itertools
from dataclasses import dataclass, field
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor, title_of
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.direct import RingOffer
from kvxferd._core.protocol.framing import Message
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.transports.base import Control, Endpoint, LocalRank, WaitingStreams

_Ranks = tuple[int, str, str, Rank]  # the sending one's id; the receiving one's model, name, rank


@dataclass(eq=False)
class _Route:
    number: int
    ranks: _Ranks
    title: str  # of the sending rank
    offer: RingOffer | None
    native: _native.DirectRoute
    waiting: WaitingStreams | None = field(default_factory=WaitingStreams)  # for the first answer
    why_off: str | None = None


class SendingEnd(Endpoint):
    def __init__(self, native: _native.DirectTransport, control: Control, seconds: float) -> None:
        """Streams wait so long for a new route. Then they begin staged."""
        super().__init__(native)
        self._control, self._seconds = control, seconds
        self._numbers = itertools.count(1)
        self._by_ranks: dict[_Ranks, _Route] = {}
        self._by_number: dict[int, _Route] = {}

    def start(
        self,
        link: _native.Link,
        rank: LocalRank,
        receiver: RankDescriptor,
        stream: _native.Outbound,
        transfer: int,
        plan: _native.Plan,
    ) -> None:
        route = self._route_for(rank, receiver)
        if route is None:
            stream.start(link, transfer, 0, plan)
        elif route.waiting is None:
            stream.start_direct(link, transfer, plan, route.native)
        else:
            route.waiting[stream] = link, transfer, plan

    def release(self, rank: LocalRank) -> None:
        for route in list(self._by_number.values()):
            if route.ranks[0] == rank.id:
                self._close(route)
                self._control.tell(messages.RouteClosed(route.number))

    def hear(self, message: Message) -> None:
        if not isinstance(message, messages.RouteState | messages.RouteClosed):
            super().hear(message)
        elif (route := self._by_number.get(message.route)) is None:
            pass  # it was closed here meanwhile
        elif isinstance(message, messages.RouteClosed):
            self._close(route)
        else:
            self._turn(route, message)

    def close(self) -> None:
        for route in self._by_number.values():
            route.waiting = None

    def _route_for(self, rank: LocalRank, receiver: RankDescriptor) -> _Route | None:
        ranks = rank.id, receiver.model, receiver.name, receiver.rank
        offer = rank.direct.offer if rank.direct else None
        if route := self._by_ranks.get(ranks):
            if route.offer is offer:
                return route
            self._close(route)  # the rank has got its direct path only since
            self._control.tell(messages.RouteClosed(route.number))
        if len(self._by_number) == limits.ROUTES_PER_LINK_MAX:
            return None
        number, title = next(self._numbers), title_of(rank.rank_desc)
        route = _Route(number, ranks, title, offer, _native.DirectRoute(number))
        self._by_ranks[ranks] = self._by_number[number] = route
        why_not = None if offer else f"the sending rank has no direct path: {rank.why_not_direct}"
        self._control.tell(messages.Route(number, *ranks[1:], title, offer, why_not))
        seconds = self._seconds if offer else 0
        asyncio.get_running_loop().call_later(seconds, partial(_stop_waiting, route))
        return route

    def _turn(self, route: _Route, state: messages.RouteState) -> None:
        route.native.turn(state.frame_bytes)
        if state.why_off not in (None, route.why_off):
            fields = {"peer": self._control.peer, "rank": route.title, "because": state.why_off}
            logs.warning("a rank's sends are staged", **fields)
        route.why_off = state.why_off
        _stop_waiting(route)

    def _close(self, route: _Route) -> None:
        route.native.turn(0)
        del self._by_ranks[route.ranks], self._by_number[route.number]
        _stop_waiting(route)


def _stop_waiting(route: _Route) -> None:
    waiting, route.waiting = route.waiting, None
    for stream, (link, transfer, plan) in (waiting or {}).items():
        stream.start_direct(link, transfer, plan, route.native)
