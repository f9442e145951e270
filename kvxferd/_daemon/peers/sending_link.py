"""The link that a sending daemon accepts, and the port at which it does."""

import asyncio
import math
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import pattern
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import (
    Message,
    ProtocolError,
    Refused,
    agree,
    unexpected,
    unpack_rank_desc,
)
from kvxferd._core.protocol.replay_log import ReplayLog
from kvxferd._core.transfer.rendezvous import Pull
from kvxferd._core.transfer.send_table import SendTable
from kvxferd._daemon.node import Node
from kvxferd._daemon.peers.auth.handshake_limiter import HandshakeLimiter
from kvxferd._daemon.peers.auth.peer_socket import method_of, tls_of
from kvxferd._daemon.peers.link import PeerLink
from kvxferd._daemon.ranks.attached_rank import AttachedRank
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.deadline import Deadline
from kvxferd._wire import explain

_GREETING_SECONDS = 10.0  # or the heartbeat time, if that is more
# Connections that were closed, not reset, most likely ended with their daemon. But a proxy closes
# them too, and then a receiver that is there dials again at once.
_HUNG_UP_SECONDS = 0.075
_TOGETHER_SECONDS = 1.0  # a presence connection that closes earlier was only too idle for a proxy

_Waiting = weakref.WeakKeyDictionary[_native.Outbound, tuple[int, _native.Plan]]


class Sends(Protocol):
    """Where a link takes what the receiver says."""

    table: SendTable
    links: "dict[int, SendingLink]"

    def refuse(self, pull: Pull, failure: Failure) -> None: ...

    def accepted(self, id: int, link: int, transfer: int, number: int) -> None: ...

    def rewind(self, link: int, missing: messages.Missing) -> None: ...


