"""Takes up a changed config on SIGHUP: all of it, or nothing."""

import asyncio
from collections.abc import Callable, Iterable
from operator import attrgetter

from kvxferd._daemon.config.file import ConfigError
from kvxferd._daemon.config.keys import KEYS, Config
from kvxferd._daemon.config.source import ConfigSource
from kvxferd._daemon.node import Node
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.tasks import in_thread

_READ_SECONDS = 10.0


class Reloader:
    def __init__(self, node: Node, attached_ranks: Callable[[], Iterable[AttachedRank]]) -> None:
        self.problem: str | None = None  # with the latest reload
        self._node = node
        self._attached_ranks = attached_ranks
        self._reading: asyncio.Task[Config] | None = None

    async def reload(self, source: ConfigSource) -> None:
        try:
            config = await self._read(source)
            changed = _live_changes(self._node.config, config)
        except (ConfigError, RuntimeError) as error:  # the second: no thread could be started
            self.problem = str(error)
            logs.warning("kept the running config", detail=error)
            return
        self.problem = None
        self._node.reconfigure(config)
        for attached in self._attached_ranks():
            attached.scheduler.set_rules(self._node.gate_rules)
        logs.configure(config.log)
        logs.info("reloaded the config", changed=",".join(changed) or "nothing")

    async def _read(self, source: ConfigSource) -> Config:
        """A read that hangs is left to itself, and no second one joins it."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(in_thread(source.load_again))
            if (await asyncio.wait([self._reading], timeout=_READ_SECONDS))[0]:
                return self._reading.result()
        raise ConfigError(
            f"{source.path}: reading it has taken over {_READ_SECONDS:g} s; check its file system"
        )


def _live_changes(old: Config, new: Config) -> list[str]:
    changed = [key for key in KEYS if attrgetter(key)(old) != attrgetter(key)(new)]
    if fixed := [key for key in changed if not KEYS[key].metadata["live"]]:
        raise ConfigError(f"a change of {', '.join(fixed)} needs a restart")
    return changed
