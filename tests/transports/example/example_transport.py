"""A transport that the product does not know. It moves frames as TCP does, but has a name, an offer
and an objection of its own. native/tests/test_transport.cpp does the same for the native half."""

import json
import os

from kvxferd import _native
from kvxferd._daemon.transports.base import Abilities, Endpoint, Transport


class ExampleTransport(Transport):
    title = "the example"
    abilities = Abilities(encrypts=True)

    async def start(self):
        self._zone = os.environ.get("EXAMPLE_ZONE", "a")
        self.offer = json.dumps({"zone": self._zone, "pid": os.getpid()})

    def objection(self, offer):
        if offer and json.loads(offer)["zone"] == self._zone:
            return None
        return f"the source is not in zone {self._zone}"

    def open_sending(self, control, offer):
        assert json.loads(offer)["pid"] > 0  # each end gets the other's offer
        return Endpoint(_native.TcpTransport())

    open_receiving = open_sending
