"""Four prefill and four decode nodes, all to all. One of each is killed and replaced under load."""

import asyncio
import contextlib
import itertools

import sysv_ipc

from chaos.deployment import Deployment
from chaos.network import Host
from chaos.run import Run, in_time

# A node's name is its letter. The last of each kind is the spare one.
_PREFILL, _DECODE = "ABCDE", "abcde"
# A busy machine must not look like a fault.
_PATIENT = {f"{limit}_timeout_seconds": 15 for limit in ("heartbeat", "stall", "wait")}


class Fleet(Deployment):
    def __init__(self, *arguments):
        super().__init__(*arguments, **_PATIENT)
        self._numbers = itertools.count(1)

    async def start(self):
        await self.join(_PREFILL[:-1] + _DECODE[:-1])

    async def join(self, names):
        """Each on a new host. Returns the new routes."""
        for name in names:
            shape = {"registered": name in "BbEe"}
            await asyncio.to_thread(self.add_node, name, Host(next(self._numbers)), [shape])
        await asyncio.gather(*(rank.start() for name in names for rank in self.engines[name]))
        pairs = [pair for pair in itertools.product(_PREFILL, _DECODE) if set(pair) & set(names)]
        routes = [await self.add_route(*pair) for pair in pairs if set(pair) <= self.daemons.keys()]
        for route in routes:
            route.undisturbed = True
        return routes

    async def kill(self, name):
        for route in self.routes:
            if name in route.name:
                route.undisturbed, route.retired = False, True
        self.routes[:] = [route for route in self.routes if not route.retired]
        victim = self.daemons.pop(name)
        await asyncio.gather(*(process.kill() for process in (victim, *self.engines.pop(name))))
        for line in victim.daemon.log():  # a real node's queues would go with it
            if line["message"] == "rank attached":
                with contextlib.suppress(sysv_ipc.ExistentialError):
                    sysv_ipc.MessageQueue(int(line["queue_key"], 16)).remove()


class FleetRun(Run):
    """`transfers` must be verified on each route before, between and after the replacements."""

    def __init__(self, folder, rng, transport, transfers):
        super().__init__(lambda tally: Fleet(folder, tally, rng, transport), rng, cancelling=1.0)
        self._transfers = transfers

    async def _disturb(self):
        for *names, spare in (_PREFILL, _DECODE):
            await self._await_every_route()
            await self._deployment.kill(self._rng.choice(names))
            self.tally.faults["replace_node"] += 1
            self._router.add(await in_time(self._deployment.join(spare), "a node's start"))
        await self._await_every_route()

    async def _await_every_route(self):
        goals = {route: route.verified + self._transfers for route in self._deployment.routes}
        await self._await_load(lambda: all(r.verified >= goal for r, goal in goals.items()))
