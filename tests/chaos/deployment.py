"""Four daemons on three hosts, an engine on each, and the routes between them."""

import asyncio
from dataclasses import dataclass

from support.credentials import Volume, new_files

from chaos.network import Host
from chaos.processes import DaemonProcess, RankProcess
from chaos.relay import Relay

HEARTBEAT_SECONDS, STALL_SECONDS, WAIT_SECONDS = 0.7, 1.0, 1.0
_HOSTS = {"a": 0, "b": 0, "c": 1, "d": 2}
_WITH_TLS = "ad"
_RANKS = {
    "a": [{}, {"registered": True}],
    "b": [{}],
    "c": [{"registered": True, "order": "HND", "block_size": 32}],
    "d": [{}],
}
# Each is a route in both directions: its transport, and whether it goes through a relay.
_PAIRS = {
    "ab": ("shm", False),
    "ac": ("tcp", True),
    "ad": ("tls", True),
    "bc": ("tcp", True),
    "bd": ("tcp", True),
    "cd": ("tcp", False),
}


@dataclass(eq=False)
class Route:
    name: str
    transport: str
    senders: list[RankProcess]
    receivers: list[RankProcess]
    source: str
    relay: Relay | None


class Deployment:
    def __init__(self, folder, tally, rng, **settings):
        self.hosts = [Host(number) for number in (1, 2, 3)]
        self.daemons, self.engines, self.routes = {}, {}, []
        self._rng = rng
        auth = Volume(folder, new_files("tls")).auth
        for index, (name, shapes) in enumerate(_RANKS.items()):
            host = self.hosts[_HOSTS[name]]
            config = _config(host.ip, index) | {"auth": auth if name in _WITH_TLS else None}
            self.daemons[name] = DaemonProcess(folder, name, host, tally, **config, **settings)
            common = {"socket": self.daemons[name].daemon.socket, "tp_size": len(shapes)}
            self.engines[name] = [
                RankProcess(folder, f"{name}{tp}", host, tally, tp=tp, **common, **shape)
                for tp, shape in enumerate(shapes)
            ]
        self.ranks = [rank for engine in self.engines.values() for rank in engine]

    async def start(self):
        for pair, (transport, relayed) in _PAIRS.items():
            for near, far in (pair, pair[::-1]):
                self.routes.append(await self._route(near, far, transport, relayed))
        await asyncio.gather(*(rank.start() for rank in self.ranks))

    async def _route(self, near, far, transport, relayed):
        source, relay = self.daemons[near].daemon.address, None
        if relayed:
            await (relay := Relay(source, self._rng)).start()
            source = relay.address
        return Route(near + far, transport, self.engines[near], self.engines[far], source, relay)


def _config(ip, index):
    return {
        "listen": f"{ip}:{7440 + index}",
        "metrics": {"listen": f"{ip}:{9440 + index}"},
        "allow_unauthenticated_peers": True,
        "heartbeat_timeout_seconds": HEARTBEAT_SECONDS,
        "stall_timeout_seconds": STALL_SECONDS,
        "wait_timeout_seconds": WAIT_SECONDS,
        "staging": {"ring_bytes": "1MiB"},
    }
