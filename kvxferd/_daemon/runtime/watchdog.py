"""Finds native threads that have stopped, and feeds the watchdog while there is none."""

import asyncio
from collections.abc import Callable, Hashable

from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.supervisor import Supervisor

_WEDGED_SECONDS = 5.0


class Watchdog:
    """Wakes each data thread and each rank's thread, and expects it to go round its loop. Neither
    ever waits for a socket or a device, so this holds under any load."""

    def __init__(self, poke: Callable[[], dict[Hashable, int]]) -> None:
        """`poke` wakes them, and returns how many rounds each has made."""
        self.wedged = 0  # threads
        self._poke = poke
        self._rounds: dict[Hashable, int] = {}
        # Counted in checks and not by the clock, which goes on while the whole process is stopped.
        self._missed: dict[Hashable, int] = {}

    async def watch(self, supervisor: Supervisor) -> None:
        seconds = max(min(supervisor.watchdog_seconds / 8 or 1.0, 1.0), 0.01)
        while True:
            self._check(_WEDGED_SECONDS / seconds)
            if not self._missed:
                supervisor.alive()
            await asyncio.sleep(seconds)

    def _check(self, missed_max: float) -> None:
        rounds = self._poke()
        stopped = (thread for thread, count in rounds.items() if self._rounds.get(thread) == count)
        self._missed = {thread: self._missed.get(thread, 0) + 1 for thread in stopped}
        self._rounds = rounds
        wedged = sum(count >= missed_max for count in self._missed.values())
        if wedged > self.wedged:
            logs.warning("threads that move KV have stopped", threads=wedged)
        elif self.wedged and not wedged:
            logs.info("all threads run again")
        self.wedged = wedged
