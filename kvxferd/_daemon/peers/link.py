"""What both ends of a link between two daemons do: watch the other, keep the link across a broken
or silent connection, and end it once."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Handlers, Message, Ping, Pong
from kvxferd._core.protocol.liveness import SILENT_SHARE, Liveness, Verdict
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.deadline import Deadline
from kvxferd._daemon.transports.base import Endpoint, LocalRank, Transport
from kvxferd._daemon.transports.selection import Transports

_NOT_REPLAYED = Ping, Pong, messages.Goodbye, messages.Heard


@dataclass
class LinkContext:
    """What all links of a daemon use."""

    ids: Iterator[int]
    config: Callable[[], Config]  # the latest: a reload changes what new links get
    credentials: Credentials
    transports: Transports
    data_plane: _native.DataPlane
    workers: _native.Workers
    connections_per_peer: Callable[[], int]
    heartbeat_seconds: float
    stall_seconds: float
    tick_seconds: float
    resumptions: int = 0  # of links to a source, for the metrics


class PeerLink:
    """One control connection, and the data connections that carry the frames."""

    def __init__(self, context: LinkContext, peer: str) -> None:
        self.id = next(context.ids)
        self.peer = peer
        self.transport: str | None = None  # known once the link is established
        self._context = context
        self._channel: Channel | None = None
        self._native: _native.Link | None = None
        self._endpoint: Endpoint | None = None
        self._replay_log: _native.ReplayLog | None = None  # if it can be resumed
        self._giving_up: Deadline | None = None  # while a broken connection is not back
        self._giving_up_as: Failure | None = None
        self._closed = False
        self._liveness = Liveness(context.heartbeat_seconds)
        self._told_of_silence = False
        self._to_fail: deque[tuple[int, Failure]] = deque()

    def tell(self, message: Message) -> None:
        assert self._channel is not None
        if self._replay_log is None:
            self._channel.send(message)
        else:
            self._replay_log.say(message, self._channel.wire.writer)

    def tell_with(self, message: Message, fds: Sequence[int]) -> None:
        """Descriptors cross only a link on one host, which has no replay log."""
        assert self._channel is not None
        self._channel.send_with(message, fds)

    def release(self, rank: LocalRank) -> None:
        """The rank has detached, and its streams are closed."""
        if self._endpoint is not None:
            self._endpoint.release(rank)

    def reconfigure(self) -> None:
        """The context has a new config."""
        raise NotImplementedError

    def take_fd(self) -> int:
        assert self._channel is not None
        return self._channel.wire.take_fd()

    def tick(self, now: float) -> None:
        replay_log = self._replay_log
        if self._channel is None or self._closed or self._giving_up is not None:
            return
        verdict = self._liveness.check(now, self._interrupted or self._is_needed())
        if replay_log is not None and replay_log.unconfirmed > limits.UNCONFIRMED_MESSAGES_MAX:
            detail = f"it has left {limits.UNCONFIRMED_MESSAGES_MAX} messages unconfirmed"
            self.break_off(Failure(Reason.STALLED, detail))
        elif self._is_silent:
            self._bear_silence(now)
        elif not self._interrupted:
            self._told_of_silence = False
            if verdict is Verdict.ASK:
                self._channel.send(Ping())
            if replay_log is not None and replay_log.has_news:
                self._channel.send(messages.Heard(replay_log.report()))

    def data_connection_failed(self, failure: Failure) -> None:
        if self._channel is not None:
            self._channel.catch_up()  # its last messages may settle transfers, or give the reason
        if self._native is not None and self._native.has_failed():  # in its present connections
            self._broken(failure)

    def finish(self, failure: Failure) -> None:
        """Starts an orderly close."""
        if self._interrupted:
            self.break_off(failure)
        elif self._channel is not None:
            if self._replay_log is not None:  # or the other end would try to resume it
                self._replay_log = None
                self._channel.send(messages.Goodbye(failure))
            self._channel.finish()

    def break_off(self, failure: Failure) -> None:
        if self._closed:
            return
        self._closed = True
        self._stop_giving_up()
        log = logs.warning if self._is_needed() else logs.debug
        log("peer link ended", peer=self.peer, reason=failure.reason.value, detail=failure.detail)
        self._on_lost(self._named(failure))
        if self._channel is not None:
            self._channel.send(messages.Goodbye(failure))
            self._channel.close()
        if self._native is not None:
            self._native.close()
        if self._endpoint is not None:
            self._endpoint.close()

    def outage(self) -> Failure | None:
        """What broke the link, while the link waits to be resumed."""
        broken = self._channel is not None and self._channel.broken
        return self._named(self._giving_up_as) if broken and self._giving_up_as else None

    @property
    def _interrupted(self) -> bool:
        return self._replay_log is not None and not self._replay_log.live

    @property
    def _is_silent(self) -> bool:
        return self._liveness.silent_seconds >= self._context.heartbeat_seconds / 2

    def _bear_silence(self, now: float) -> None:
        """The peer may only be slow. So each transfer fails by itself, and the link goes last."""
        context, silent = self._context, self._liveness.silent_seconds
        left = SILENT_SHARE * context.heartbeat_seconds - silent
        if left <= 0:
            if not self._told_of_silence and self._is_needed():
                self._told_of_silence = True
                logs.warning("a peer is silent", peer=self.peer)
            if not self._to_fail:
                self._to_fail = deque(self._find_overdue(now))
                self._fail_some()
        elif left < context.tick_seconds:  # the next tick could come after the heartbeat time
            asyncio.get_running_loop().call_later(left + 1e-3, lambda: self.tick(time.monotonic()))
        if silent >= context.stall_seconds and not self._is_needed():
            self.break_off(no_answer(context.stall_seconds))
        else:
            self._on_silent()

    def _fail_some(self) -> None:
        """Thousands at once would hold up the event loop."""
        if self._closed or not self._is_silent:
            self._to_fail.clear()
        for _ in range(min(len(self._to_fail), limits.TRANSFERS_PER_TURN)):
            self._fail(*self._to_fail.popleft())
        if self._to_fail:
            asyncio.get_running_loop().call_soon(self._fail_some)

    def _overdue(self, waited_seconds: float, under_way: bool) -> Failure | None:
        """For a transfer on a silent link. One whose KV is not under way loses nothing yet."""
        limit = self._context.heartbeat_seconds if under_way else self._context.stall_seconds
        if min(waited_seconds, self._liveness.silent_seconds) < SILENT_SHARE * limit:
            return None
        return self._named(no_answer(limit))

    def _named(self, failure: Failure) -> Failure:
        return Failure(failure.reason, f"peer {self.peer}: {failure.detail}")

    def _establish(
        self, channel: Channel, transport: Transport, endpoint: Endpoint, checksums: bool
    ) -> _native.Link:
        remote = not transport.abilities.same_host_only  # so it can break, and damage bytes
        self.transport, self._endpoint = transport.name, endpoint
        self._native = _native.Link(
            self._context.data_plane,
            self.id,
            endpoint.native,
            transport.frames_count_as,
            checksums=checksums and remote,
            resumable=remote,
        )
        self._replay_log = _native.ReplayLog(_NOT_REPLAYED) if remote else None
        self._use(channel)
        return self._native

    def _use(self, channel: Channel) -> None:
        assert self._endpoint is not None
        self._channel = channel
        channel.handle(self._handlers(), otherwise=self._endpoint.hear)
        channel.replay_log = self._replay_log
        channel.on_heard, channel.on_broken = self._hear_something, self._broken

    def _broken(self, failure: Failure) -> None:
        if self._closed:
            return
        if self._replay_log is None or failure.reason not in (Reason.PEER_LOST, Reason.CHECKSUM):
            self.break_off(failure)
        else:
            self._on_broken(failure)

    def _interrupt(self) -> None:
        assert self._replay_log is not None
        assert self._native is not None
        self._replay_log.interrupt()
        self._native.drop_data_connections()

    def _give_up_in(self, seconds: float, failure: Failure) -> None:
        """The link ends unless it is back in time. A second call can only shorten that time."""
        if self._giving_up is None or seconds < self._giving_up.seconds_left:
            self._stop_giving_up()
            self._giving_up = Deadline(seconds, partial(self.break_off, failure))
            self._giving_up_as = failure

    def _stop_giving_up(self) -> None:
        if self._giving_up is not None:
            self._giving_up.cancel()
            self._giving_up = self._giving_up_as = None

    def _handlers(self) -> Handlers:
        """A subclass adds its own. Other messages go to the endpoint."""
        return {
            Ping: self._on_ping,
            Pong: lambda _: None,
            messages.Goodbye: self._on_goodbye,
            messages.Heard: self._on_heard,
        }

    def _hear_something(self) -> None:
        self._liveness.heard()

    def _on_ping(self, _: Ping) -> None:
        assert self._channel is not None
        self._channel.send(Pong())

    def _on_goodbye(self, goodbye: messages.Goodbye) -> None:
        assert self._channel is not None
        self._channel.close()
        self.break_off(goodbye.failure)

    def _on_heard(self, heard: messages.Heard) -> None:
        assert self._channel is not None
        if (replay_log := self._replay_log) is None:
            return
        if replay_log.live or self._channel.finished:
            replay_log.confirm(heard.count)
            return
        self._stop_giving_up()
        self._resume(replay_log, replay_log.resume(heard.count))

    def _on_broken(self, failure: Failure) -> None:
        """For a link that can be resumed. Calls `_interrupt` or `break_off`."""
        raise NotImplementedError

    def _on_silent(self) -> None:
        """At each tick, once a ping has had no answer for half the heartbeat time."""

    def _find_overdue(self, now: float) -> Iterator[tuple[int, Failure]]:
        """The transfers for which `_overdue` has a failure."""
        raise NotImplementedError

    def _fail(self, transfer: int, failure: Failure) -> None:
        raise NotImplementedError

    def _resume(self, replay_log: _native.ReplayLog, unheard: list[Message]) -> None:
        """Sends these again, in their place among whatever else it has to say."""
        raise NotImplementedError

    def _on_lost(self, failure: Failure) -> None:
        raise NotImplementedError

    def _is_needed(self) -> bool:
        """Whether some transfer waits on this peer."""
        raise NotImplementedError


def no_answer(seconds: float) -> Failure:
    return Failure(Reason.STALLED, f"no answer for {seconds:g} s")
