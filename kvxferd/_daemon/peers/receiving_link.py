"""The link that a receiving daemon dials: it asks for KV, and dials again after a break."""

import asyncio
import contextlib
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Handlers, Message, Pong, unpack_rank_desc
from kvxferd._core.transfer.receive_table import ReceiveTable
from kvxferd._daemon.peers.auth.peer_socket import tls_of
from kvxferd._daemon.peers.dial import Connections, DialError, SourceDial
from kvxferd._daemon.peers.link import LinkContext, PeerLink, no_answer
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.tasks import watched
from kvxferd._wire import encode, explain

# A link ends when so many connections in a row have broken early, and brought no new KV.
_FRUITLESS_MAX, _EARLY_HEARTBEATS = 8, 3

Gap = tuple[int, int, int]  # layer, segment, offset


class ReceivingLink(PeerLink):
    def __init__(
        self,
        context: LinkContext,
        table: ReceiveTable,
        address: Address,
        forget: Callable[["ReceivingLink"], None],
    ) -> None:
        super().__init__(context, str(address))
        self._table = table
        self._forget = forget
        self._dial = SourceDial(context, address)
        # What waits for the link to be established.
        self._early_messages: list[Message] = []
        self._early_streams = weakref.WeakValueDictionary[int, _native.Inbound]()
        self._token = ""
        self._told_mode: messages.CompressionMode | None = None  # if the source takes one
        self._connected_at = 0.0
        self._fruitless = 0
        self._data_failure: Failure | None = None  # the latest, among the fruitless connections
        self._answered = False  # a ping, on the present connection
        self._presence: socket.socket | None = None
        # These stay open while it resumes: the source would take their end for this daemon's.
        self._old_control: socket.socket | None = None
        self._old_presence: socket.socket | None = None
        self._dialling = watched(self._connect())

    def listen(self, id: int, stream: _native.Inbound) -> None:
        if self._native is None:
            self._early_streams[id] = stream
        else:
            stream.listen(self._native)

    def expect(self, stream: _native.Inbound, id: int, plan: _native.Plan) -> bool:
        assert self._native is not None
        return stream.add_part(self._native, id, plan)

    def tell(self, message: Message) -> None:
        if self._channel is None:
            self._early_messages.append(message)
        else:
            super().tell(message)

    def reconfigure(self) -> None:
        mode = self._context.config().compression
        if self._told_mode not in (None, mode):
            self._told_mode = mode
            self.tell(messages.Compress(mode))

    def ask_again(self, transfer: int, stream: int, attempt: int, gaps: list[Gap]) -> None:
        step = limits.GAPS_PER_MESSAGE_MAX
        for at in range(0, len(gaps) or 1, step):
            self.tell(messages.Missing(transfer, stream, attempt, gaps[at : at + step]))

    def data_connection_failed(self, failure: Failure) -> None:
        """The source answers a failed data connection by closing the control connection, which says
        less and may be noticed first."""
        self._data_failure = failure
        super().data_connection_failed(failure)

    async def _connect(self) -> None:
        try:
            connections = await self._dial.first(self._early_messages)
        except DialError as error:
            self.break_off(error.failure)
            return
        transport, welcome = self._dial.transport, connections.welcome
        logs.info(
            "connected to a source",
            peer=self.peer,
            transport=transport.name,
            because=self._dial.why,
        )
        self._token = welcome.token
        endpoint = transport.open_receiving(weakref.proxy(self), self._dial.offer)
        native = self._establish(connections.channel, transport, endpoint, welcome.checksums)
        for stream in self._early_streams.values():
            stream.listen(native)
        self._join(connections)
        self._told_mode = "never" if welcome.takes_compress else None
        self.reconfigure()
        for message in self._early_messages:
            self.tell(message)
        self._early_messages.clear()

    async def _reconnect(self) -> None:
        assert self._replay_log is not None
        try:
            connections = await self._dial.again(self._token)
        except DialError as error:
            self.break_off(error.failure)
            return
        self._liveness.heard()
        self._use(connections.channel)
        connections.channel.send(messages.Heard(self._replay_log.report()))
        self._join(connections)

    def _join(self, connections: Connections) -> None:
        assert self._native is not None
        self._connected_at, self._answered = time.monotonic(), False
        self._presence, resumptions = connections.presence, connections.welcome.resumptions
        if self._presence is not None:
            presence = encode(messages.Presence(self._token, resumptions))
            with contextlib.suppress(OSError):  # the link works without it
                self._presence.send(presence, socket.MSG_NOSIGNAL)
        join = encode(messages.Join(self._token, resumptions))
        try:
            for sock in connections.data_connections:
                with contextlib.suppress(OSError):  # the native data connection finds it broken
                    sock.send(join, socket.MSG_NOSIGNAL)
                self._native.add_receive_connection(
                    self._context.workers, sock.fileno(), tls_of(sock)
                )
        except OSError as error:  # out of descriptors
            self.break_off(Failure(Reason.PEER_LOST, explain(error)))
        for sock in connections.data_connections:
            sock.close()
        if connections.channel.closed:  # between the dial's end and now
            self._broken(Failure(Reason.PEER_LOST, "the connection was closed"))

    def _handlers(self) -> Handlers:
        return {
            **super()._handlers(),
            Pong: self._on_pong,
            messages.Offer: self._on_offer,
            messages.Payload: partial(self._table.add_payload, self.id),
            messages.Unsent: lambda unsent: self._table.unsent(self.id, unsent.transfer),
            messages.Fail: lambda fail: self._table.refused(self.id, fail.transfer, fail.failure),
        }

    def _on_pong(self, _: Pong) -> None:
        self._answered = True

    def _on_offer(self, offer: messages.Offer) -> None:
        sender = unpack_rank_desc(bytes(offer.rank_desc))
        self._table.offered(self.id, offer.transfer, offer.offer, sender)

    def _on_broken(self, failure: Failure) -> None:
        self._give_up_in(self._context.heartbeat_seconds, failure)
        self._dial_again(failure, worked=False)

    def _on_silent(self) -> None:
        """New connections may get through. The kernel of a paused source still accepts them."""
        seconds = self._context.heartbeat_seconds
        if self._replay_log is None:
            return
        if self._dialling.done():
            self._dial_again(no_answer(seconds), worked=self._answered)
            if self._old_control is not None:  # a source that wakes answers there first
                asyncio.get_running_loop().add_reader(
                    self._old_control.fileno(), self._old_control_is_readable
                )
        elif self._dial.obstacle and self._liveness.silent_seconds >= 1.5 * seconds:
            self.break_off(no_answer(seconds))

    def _old_control_is_readable(self) -> None:
        assert self._old_control is not None
        asyncio.get_running_loop().remove_reader(self._old_control.fileno())
        self._liveness.heard()

    def _find_overdue(self, now: float) -> Iterator[tuple[int, Failure]]:
        for receive, progress in self._table.waiting_on(self.id):
            if failure := self._overdue(now - progress.at, progress.at > receive.opened_at):
                yield receive.id, failure

    def _fail(self, transfer: int, failure: Failure) -> None:
        self._table.settle(transfer, failure)

    def _dial_again(self, failure: Failure, worked: bool) -> None:
        assert self._native is not None
        assert self._channel is not None
        age = time.monotonic() - self._connected_at
        early = age < _EARLY_HEARTBEATS * self._context.heartbeat_seconds
        fruitless = early and not worked and self._native.moved_at() < self._connected_at
        self._fruitless = self._fruitless + 1 if fruitless else 0
        if not fruitless:
            self._data_failure = None
        elif self._fruitless == _FRUITLESS_MAX:
            self.break_off((self._channel.hung_up and self._data_failure) or failure)
            return
        logs.debug("resuming a link", peer=self.peer, detail=failure.detail)
        self._close_old_connections()
        self._old_presence, self._presence = self._presence, None
        if not self._channel.closed:
            self._old_control = self._channel.set_aside()
        self._interrupt()
        self._dialling = watched(self._reconnect())

    def _resume(self, replay_log: _native.ReplayLog, unheard: list[Message]) -> None:
        assert self._native is not None
        assert self._channel is not None
        for message in unheard:
            self._channel.send(message)
        self._close_old_connections()
        self._context.resumptions += 1
        logs.info("resumed a link", peer=self.peer)
        for part in self._native.find_gaps():
            self.ask_again(*part)

    def _close_old_connections(self) -> None:
        if self._old_control is not None:
            asyncio.get_running_loop().remove_reader(self._old_control.fileno())
            self._old_control.close()
        if self._old_presence is not None:
            self._old_presence.close()
        self._old_control = self._old_presence = None

    def _on_lost(self, failure: Failure) -> None:
        self._dial.abandon()
        if self._dialling is not asyncio.current_task():
            self._dialling.cancel()
        self._close_old_connections()
        if self._presence is not None:
            self._presence.close()
        self._table.link_lost(self.id, failure)
        self._forget(self)

    def _named(self, failure: Failure) -> Failure:
        if obstacle := self._dial.obstacle:
            failure = Failure(failure.reason, f"{failure.detail}; no new connection: {obstacle}")
        return super()._named(failure)

    def _is_needed(self) -> bool:
        return self._table.depends_on(self.id)
