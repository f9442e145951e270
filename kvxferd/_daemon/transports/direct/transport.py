"""A link between two daemons that have the same `direct.library`.

It is a TCP link. For each pair of ranks that it serves, the two ends agree on a route. While that
is on, frames only describe where the KV lies, and the receiving engine reads it from there.
"""

from kvxferd import _native
from kvxferd._daemon.transports.base import Abilities, Control, Endpoint, Resources, Transport
from kvxferd._daemon.transports.direct.receiving import ReceivingEnd, ReceivingRoute
from kvxferd._daemon.transports.direct.sending import SendingEnd


class DirectTransport(Transport):
    title = "direct path"
    abilities = Abilities(one_sided=True, device_memory=True)

    def __init__(self, name: str, resources: Resources) -> None:
        super().__init__(name, resources)
        self.offer = resources.config.direct.library
        self.why_chosen = f"both daemons have it through {self.offer}"
        self.frames_count_as = "tcp"
        self._routes: dict[int, ReceivingRoute] = {}  # of all links, by their ids

    def objection(self, offer: str) -> str | None:
        if offer == self.offer:
            return None
        return f"the other daemon's direct.library is not {self.offer}"

    def open_sending(self, control: Control, offer: str) -> Endpoint:
        return SendingEnd(self._new_native(), control, self.resources.heartbeat_seconds / 2)

    def open_receiving(self, control: Control, offer: str) -> Endpoint:
        return ReceivingEnd(self._new_native(), control, self.resources, self._routes)

    def route_failed(self, id: int, detail: str) -> None:
        if route := self._routes.get(id):
            route.turn_off(detail)

    def routes(self) -> list[bool]:
        return [route.on for route in self._routes.values()]

    def _new_native(self) -> _native.DirectTransport:
        return _native.DirectTransport(self.resources.data_plane, self.name)