class PeerPort:
    """A new connection says whether it opens a link or is a data connection of one."""

    def __init__(
        self,
        node: Node,
        sends: Sends,
        local_socket: str | None,
        offer_pattern: Callable[[Pull], Failure | None],
        describe: Callable[[str], Message],
    ) -> None:
        self.links = sends.links
        self.offer_pattern = offer_pattern
        self.incarnation = secrets.token_hex(messages.INCARNATION_CHARS // 2)
        self._node = node
        self._sends = sends
        self._local_socket = local_socket
        self._by_token: dict[str, SendingLink] = {}
        self._stalls: dict[
            str, Failure
        ] = {}  # by token: a goodbye may come after a data connection's end
        self._greeting: dict[Channel, Deadline] = {}
        self._greeting_seconds = max(_GREETING_SECONDS, node.heartbeat_seconds)
        self._handshake_limiter = HandshakeLimiter(
            node.credentials, self._greeting_seconds, self.adopt
        )
        self.describe = describe  # given how the caller authenticated

    def adopt(self, sock: socket.socket) -> None:
        if len(self._greeting) >= limits.GREETINGS_MAX:
            self._drop(next(iter(self._greeting)))
        channel: Channel = Channel(
            sock,
            messages.FROM_RECEIVER,
            lambda message: self._greet(channel, message),
            lambda failure: self._turn_away(channel, failure),
        )
        self._greeting[channel] = Deadline(self._greeting_seconds, lambda: self._drop(channel))

    def forget(self, link: "SendingLink", failure: Failure) -> None:
        del self.links[link.id], self._by_token[link.token]
        if failure.reason is Reason.STALLED:
            self._stalls[link.token] = failure
            if len(self._stalls) > limits.PEERS_MAX:
                del self._stalls[next(iter(self._stalls))]

    def _turn_away(self, channel: Channel, failure: Failure) -> None:
        """No refusal, which is final: what cannot be parsed may only be damaged."""
        if failure.reason is Reason.PROTOCOL:
            channel.send(messages.Goodbye(failure))
        self._drop(channel)

    def _drop(self, channel: Channel) -> None:
        if timer := self._greeting.pop(channel, None):
            timer.cancel()
        channel.close()

    def _greet(self, channel: Channel, message: Message) -> None:
        try:
            damaged = isinstance(message, messages.Hello) and messages.is_damaged(message)
            if damaged or self._handshake_limiter.takes_over(channel.wire.socket, message):
                self._drop(channel)
                return
            if isinstance(message, messages.Hello) and message.describe:
                channel.send(self.describe(method_of(channel.wire.socket)))
                channel.on_message = lambda _: self._drop(channel)  # or the caller closes it
                return
            if isinstance(message, messages.Hello) and message.resume in self._stalls:
                channel.send(messages.Goodbye(self._stalls[message.resume]))
                self._drop(channel)
                return
            if isinstance(message, messages.Hello):
                self._open_link(channel, message)
                self._greeting.pop(channel).cancel()
                return
            if not isinstance(message, messages.Join | messages.Presence):
                raise unexpected(message)
            # A data connection whose link has ended gets no answer, which it would read as a
            # damaged frame.
            link = self._by_token.get(message.token)
            if link is not None and link.resumptions == message.resumptions:
                if isinstance(message, messages.Presence):
                    link.add_presence(channel)
                    self._greeting.pop(channel).cancel()
                    return
                link.add_data_connection(channel.wire.socket)
        except OSError as error:
            logs.warning("cannot accept a connection", error=explain(error))
        except ProtocolError as error:
            logs.warning(
                "refused a peer", peer=sockets.peer_name(channel.wire.socket), detail=error
            )
            channel.send(Refused(str(error)))
        self._drop(channel)

    def _open_link(self, channel: Channel, hello: messages.Hello) -> None:
        config, sock = self._node.config, channel.wire.socket
        channel.version = agree(messages.PEER_VERSIONS, hello.versions)
        if hello.resume is not None:
            self._link_to_resume(hello.resume).reconnect(channel)
            return
        if len(self.links) >= limits.PEERS_MAX:
            raise ProtocolError(f"a daemon serves {limits.PEERS_MAX} peers at most")
        local = sock.family == socket.AF_UNIX
        # Shared memory shows a peer the whole pool, so it is for those who could read it anyway.
        if local and sockets.peer_uid(sock) not in (0, os.geteuid()):
            raise ProtocolError("the two daemons run as different users")
        peer = sockets.peer_name(sock)
        self._node.credentials.note_link(peer, method_of(sock))
        plain, fabric = tls_of(sock) is None, self._node.fabric  # TLS has checksums of its own
        transport, checksums = "shm" if local else "tcp", config.checksums or hello.checksums
        if not local and plain and fabric is not None and hello.mooncake == fabric.protocol:
            transport, checksums = "mooncake", True
        link = SendingLink(
            self._node, self._sends, self, peer, channel, transport, checksums and plain
        )
        self.links[link.id] = self._by_token[link.token] = link
        link.welcome(self._local_socket)

    def _link_to_resume(self, token: str) -> "SendingLink":
        if token in self._by_token:
            return self._by_token[token]
        if token.startswith(self.incarnation):
            raise ProtocolError("the source had given the link up")
        raise ProtocolError("the source has restarted")


class SendingLink(PeerLink):
    def __init__(
        self,
        node: Node,
        sends: Sends,
        port: PeerPort,
        peer: str,
        channel: Channel,
        transport: str,
        checksums: bool,
    ) -> None:
        super().__init__(node, peer)
        self._family = channel.wire.socket.family
        self.token = port.incarnation + secrets.token_hex(16)
        self.carries = node.config.transport in ("auto", transport)
        self.version = channel.version
        self._sends = sends
        self._table = sends.table
        self._port = port
        self.resumptions = 0  # a data connection that was dialled before the last one is dead
        self._data_connections = 0
        self._laneless_ticks = 0  # not by the clock, which goes on while this daemon is stopped
        self._presence: Channel | None = None
        self._presence_closed_at = -math.inf
        self._in_use = False  # or else it has only greeted us
        self._method = method_of(channel.wire.socket)
        self._checksums = checksums
        # By attached rank: None once the peer has mapped its pool, and until then the waiting
        # streams.
        self._shares: dict[int, _Waiting | None] = {}
        self._control = channel
        self._link = self._establish(channel, transport, checksums)

    def tick(self, now: float) -> None:
        """Pings do not show that every `join` was lost or damaged."""
        super().tick(now)
        expected = self._in_use and self._replay_log is not None and not self._interrupted
        self._laneless_ticks = (
            self._laneless_ticks + 1 if expected and not self._data_connections else 0
        )
        if self._laneless_ticks * self._node.tick_seconds > self._node.heartbeat_seconds / 2:
            self._broken(Failure(Reason.PEER_LOST, "no data connection has joined"))

    def add_presence(self, channel: Channel) -> None:
        """We send nothing on it. So a killed receiver closes it, where it may reset the others."""
        if self._presence is not None or method_of(channel.wire.socket) != self._method:
            raise ProtocolError("this link takes no such presence connection")
        self._presence = channel
        channel.on_message = lambda _: self._drop_presence()
        channel.on_broken = self._presence_ended

    def add_data_connection(self, sock: socket.socket) -> None:
        if not self.carries or sock.family != self._family:
            raise ProtocolError("this link takes no such data connection")
        if self._data_connections >= limits.DATA_CONNECTIONS_MAX:
            raise ProtocolError(
                f"a link has {limits.DATA_CONNECTIONS_MAX} data connections at most"
            )
        if method_of(sock) != self._method:
            raise ProtocolError("a data connection must authenticate as its link did")
        self._data_connections += 1
        self._in_use = True
        # Pings miss a data connection that alone goes silent. Broken by the kernel, it can be
        # resumed.
        timeouts = self._node.heartbeat_seconds
        watched = self._replay_log is not None and 2 * timeouts < self._node.timeouts.stall_seconds
        sockets.tune_send_connection(sock, timeouts if watched else 0)
        self._link.add_send_connection(self._node.workers, sock.fileno(), tls_of(sock))

    def welcome(self, local_socket: str | None) -> None:
        assert self.version is not None
        fabric = self._node.fabric
        welcome = messages.Welcome(
            self.version,
            self.token,
            self._checksums,
            self.carries,
            local_socket,
            resumptions=self.resumptions,
            mooncake=fabric.protocol if fabric and self.transport == "mooncake" else None,
            takes_presence=self._replay_log is not None,
        )
        if self.version >= 3:
            self._control.send(messages.sealed(welcome))
            self._control.wire.add_checksums()
        else:
            self._control.send(welcome)

    def reconnect(self, channel: Channel) -> None:
        """The receiver has found the connection broken, whether or not we have."""
        sock = channel.wire.socket
        alike = (sock.family, method_of(sock), channel.version) == (
            self._family,
            self._method,
            self.version,
        )
        if self._replay_log is None or not alike:
            raise ProtocolError("this link cannot be resumed")
        self._control.close()
        self._stop_giving_up()
        failure = Failure(Reason.PEER_LOST, "it did not finish resuming the link")
        self._interrupt()
        self._give_up_in(self._node.heartbeat_seconds, failure)
        self._drop_presence()
        self._presence_closed_at = -math.inf
        self._control, self._data_connections, self._in_use = channel, 0, True
        self.resumptions += 1
        self._use(channel)
        self.welcome(None)

    def stream(
        self, attached: AttachedRank, stream: _native.Outbound, transfer: int, plan: _native.Plan
    ) -> None:
        if self.transport == "shm" and attached.staged:
            stream.start(self._link, transfer, 0, plan)  # with no pool to lend, frames hold the KV
            return
        if self.transport == "shm" and attached.id not in self._shares:
            self._share(attached)
        waiting = self._shares.get(attached.id)
        if waiting is None:
            stream.start(self._link, transfer, attached.id, plan)
        else:
            waiting[stream] = transfer, plan

    def unshare(self, attached: AttachedRank) -> None:
        if attached.id in self._shares:
            del self._shares[attached.id]
            self.tell(messages.Unshare(attached.id))

    def _share(self, attached: AttachedRank) -> None:
        self._shares[attached.id] = weakref.WeakKeyDictionary()
        try:
            self._control.send(messages.Share(attached.id), attached.read_only_fds)
        except OSError as error:  # later, since the table that asked must not be called back
            failure = Failure(Reason.PEER_LOST, explain(error))
            asyncio.get_running_loop().call_soon(self.break_off, failure)

    def _hear(self, message: Message) -> None:
        self._in_use = True
        super()._hear(message)

    def _on_message(self, message: Message) -> None:
        now = time.monotonic()
        match message:
            case messages.Pull() if message.have <= message.tokens:
                pull = Pull(
                    link=self.id,
                    transfer=message.transfer,
                    request=message.request,
                    rank_desc=unpack_rank_desc(bytes(message.rank_desc)),
                    have=message.have,
                    tokens=message.tokens,
                    tag=message.tag,
                    inputs=message.inputs,
                    sender_timeout=message.sender_timeout,
                )
                if pull.rank_desc.model == pattern.MODEL and (no := self._port.offer_pattern(pull)):
                    self._sends.refuse(pull, no)
                else:
                    self._table.pull(pull, now)
            case messages.Accept(transfer, offer, number):
                self._sends.accepted(offer, self.id, transfer, number)
            case messages.Ack(transfer):
                self._table.acknowledge(self.id, transfer, now)
            case messages.Fail(transfer, failure):
                self._table.give_up(self.id, transfer, failure, now)
            case messages.Missing():
                self._sends.rewind(self.id, message)
            case messages.Detached(packed, failure):
                rank_desc = unpack_rank_desc(bytes(packed))
                self._table.receiver_detached(self.id, rank_desc, failure, now)
            case messages.Shared(share):
                if (waiting := self._shares.get(share)) is not None:
                    self._shares[share] = None
                    for stream, (transfer, plan) in waiting.items():
                        stream.start(self._link, transfer, share, plan)
            case _:
                raise unexpected(message)

    def _on_broken(self, failure: Failure) -> None:
        """Only the receiver can dial. The end of what we send tells it to."""
        if not self._in_use:
            self.break_off(failure)
            return
        self._interrupt()
        if self._has_hung_up():
            self._give_up_in(_HUNG_UP_SECONDS, failure)
        elif (
            self._control.broken or not self._is_silent
        ):  # or else it is too slow for its data connections
            self._give_up_in(self._node.heartbeat_seconds, failure)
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

    def _resume(self, replay_log: ReplayLog, unheard: list[Message]) -> None:
        for message in (replay_log.report(), *unheard):
            self._control.send(message)

    def _on_lost(self, failure: Failure) -> None:
        self._drop_presence()
        self._table.link_lost(self.id, failure, time.monotonic())
        self._port.forget(self, failure)

    def _is_needed(self) -> bool:
        return self._table.depends_on(self.id)
