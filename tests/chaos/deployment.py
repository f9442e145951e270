"""Daemons on their hosts, an engine on each, and the routes between them."""

import asyncio
from dataclasses import dataclass

from support.credentials import Volume, new_files
from support.private_network import DIRECT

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
    name: str  # the sending node's letter, and the receiving node's
    transport: str
    senders: list[RankProcess]
    receivers: list[RankProcess]
    source: str
    relay: Relay | None
    verified: int = 0
    retired: bool = False
    undisturbed: bool = False  # no fault touches it, so only a cancel or a timeout may fail it


class Deployment:
    """With `transport`, which is mooncake or one of DIRECT, every route uses that."""

    def __init__(self, folder, tally, rng, transport, **settings):
        self.daemons, self.engines, self.routes = {}, {}, []
        self.transport = transport
        self._folder, self._tally, self._rng = folder, tally, rng
        self._settings = settings | {"transport": transport or "auto"}
        self._added = 0

    @property
    def ranks(self):
        return [rank for engine in self.engines.values() for rank in engine]

    def add_node(self, name, host, shapes, **settings):
        """Its ranks have yet to be started."""
        config = _config(host.ip, self._added) | self._settings | settings
        self._added += 1
        self.daemons[name] = DaemonProcess(self._folder, name, host, self._tally, **config)
        common = {"socket": self.daemons[name].daemon.socket, "tp_size": len(shapes)}
        if self.transport in DIRECT:
            shapes = [shape | {"registered": True} for shape in shapes]
        self.engines[name] = [
            RankProcess(self._folder, f"{name}{tp}", host, self._tally, tp=tp, **common, **shape)
            for tp, shape in enumerate(shapes)
        ]

    async def add_route(self, near, far, transport="tcp", relayed=False):
        source, relay = self.daemons[near].daemon.address, None
        if relayed:
            await (relay := Relay(source, self._rng)).start()
            source = relay.address
        transport = "direct" if self.transport in DIRECT else self.transport or transport
        route = Route(near + far, transport, self.engines[near], self.engines[far], source, relay)
        self.routes.append(route)
        return route

    async def await_helpers(self):
        for process in self.daemons.values() if self.transport == "mooncake" else ():
            await asyncio.to_thread(process.daemon.await_metric, "helper_up", 2)


class Mixture(Deployment):
    """Four daemons on three hosts, with every kind of cache and link."""

    def __init__(self, folder, *arguments, **settings):
        super().__init__(folder, *arguments, **settings)
        self.hosts = [Host(number) for number in (1, 2, 3)]
        auth = None if self.transport else Volume(folder, new_files("tls")).auth
        for name, shapes in _RANKS.items():
            host = self.hosts[_HOSTS[name]]
            self.add_node(name, host, shapes, auth=auth if name in _WITH_TLS else None)

    async def start(self):
        for pair, way in _PAIRS.items():
            for near, far in (pair, pair[::-1]):
                await self.add_route(near, far, *way)
        await asyncio.gather(*(rank.start() for rank in self.ranks))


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
