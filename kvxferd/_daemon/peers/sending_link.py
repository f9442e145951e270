"""The link that a sending daemon accepts: it hears pulls, and starts the streams for them."""

import math
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import (
    Handlers,
    Message,
    ProtocolError,
    unexpected,
    unpack_rank_desc,
)
from kvxferd._core.transfer.rendezvous import PullRecord
from kvxferd._core.transfer.send_table import SendTable
from kvxferd._daemon.peers.auth.peer_socket import method_of, tls_of
from kvxferd._daemon.peers.link import LinkContext, PeerLink
from kvxferd._daemon.runtime import sockets
from kvxferd._daemon.runtime.channel import Channel

# Connections that were closed, not reset, most likely ended with their daemon. But a proxy closes
# them too, and then a receiver that is there dials again at once.
_HUNG_UP_SECONDS = 0.075
_TOGETHER_SECONDS = 1.0  # a presence connection that closes earlier was only too idle for a proxy
_BACKLOG_BYTES = 256 << 10  # of unsent messages, from which on payloads wait


class Sends(Protocol):
    """Who acts on what a receiving daemon says: transfers/sends.py."""

    table: SendTable
    links: dict[int, "SendingLink"]

    def pulled(self, pull: PullRecord) -> None: ...

    def accepted(self, id: int, link: int, transfer: int, number: int) -> None: ...

    def rewind(self, link: int, missing: messages.Missing) -> None: ...


