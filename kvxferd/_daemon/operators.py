"""What an operator's commands ask for over the Unix socket: a flush, the status, or a trace."""

import asyncio
from collections.abc import Callable, Iterable

from kvxferd._core import messages
from kvxferd._core.overview import Details, Overview
from kvxferd._daemon import logs, sockets
from kvxferd._daemon.channel import Channel
from kvxferd._daemon.node import Node
from kvxferd._daemon.prefix_pool import PrefixPool
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.standings import dp_ranks
from kvxferd._daemon.store.tier import Tier
from kvxferd._daemon.tasks import Tasks

_TAKE_SECONDS = 0.05
_MODELS_SHOWN_MAX = 20


class Operators:
    def __init__(
        self, node: Node, pool: PrefixPool, residents: Callable[[], Iterable[Resident]]
    ) -> None:
        self.details: Callable[[int], Details | None] = lambda uid: None
        self._node = node
        self._pool = pool
        self._residents = residents
        self._flushes = Tasks()
        self._recording: asyncio.Task[None] | None = None
        self._recorder: Channel | None = None

    def serve(
        self, call: messages.Flush | messages.Status | messages.Record, channel: Channel
    ) -> None:
        messages.agree(messages.OPERATOR_VERSIONS, call.versions)
        if isinstance(call, messages.Flush):
            dropped = self._pool.index.flush(call.model)
            if self._pool.tier is None:
                self._flushed(channel, call.model, *dropped)
            else:
                self._flushes.start(
                    self._flush_store(self._pool.tier, channel, call.model, *dropped)
                )
        elif isinstance(call, messages.Status):
            details = self.details(sockets.peer_uid(channel.wire.socket))
            channel.send(Overview(dp_ranks(self._residents()), details))
        elif self._recorder is not None:
            channel.send(messages.Refused("another trace is being recorded"))
        else:
            self._recorder = channel
            self._recording = asyncio.create_task(self._record(channel, call.seconds))

    def introduce(self, resident: Resident) -> None:
        """Call for each new resident, so that a trace that is running can name it."""
        if self._recorder is not None:
            self._recorder.send(messages.Traced(resident.id, resident.party))

    def _flushed(self, channel: Channel, model: str, entries: int, size: int) -> None:
        logs.info("flushed the prefix pool", model=model, blocks=entries, bytes=size)
        others = self._pool.index.models()[:_MODELS_SHOWN_MAX]
        channel.send(messages.Flushed(entries, size, others))

    async def _flush_store(
        self, tier: Tier, channel: Channel, model: str, entries: int, size: int
    ) -> None:
        problem = await tier.flush(model)
        more_entries, more_size = self._pool.index.flush(model)  # what loads brought meanwhile
        if problem is None:
            self._flushed(channel, model, entries + more_entries, size + more_size)
        else:
            channel.send(messages.Refused(f"this node's pool is flushed, but {problem}"))

    async def _record(self, channel: Channel, seconds: float) -> None:
        hub, loop = self._node.hub, asyncio.get_running_loop()
        hub.take_spans()
        hub.trace(True)
        began = loop.time()
        try:
            channel.send(messages.Recording(began))
            for resident in self._residents():
                self.introduce(resident)
                resident.pulse.wake()  # from now on its thread follows every window
            while not channel.closed and (left := began + seconds - loop.time()) > 0:
                await asyncio.sleep(min(left, _TAKE_SECONDS))
                elapsed = loop.time() - began
                channel.send(messages.Spans(*hub.take_spans(), elapsed))
            channel.send(messages.Recorded())
        finally:
            hub.trace(False)
            self._recorder = None
