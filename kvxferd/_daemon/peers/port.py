"""Where a sending daemon takes the connections of receiving ones."""

import secrets
import socket
from collections.abc import Callable

from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Message, ProtocolError, Refused, agree, unexpected
from kvxferd._daemon.peers.auth.handshake_limiter import HandshakeLimiter
from kvxferd._daemon.peers.auth.peer_socket import method_of
from kvxferd._daemon.peers.link import LinkContext
from kvxferd._daemon.peers.sending_link import SendingLink, Sends
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.deadline import Deadline
from kvxferd._wire import explain

_GREETING_SECONDS = 10.0  # or the heartbeat time, if that is more


class PeerPort:
    """A new connection says whether it opens a link or is a data connection of one."""

    def __init__(
        self, context: LinkContext, sends: Sends, describe: Callable[[str], Message]
    ) -> None:
        """`describe` answers a peer's doctor, given how that has authenticated."""
        self._context = context
        self._sends = sends
        self._describe = describe
        self._incarnation = secrets.token_hex(messages.INCARNATION_CHARS // 2)
        self._by_token: dict[str, SendingLink] = {}
        # By token. A receiver may see a data connection's end before the goodbye, and dial again.
        self._stalls: dict[str, Failure] = {}
        self._greeting: dict[Channel, Deadline] = {}
        self._greeting_seconds = max(_GREETING_SECONDS, context.heartbeat_seconds)
        self._handshakes = HandshakeLimiter(context.credentials, self._greeting_seconds, self.adopt)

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

    def _forget(self, link: SendingLink, failure: Failure) -> None:
        del self._by_token[link.token], self._sends.links[link.id]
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
        sock = channel.wire.socket
        try:
            match message:
                case messages.Hello() if messages.is_damaged(message):
                    pass
                case _ if self._handshakes.takes_over(sock, message):
                    pass
                case messages.Hello(describe=True):
                    channel.send(self._describe(method_of(sock)))
                    channel.handle({}, lambda _: self._drop(channel))  # or the caller closes it
                    return
                case messages.Hello(resume=str(token)) if token in self._stalls:
                    channel.send(messages.Goodbye(self._stalls[token]))
                case messages.Hello():
                    self._open_link(channel, message)
                    self._greeting.pop(channel).cancel()
                    return
                case messages.Presence() if link := self._link_of(message):
                    link.add_presence(channel)
                    self._greeting.pop(channel).cancel()
                    return
                case messages.Join() if link := self._link_of(message):
                    link.add_data_connection(sock)
                case messages.Join() | messages.Presence():
                    pass  # it comes too late, and would read any answer as a damaged frame
                case _:
                    raise unexpected(message)
        except OSError as error:
            logs.warning("cannot accept a connection", error=explain(error))
        except ProtocolError as error:
            logs.warning("refused a peer", peer=sockets.peer_name(sock), detail=error)
            channel.send(Refused(str(error)))
        self._drop(channel)

    def _link_of(self, message: messages.Join | messages.Presence) -> SendingLink | None:
        link = self._by_token.get(message.token)
        return link if link and link.resumptions == message.resumptions else None

    def _open_link(self, channel: Channel, hello: messages.Hello) -> None:
        version = agree(messages.PEER_VERSIONS, hello.versions)
        if hello.resume is None:
            if len(self._by_token) >= limits.PEERS_MAX:
                raise ProtocolError(f"a daemon serves {limits.PEERS_MAX} peers at most")
            token = self._incarnation + secrets.token_hex(16)
            link = SendingLink(
                self._context, self._sends, channel, hello, version, token, self._forget
            )
            self._by_token[token] = self._sends.links[link.id] = link
        elif hello.resume in self._by_token:
            self._by_token[hello.resume].reconnect(channel)
        elif hello.resume.startswith(self._incarnation):
            raise ProtocolError("the source had given the link up")
        else:
            raise ProtocolError("the source has restarted")
