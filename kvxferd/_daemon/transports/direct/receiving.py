"""The receiving end of a direct link. It turns a route on when the rank has read from the source,
turns it off when a read fails, and tries again later. Meanwhile the transfers go on staged."""

import asyncio
import time

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import title_of
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.direct import objection
from kvxferd._core.protocol.framing import Message, ProtocolError
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.transports.base import Control, Endpoint, LocalRank, Resources

# Between tries. It doubles after each failure, until a route has stayed on for the longest.
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.1, 60.0
# After the engine would have given a read up, and before the source takes the link for stalled.
_OVERDUE_HEARTBEATS = 0.75


class ReceivingRoute:
    def __init__(
        self,
        id: int,
        proposal: messages.Route,
        rank: LocalRank,
        control: Control,
        heartbeat_seconds: float,
    ) -> None:
        self.id, self.rank, self.on = id, rank, False
        self._proposal, self._control = proposal, control
        offer = proposal.offer
        overdue_ns = int(_OVERDUE_HEARTBEATS * heartbeat_seconds * 1e9)
        self.native = _native.DirectSource(id, rank.id, offer.slots if offer else 0, overdue_ns)
        self._why_off: str | None = None
        self._pause, self._on_since = _PAUSE_SECONDS_MIN, 0.0
        self._next_try: asyncio.TimerHandle | None = None

    def try_source(self) -> None:
        offer, ours = self._proposal.offer, self.rank.direct
        if offer is None:
            self._tell_off(self._proposal.why_not or "the sending rank has no direct path")
        elif ours is None:
            self._tried(f"the receiving rank has no direct path: {self.rank.why_not_direct}")
        elif problem := objection(offer, ours.offer):
            self._tell_off(problem)
        else:
            ours.add_source(self.id, offer, self._tried)

    def turn_off(self, why: str) -> None:
        """For a route that the data plane has turned off."""
        if self.on:
            self.on = False
            if time.monotonic() > self._on_since + _PAUSE_SECONDS_MAX:
                self._pause = _PAUSE_SECONDS_MIN
            self._tried(why)

    def close(self) -> None:
        self.native.turn_off()
        if self._next_try is not None:
            self._next_try.cancel()
        if self.rank.direct is not None:
            self.rank.direct.remove_source(self.id)

    def _tried(self, problem: str | None) -> None:
        if problem is not None:
            self._tell_off(problem)
            self._next_try = asyncio.get_running_loop().call_later(self._pause, self.try_source)
            self._pause = min(2 * self._pause, _PAUSE_SECONDS_MAX)
            return
        assert self._proposal.offer is not None
        assert self.rank.direct is not None
        frame_bytes = min(self._proposal.offer.slot_bytes, self.rank.direct.offer.slot_bytes)
        self.native.turn_on(frame_bytes)
        self.on, self._on_since, self._why_off = True, time.monotonic(), None
        self._control.tell(messages.RouteState(self._proposal.route, frame_bytes))
        logs.info("a rank receives directly", **self._fields())

    def _tell_off(self, why: str) -> None:
        if why != self._why_off:
            self._why_off = why
            detail = why[: limits.DETAIL_CHARS_MAX]
            self._control.tell(messages.RouteState(self._proposal.route, 0, detail))
            logs.warning("a rank's receives are staged", **self._fields(), because=why)

    def _fields(self) -> dict[str, str]:
        rank = title_of(self.rank.rank_desc)
        return {"peer": self._control.peer, "rank": rank, "sender": self._proposal.sender}


class ReceivingEnd(Endpoint):
    native: _native.DirectTransport

    def __init__(
        self,
        native: _native.DirectTransport,
        control: Control,
        resources: Resources,
        all_routes: dict[int, ReceivingRoute],
    ) -> None:
        super().__init__(native)
        self._control, self._resources, self._all_routes = control, resources, all_routes
        self._routes: dict[int, ReceivingRoute] = {}  # by the sender's numbers

    def hear(self, message: Message) -> None:
        match message:
            case messages.Route() if message.route not in self._routes:
                self._open(message)
            case messages.RouteClosed(number):
                if number in self._routes:
                    self._close(number)
            case _:
                super().hear(message)

    def release(self, rank: LocalRank) -> None:
        for number, route in list(self._routes.items()):
            if route.rank is rank:
                self._close(number)
                self._control.tell(messages.RouteClosed(number))

    def close(self) -> None:
        for number in list(self._routes):
            self._close(number)

    def _open(self, proposal: messages.Route) -> None:
        if len(self._routes) == limits.ROUTES_PER_LINK_MAX:
            raise ProtocolError(f"a link has at most {limits.ROUTES_PER_LINK_MAX} routes")
        wanted = proposal.model, proposal.name, proposal.rank
        for rank in self._resources.ranks():
            if (rank.rank_desc.model, rank.rank_desc.name, rank.rank_desc.rank) == wanted:
                id, seconds = next(self._resources.ids), self._resources.heartbeat_seconds
                route = ReceivingRoute(id, proposal, rank, self._control, seconds)
                self._routes[proposal.route] = self._all_routes[route.id] = route
                self.native.add_route(proposal.route, route.native)
                route.try_source()
                return
        self._control.tell(messages.RouteClosed(proposal.route))  # the rank has left

    def _close(self, number: int) -> None:
        route = self._routes.pop(number)
        del self._all_routes[route.id]
        self.native.drop_route(number)
        route.close()
