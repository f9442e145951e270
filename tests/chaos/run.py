"""One run: load and faults, then healing, then the audit."""

import asyncio
import time

import sysv_ipc

from chaos import audit
from chaos.deployment import Mixture
from chaos.faults import Faults
from chaos.router import OPEN_SECONDS_MAX, Router
from chaos.tally import Tally


class StuckError(Exception):
    pass


class Run:
    def __init__(self, deploy, rng, sabotage=False, cancelling=0.5):
        self.tally = Tally()
        self._sabotage = sabotage
        self._deployment = deploy(self.tally)
        self._router = Router(self.tally, rng, cancelling)
        self._rng = rng

    async def run(self):
        try:
            await in_time(self._deployment.start(), "the ranks' start")
            self._router.add(self._deployment.routes)
            await self._disturb()
            await in_time(self._router.stop(), "the load's end")
            await self._router.check_every_route(self._deployment)
            await self._audit()
        except StuckError as error:
            self.tally.violation(f"stuck: no progress in {error}")
        finally:
            for daemon in self._deployment.daemons.values():
                daemon.check_running()
                daemon.stop()
        if self._sabotage:
            sysv_ipc.MessageQueue(None, sysv_ipc.IPC_CREX)
        audit.check_host(self.tally)

    async def _disturb(self):
        raise NotImplementedError

    async def _await_load(self, reached):
        deadline = time.monotonic() + 2 * OPEN_SECONDS_MAX
        while not reached():
            if time.monotonic() > deadline:
                raise StuckError("the load")
            await asyncio.sleep(0.01)

    async def _audit(self):
        deployment, tally = self._deployment, self.tally
        if self._sabotage:
            deployment.ranks[0].order("misbehave")
            await asyncio.sleep(0.5)
        await asyncio.to_thread(audit.check_transports, deployment, tally)
        await asyncio.to_thread(audit.check_daemons, deployment, tally, audit.held)
        await in_time(asyncio.gather(*(rank.stop() for rank in deployment.ranks)), "a rank's end")
        await asyncio.to_thread(audit.check_daemons, deployment, tally, audit.kept_of_engines)
        if self._sabotage:
            deployment.daemons["d"].daemon.kill()


class FaultRun(Run):
    def __init__(self, folder, rng, transport, sabotage, weights, faults, transfers):
        def deploy(tally):
            return Mixture(folder, tally, rng, transport, checksums=not sabotage)

        super().__init__(deploy, rng, sabotage)
        self._plan = weights, faults, transfers

    async def _disturb(self):
        """The load sets the pace, so the faults are spread evenly over it and may overlap."""
        weights, count, transfers = self._plan
        faults, tasks = Faults(self._deployment, self._rng), []
        kinds = faults.kinds(weights)
        for number in range(1, count + 1):
            await self._await_verified(transfers * number // (count + 1))
            tasks.append(asyncio.create_task(self._strike(faults, next(kinds))))
            if number % 100 == 0:
                print(self.tally.progress(), flush=True)
        await in_time(asyncio.gather(*tasks), "the recovery from a fault")
        await self._await_verified(transfers)

    async def _strike(self, faults, kind):
        while not await getattr(faults, kind)():
            await asyncio.sleep(0.05)
        self.tally.faults[kind] += 1

    async def _await_verified(self, transfers):
        await self._await_load(lambda: self.tally.verified.total() >= transfers)


async def in_time(awaitable, what):
    try:
        return await asyncio.wait_for(awaitable, 2 * OPEN_SECONDS_MAX)
    except asyncio.TimeoutError:
        raise StuckError(what) from None
