"""What an operator's commands ask for over the Unix socket: a flush, cancel, status or trace."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol.framing import Message, Refused, agree
from kvxferd._core.protocol.overview import Cancelled, Details, Overview
from kvxferd._daemon.node import Node
from kvxferd._daemon.observe import listings
from kvxferd._daemon.observe.dp_statistics import dp_ranks
from kvxferd._daemon.prefix.pool import PrefixPool
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.tasks import Tasks

_TAKE_SECONDS = 0.05
_MODELS_SHOWN_MAX = 20
_COMMANDS_MAX = 16


class Operators:
    def __init__(
        self, node: Node, pool: PrefixPool, attached_ranks: Callable[[], Iterable[AttachedRank]]
    ) -> None:
        self.details: Callable[[int], Details | None] = lambda uid: None
        self.cancel: Callable[[messages.CancelMatching, int], Coroutine[Any, Any, Cancelled]]
        self._node = node
        self._pool = pool
        self._attached_ranks = attached_ranks
        self._tasks = Tasks()
        self._working = 0  # flushes and cancels
        self._recorder: Channel | None = None

    def serve(self, call: messages.Command, channel: Channel) -> None:
        agree(messages.OPERATOR_VERSIONS, call.versions)
        uid = sockets.peer_uid(channel.wire.socket)
        if isinstance(call, messages.Status):
            rank_descs = listings.rank_descs(self._attached_ranks())
            channel.send(Overview(dp_ranks(self._attached_ranks()), self.details(uid), rank_descs))
        elif isinstance(call, messages.Flush):
            self._start(channel, self._flush(call.model))
        elif isinstance(call, messages.CancelMatching):
            self._start(channel, self.cancel(call, uid))
        elif self._recorder is not None:
            channel.send(Refused("another trace is being recorded"))
        else:
            self._recorder = channel
            self._tasks.start(self._record(channel, call.seconds))

    def introduce(self, attached: AttachedRank) -> None:
        """Call for each new attached rank, so that a trace that is running can name it."""
        if self._recorder is not None:
            self._recorder.send(messages.Traced(attached.id, attached.rank_desc))

    def _start(self, channel: Channel, work: Coroutine[Any, Any, Message]) -> None:
        async def answer() -> None:
            try:
                channel.send(await work)
            finally:
                self._working -= 1

        if self._working == _COMMANDS_MAX:
            work.close()
            detail = f"a daemon works on {_COMMANDS_MAX} flushes and cancels at a time"
            channel.send(Refused(detail))
        else:
            self._working += 1
            self._tasks.start(answer())

    async def _flush(self, name: str) -> Message:
        """Also flushes the attached engines that had this name in an earlier release."""
        rank_descs = (attached.rank_desc for attached in self._attached_ranks())
        renamed = sorted({p.model for p in rank_descs if p.former_model == name} - {name})
        index, tier, models = self._pool.index, self._pool.tier, [name, *renamed]
        dropped, problems = [index.flush(model) for model in models], []
        if tier is not None:
            problems = [problem for model in models if (problem := await tier.flush(model))]
            dropped += [index.flush(model) for model in models]  # what loads brought meanwhile
        if problems:
            return Refused(f"this node's pool is flushed, but {problems[0]}")
        entries, size = map(sum, zip(*dropped, strict=True))
        logs.info("flushed the prefix pool", model=name, blocks=entries, bytes=size)
        return messages.Flushed(entries, size, index.models()[:_MODELS_SHOWN_MAX], renamed)

    async def _record(self, channel: Channel, seconds: float) -> None:
        data_plane, loop = self._node.data_plane, asyncio.get_running_loop()
        data_plane.take_spans()
        data_plane.trace(True)
        began = loop.time()
        try:
            channel.send(messages.Recording(began))
            for attached in self._attached_ranks():
                self.introduce(attached)
                attached.device_progress.wake()  # from now on its thread follows every window
            while not channel.closed and (left := began + seconds - loop.time()) > 0:
                await asyncio.sleep(min(left, _TAKE_SECONDS))
                elapsed = loop.time() - began
                channel.send(messages.Spans(*data_plane.take_spans(), elapsed))
            channel.send(messages.Recorded())
        finally:
            data_plane.trace(False)
            self._recorder = None
