"""Takes up a changed config on SIGHUP: all of it, or nothing."""

import asyncio
from operator import attrgetter

from kvxferd._daemon.config.file import ConfigError
from kvxferd._daemon.config.keys import KEYS, Config
from kvxferd._daemon.config.source import ConfigSource
from kvxferd._daemon.daemon import Daemon
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.supervisor import Supervisor
from kvxferd._daemon.runtime.tasks import in_thread

_READ_SECONDS = 10.0


class Reloader:
    def __init__(self, daemon: Daemon, source: ConfigSource, supervisor: Supervisor) -> None:
        self.asked = asyncio.Event()
        self._daemon, self._source, self._supervisor = daemon, source, supervisor
        self._reading: asyncio.Task[Config] | None = None

    async def run(self) -> None:
        daemon = self._daemon
        while await self.asked.wait() and not daemon.draining:
            self.asked.clear()
            self._supervisor.reloading()
            daemon.reload_problem = await self._reload()
            if not daemon.draining:
                self._supervisor.ready(daemon.reload_problem)

    async def _reload(self) -> str | None:
        """Returns why it kept the running config, if it did."""
        try:
            config = await self._read()
            changed = _live_changes(self._daemon.config, config)
        except (ConfigError, RuntimeError) as error:  # the second: no thread could be started
            logs.warning("kept the running config", detail=error)
            return str(error)
        self._daemon.reconfigure(config)
        logs.configure(config.log)
        logs.info("reloaded the config", changed=",".join(changed) or "nothing")
        return None

    async def _read(self) -> Config:
        """A read that hangs is left to itself, and no second one joins it."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(in_thread(self._source.load_again))
            if (await asyncio.wait([self._reading], timeout=_READ_SECONDS))[0]:
                return self._reading.result()
        problem = f"reading it has taken over {_READ_SECONDS:g} s; check its file system"
        raise ConfigError(f"{self._source.path}: {problem}")


def _live_changes(old: Config, new: Config) -> list[str]:
    changed = [key for key in KEYS if attrgetter(key)(old) != attrgetter(key)(new)]
    if fixed := [key for key in changed if not KEYS[key].metadata["live"]]:
        raise ConfigError(f"a change of {', '.join(fixed)} needs a restart")
    return changed
