"""What an operator's commands ask for over the Unix socket: a flush, cancel, status or trace."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from kvxferd._core.protocol import operator
from kvxferd._core.protocol.framing import Message, Refused, agree
from kvxferd._daemon.daemon import Daemon
from kvxferd._daemon.observe.cancel import MODELS_SHOWN_MAX, cancel_matching
from kvxferd._daemon.observe.status import status
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.tasks import Tasks, watched

_TAKE_SECONDS = 0.05
_PROGRESS_SECONDS = 5.0
_COMMANDS_MAX = 16


class Commands:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._tasks = Tasks()
        self._working = 0  # flushes and cancels
        self._recording = False

    def serve(self, call: operator.Command, channel: Channel) -> None:
        agree(operator.OPERATOR_VERSIONS, call.versions)
        uid = sockets.peer_uid(channel.wire.socket)
        if isinstance(call, operator.Status):
            channel.send(status(self._daemon, uid))
        elif isinstance(call, operator.Record) and self._recording:
            channel.send(Refused("another trace is being recorded"))
        elif isinstance(call, operator.Record):
            self._recording = True
            self._tasks.start(self._record(channel, call.seconds))
        elif self._working == _COMMANDS_MAX:
            detail = f"a daemon works on {_COMMANDS_MAX} flushes and cancels at a time"
            channel.send(Refused(detail))
        else:
            self._working += 1
            if isinstance(call, operator.Flush):
                self._tasks.start(self._answer(channel, self._flush(channel, call)))
            else:
                self._tasks.start(self._answer(channel, cancel_matching(self._daemon, call, uid)))

    async def _answer(self, channel: Channel, work: Coroutine[Any, Any, Message]) -> None:
        channel.send(await work)
        self._working -= 1

    async def _flush(self, channel: Channel, call: operator.Flush) -> Message:
        """Also flushes the attached engines that had this name in an earlier release."""
        name = call.model
        descs = (attached.rank_desc for attached in self._daemon.ranks)
        renamed = sorted({desc.model for desc in descs if desc.former_model == name} - {name})
        pool, reporting = self._daemon.pool, watched(_report_progress(channel, call))
        try:
            flushed = [await pool.flush(model) for model in (name, *renamed)]
        finally:
            reporting.cancel()
        if problem := next((problem for each in flushed for problem in each.problems), None):
            return Refused(f"this node's memory is flushed, but {problem}")
        blocks, size, on_disk = (
            sum(counts) for counts in zip(*(f[:3] for f in flushed), strict=True)
        )
        logs.info("flushed the prefix pool", model=name, blocks=blocks, bytes=size, on_disk=on_disk)
        others = pool.host.models()[:MODELS_SHOWN_MAX]
        return operator.Flushed(blocks, size, others, renamed, on_disk)

    async def _record(self, channel: Channel, seconds: float) -> None:
        def introduce(attached: AttachedRank) -> None:
            channel.send(operator.Traced(attached.id, attached.rank_desc))

        data_plane, ranks = self._daemon.data_plane, self._daemon.ranks
        data_plane.take_spans()
        data_plane.trace(True)
        began = (loop := asyncio.get_running_loop()).time()
        try:
            channel.send(operator.Recording(began))
            ranks.on_added = introduce
            for attached in ranks:
                introduce(attached)
                attached.thread.follow_trace()
            while not channel.closed and (left := began + seconds - loop.time()) > 0:
                await asyncio.sleep(min(left, _TAKE_SECONDS))
                elapsed = loop.time() - began
                channel.send(operator.Spans(*data_plane.take_spans(), elapsed))
            channel.send(operator.Recorded())
        finally:
            data_plane.trace(False)
            ranks.on_added, self._recording = None, False


async def _report_progress(channel: Channel, call: operator.Flush) -> None:
    """So that the command goes on waiting."""
    while agree(operator.OPERATOR_VERSIONS, call.versions) >= 4:
        await asyncio.sleep(_PROGRESS_SECONDS)
        channel.send(operator.Flushing())