class SendingLink(PeerLink):
    def __init__(
        self,
        context: LinkContext,
        sends: Sends,
        channel: Channel,
        hello: messages.Hello,
        version: int,
        token: str,
        forget: Callable[["SendingLink", Failure], None],
    ) -> None:
        """Answers the hello. Raises ProtocolError."""
        sock, offers = channel.wire.socket, messages.offers_in(hello)
        transport = context.transports.pick(sock, offers)
        super().__init__(context, sockets.peer_name(sock))
        self.token = token
        self.resumptions = 0  # a data connection that was dialled before the last one is dead
        self._sends = sends
        self._table = sends.table
        self._forget = forget
        self._family, self._method = sock.family, method_of(sock)
        self._in_use = False  # or else the receiver has only greeted us
        self._data_connections = 0
        self._unjoined_ticks = 0  # not by the clock, which goes on while this daemon is stopped
        self._presence: Channel | None = None
        self._presence_closed_at = -math.inf
        self._control = channel
        self._owed_payloads: deque[PullRecord] = deque()
        self._encrypted = tls_of(sock) is not None
        self._receivers_mode: messages.CompressionMode = "never"  # an older one never says
        context.credentials.note_link(self.peer, self._method)
        wanted = context.config().checksums or hello.checksums
        # TLS has checksums of its own.
        checksums = (wanted and not self._encrypted) or transport.abilities.needs_checksums
        self.endpoint = transport.open_sending(weakref.proxy(self), offers.get(transport.name, ""))
        self.native = self._establish(channel, transport, self.endpoint, checksums)
        carries, resumable = context.transports.allows(transport.name), self._replay_log is not None
        self._welcome = messages.Welcome(
            version, token, checksums, carries, takes_presence=resumable, takes_compress=resumable
        )
        self._own_offer = {transport.name: transport.offer} if transport.offer else {}
        self._send_welcome(context.transports.answers(transport))

    def tick(self, now: float) -> None:
        """Pings do not show that every `join` was lost or damaged."""
        super().tick(now)
        expected = self._in_use and self._replay_log is not None and not self._interrupted
        waiting = expected and not self._data_connections
        self._unjoined_ticks = self._unjoined_ticks + 1 if waiting else 0
        if self._unjoined_ticks * self._context.tick_seconds > self._context.heartbeat_seconds / 2:
            self._broken(Failure(Reason.PEER_LOST, "no data connection has joined"))

    def reconfigure(self) -> None:
        """Under TLS, the sizes of frames would tell a listener something of their contents."""
        modes = {self._context.config().compression, self._receivers_mode}
        if "never" in modes or (self._encrypted and modes != {"always"}):
            self.native.compress(_native.Compression.NEVER)
        elif "always" in modes:
            self.native.compress(_native.Compression.ALWAYS)
        else:
            self.native.compress(_native.Compression.AUTO)

    def add_presence(self, channel: Channel) -> None:
        """We send nothing on it. So a killed receiver closes it, where it may reset the others."""
        if self._presence is not None or method_of(channel.wire.socket) != self._method:
            raise ProtocolError("this link takes no such presence connection")
        self._presence = channel
        channel.handle({}, lambda _: self._drop_presence())
        channel.on_broken = self._presence_ended

    def add_data_connection(self, sock: socket.socket) -> None:
        if not self._welcome.carries or sock.family != self._family:
            raise ProtocolError("this link takes no such data connection")
        if self._data_connections >= limits.DATA_CONNECTIONS_MAX:
            raise ProtocolError(
                f"a link has {limits.DATA_CONNECTIONS_MAX} data connections at most"
            )
        if method_of(sock) != self._method:
            raise ProtocolError("a data connection must authenticate as its link did")
        self._data_connections += 1
        self._in_use = True
        # Pings miss a data connection that alone goes silent. If the kernel breaks it, the link
        # can be resumed.
        heartbeat = self._context.heartbeat_seconds
        watched = self._replay_log is not None and 2 * heartbeat < self._context.stall_seconds
        sockets.tune_send_connection(sock, heartbeat if watched else 0)
        self.native.add_send_connection(self._context.workers, sock.fileno(), tls_of(sock))

    def reconnect(self, channel: Channel) -> None:
        """The receiver has found the connection broken, whether or not we have."""
        sock = channel.wire.socket
        alike = (sock.family, method_of(sock)) == (self._family, self._method)
        if self._replay_log is None or not alike:
            raise ProtocolError("this link cannot be resumed")
        self._control.close()
        self._stop_giving_up()
        failure = Failure(Reason.PEER_LOST, "it did not finish resuming the link")
        self._interrupt()
        self._give_up_in(self._context.heartbeat_seconds, failure)
        self._drop_presence()
        self._presence_closed_at = -math.inf
        self._control, self._data_connections, self._in_use = channel, 0, True
        self.resumptions += 1
        self._use(channel)
        self._send_welcome(self._own_offer)

    def pass_payload(self, pull: PullRecord) -> None:
        """Payloads go only as fast as the receiver reads, or a burst would overflow the channel."""
        self._owed_payloads.append(pull)
        self._send_payloads()

    def _send_payloads(self) -> None:
        owed, size = self._owed_payloads, limits.PAYLOAD_PIECE_BYTES_MAX
        while owed and not self._interrupted and self._control.wire.unsent_bytes < _BACKLOG_BYTES:
            pull = owed.popleft()
            if (payload := pull.rendezvous.payload) is not None:  # or else the request has ended
                for at in range(0, len(payload) or 1, size):
                    last = at + size >= len(payload)
                    self.tell(messages.Payload(pull.transfer, payload[at : at + size], last))

    def _use(self, channel: Channel) -> None:
        super()._use(channel)
        channel.on_drained = self._send_payloads

    def _send_welcome(self, offers: dict[str, str]) -> None:
        self._welcome.resumptions = self.resumptions
        self._control.send(messages.sealed(self._welcome, offers))
        self._control.wire.add_checksums()

    def _handlers(self) -> Handlers:
        return {
            **super()._handlers(),
            messages.Pull: self._on_pull,
            messages.Accept: self._on_accept,
            messages.Ack: self._on_ack,
            messages.Fail: self._on_fail,
            messages.Missing: partial(self._sends.rewind, self.id),
            messages.Compress: self._on_compress,
            messages.Detached: self._on_detached,
        }

    def _hear_something(self) -> None:
        super()._hear_something()
        self._in_use = True

    def _on_pull(self, message: messages.Pull) -> None:
        if message.have > message.tokens:
            raise unexpected(message)
        pull = PullRecord(
            link=self.id,
            transfer=message.transfer,
            request=message.request,
            rank_desc=unpack_rank_desc(bytes(message.rank_desc)),
            have=message.have,
            tokens=message.tokens,
            tag=message.tag,
            inputs=message.inputs,
            sender_timeout=message.sender_timeout,
            layout_version=message.layout_version,
            wants_payload=message.wants_payload,
        )
        self._sends.pulled(pull)

    def _on_accept(self, accept: messages.Accept) -> None:
        self._sends.accepted(accept.offer, self.id, accept.transfer, accept.stream)

    def _on_ack(self, ack: messages.Ack) -> None:
        self._table.acknowledge(self.id, ack.transfer, time.monotonic())

    def _on_fail(self, fail: messages.Fail) -> None:
        self._table.give_up(self.id, fail.transfer, fail.failure, time.monotonic())

    def _on_compress(self, compress: messages.Compress) -> None:
        if not self._welcome.takes_compress:
            raise unexpected(compress)
        self._receivers_mode = compress.mode
        self.reconfigure()

    def _on_detached(self, detached: messages.Detached) -> None:
        rank_desc = unpack_rank_desc(bytes(detached.rank_desc))
        self._table.receiver_detached(self.id, rank_desc, detached.failure, time.monotonic())

    def _on_broken(self, failure: Failure) -> None:
        """Only the receiver can dial. The end of what we send tells it to."""
        if not self._in_use:
            self.break_off(failure)
            return
        self._interrupt()
        if self._has_hung_up():
            self._give_up_in(_HUNG_UP_SECONDS, failure)
        elif self._control.broken or not self._is_silent:  # or else it is only too slow
            self._give_up_in(self._context.heartbeat_seconds, failure)
        self._control.finish()
        if self._control.broken:
            self._control.close()

    def _has_hung_up(self) -> bool:
        if time.monotonic() < self._presence_closed_at + _TOGETHER_SECONDS:
            return self._control.broken
        return self._control.hung_up and self._presence is None

    def _presence_ended(self, failure: Failure) -> None:
        assert self._presence is not None
        if self._presence.hung_up:
            self._presence_closed_at = time.monotonic()
        self._drop_presence()
        if self._has_hung_up():
            self._give_up_in(_HUNG_UP_SECONDS, failure)

    def _drop_presence(self) -> None:
        if self._presence is not None:
            self._presence.close()
            self._presence = None

    def _find_overdue(self, now: float) -> Iterator[tuple[int, Failure]]:
        for transfer, ready_at in self._table.waiting_on(self.id).items():
            failure = self._overdue(math.inf, under_way=False)
            if ready_at is not None:
                failure = self._overdue(now - ready_at, under_way=True) or failure
            if failure is not None:
                yield transfer, failure

    def _fail(self, transfer: int, failure: Failure) -> None:
        self._table.give_up(self.id, transfer, failure, time.monotonic())
        self.tell(messages.Fail(transfer, failure))

    def _resume(self, replay_log: _native.ReplayLog, unheard: list[Message]) -> None:
        for message in (messages.Heard(replay_log.report()), *unheard):
            self._control.send(message)

    def _on_lost(self, failure: Failure) -> None:
        self._drop_presence()
        self._table.link_lost(self.id, failure, time.monotonic())
        self._forget(self, failure)

    def _is_needed(self) -> bool:
        return self._table.depends_on(self.id)
