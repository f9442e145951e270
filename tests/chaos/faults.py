"""The faults. Each returns once it is over, with whether it took effect."""

import asyncio
import contextlib
import os
import signal

from chaos.deployment import HEARTBEAT_SECONDS, WAIT_SECONDS

_FLIP_SECONDS_MAX = 1.0  # its route may be down
# Kills cost the most CPU time, for the start that follows.
WEIGHTS = {
    "kill_daemon": 2,
    "kill_rank": 2,
    "stop_daemon": 3,
    "stop_rank": 2,
    "partition": 2,
    "reset": 3,
    "hang_up": 1,
    "flip_kv": 5,
    "flip_control": 3,
    "flip_handshake": 1,
}
MOONCAKE_WEIGHTS = {"kill_helper": 2, "stop_helper": 3}


class Faults:
    def __init__(self, deployment, rng):
        self._rng = rng
        self._daemons, self._ranks = list(deployment.daemons.values()), deployment.ranks
        self._hosts = deployment.hosts
        self._relays = [route.relay for route in deployment.routes if route.relay]
        self._struck = set()

    def kinds(self, weights):
        """Without end, and every kind before any comes twice."""
        yield from self._rng.sample(list(weights), len(weights))
        while True:
            yield from self._rng.choices(list(weights), list(weights.values()))

    async def kill_daemon(self):
        return await self._strike(self._daemons, self._kill)

    async def kill_rank(self):
        return await self._strike(self._ranks, self._kill)

    async def stop_daemon(self):
        return await self._strike(self._daemons, self._stop)

    async def stop_rank(self):
        return await self._strike(self._ranks, self._stop)

    async def kill_helper(self):
        return self._signal_a_helper(signal.SIGKILL) is not None

    async def stop_helper(self):
        if (helper := self._signal_a_helper(signal.SIGSTOP)) is None:
            return False
        await self._last()
        with contextlib.suppress(ProcessLookupError):  # its daemon has replaced it
            os.kill(helper, signal.SIGCONT)
        return True

    async def partition(self):
        return await self._strike(self._hosts, self._unplug)

    async def reset(self):
        return self._relay().cut(reset=True, only_one=self._rng.random() < 0.5)

    async def hang_up(self):
        return self._relay().cut(reset=False, only_one=self._rng.random() < 0.5)

    async def flip_kv(self):
        return await _in_time(self._relay().flip("data"))

    async def flip_control(self):
        return await _in_time(self._relay().flip("control"))

    async def flip_handshake(self):
        (relay := self._relay()).cut(reset=True)
        return await _in_time(relay.flip("handshake", skip=self._rng.randrange(8)))

    def _signal_a_helper(self, number):
        daemon, kind = self._rng.choice(self._daemons), self._rng.choice(["Engine", "Reader"])
        with contextlib.suppress(OSError):
            if daemon not in self._struck and (helper := daemon.daemon.helper(kind)):
                os.kill(helper, number)
                return helper
        return None

    def _relay(self):
        return self._rng.choice(self._relays)

    async def _strike(self, candidates, fault):
        if not (spared := [victim for victim in candidates if victim not in self._struck]):
            return False
        self._struck.add(victim := self._rng.choice(spared))
        await fault(victim)
        self._struck.remove(victim)
        return True

    async def _kill(self, process):
        if self._rng.random() < 0.2:  # as a supervisor ends a process that hangs
            process.signal(signal.SIGSTOP)
            await self._last()
        await process.kill()
        await process.start()

    async def _stop(self, process):
        process.signal(signal.SIGSTOP)
        await self._last()
        process.signal(signal.SIGCONT)

    async def _unplug(self, host):
        host.unplug()
        await self._last()
        host.plug_in()

    async def _last(self):
        """Mostly for about as long as a heartbeat takes, and sometimes beyond every limit."""
        longest = self._rng.choice([0.05, HEARTBEAT_SECONDS, HEARTBEAT_SECONDS, 1.5 * WAIT_SECONDS])
        await asyncio.sleep(self._rng.uniform(0, longest))


async def _in_time(flip):
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(flip, _FLIP_SECONDS_MAX)
        return True
    return False
