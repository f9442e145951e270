"""Both ends of the exchange that authenticates one connection. docs/protocol.md is the reference.

The ends take turns, so nothing that follows the exchange is ever read along with it.
"""

import asyncio
import contextlib
import secrets
import socket
from typing import TypeVar

from kvxferd import _native
from kvxferd._core.protocol import authentication as auth
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Message, ProtocolError, Refused, unexpected
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.peers.auth.peer_socket import PeerSocket
from kvxferd._wire import Wire, encode

M = TypeVar("M", bound=Message)


class AuthenticationError(Exception):
    def __init__(self, cause: object) -> None:
        super().__init__(f"authentication failed: {cause}")


class NoMethodError(AuthenticationError):
    """The other daemon has none of this one's methods."""


class _RefusedError(ProtocolError):
    pass


class Handshake:
    def __init__(self, sock: PeerSocket, credentials: Credentials) -> None:
        self._socket = sock
        self._credentials = credentials
        self._local = sock.family == socket.AF_UNIX
        self._wire = Wire(sock, auth.GRAMMAR)

    async def dial(self, offered: tuple[str, ...]) -> None:
        try:
            challenge = await self._offer(offered)
            if challenge.method == auth.TLS:
                await self._dial_tls()
            else:
                await self._dial_secret(offered, challenge.nonce)
        except (EOFError, ConnectionResetError) as error:  # a source that refuses us says so
            raise ConnectionResetError(f"{error}, while authenticating") from None
        except (ProtocolError, OSError) as error:
            raise AuthenticationError(error) from None
        finally:
            self._wire.close_fds()
        self._socket.method = challenge.method

    async def accept(self, offered: tuple[str, ...], method: str) -> None:
        nonce = secrets.token_bytes(auth.NONCE_BYTES)
        try:
            self._say(auth.Challenge(method, nonce))
            if method == auth.TLS:
                await self._accept_tls()
            else:
                await self._accept_secret(offered, nonce)
        except (ProtocolError, EOFError, OSError) as error:
            raise AuthenticationError(error) from None
        finally:
            self._wire.close_fds()
        self._socket.method = method

    async def _offer(self, offered: tuple[str, ...]) -> auth.Challenge:
        self._say(messages.Hello(messages.PEER_VERSIONS, checksums=True, authentication=offered))
        try:
            challenge = await self._hear(auth.Challenge)
        except _RefusedError as refusal:
            raise NoMethodError(
                f"this daemon asks for {' or '.join(offered)}, which the source lacks: {refusal}"
            ) from None
        if challenge.method not in offered:
            raise ProtocolError("the source chose a method that was not offered")
        return challenge

    async def _dial_secret(self, offered: tuple[str, ...], challenge: bytes) -> None:
        assert self._credentials.secrets is not None
        ours, nonce = self._credentials.secrets.value, secrets.token_bytes(auth.NONCE_BYTES)
        exchange = auth.Exchange(offered, self._local, challenge, nonce)
        self._say(auth.Response(nonce, [exchange.proof(secret, "receiver") for secret in ours]))
        answer = await self._hear(auth.Proof)
        if exchange.secret_behind([answer.proof], "sender", ours) is None:
            raise ProtocolError("the source does not know the secret")

    async def _accept_secret(self, offered: tuple[str, ...], challenge: bytes) -> None:
        """The caller proves itself first, so a stranger gets nothing to test guesses against."""
        assert self._credentials.secrets is not None
        response = await self._hear(auth.Response)
        exchange = auth.Exchange(offered, self._local, challenge, response.nonce)
        ours = self._credentials.secrets.value
        secret = exchange.secret_behind(response.proofs, "receiver", ours)
        if secret is None:
            self._say(Refused(problem := "the two daemons have no secret in common"))
            raise ProtocolError(problem)
        self._say(auth.Proof(exchange.proof(secret, "sender")))

    async def _dial_tls(self) -> None:
        await self._start_tls(accepts=False)
        self._say(auth.Secured(self._local))
        self._settle_tls(await self._hear(auth.Secured))

    async def _accept_tls(self) -> None:
        await self._start_tls(accepts=True)
        theirs = await self._hear(auth.Secured)
        self._say(auth.Secured(self._local))
        self._settle_tls(theirs)

    async def _start_tls(self, accepts: bool) -> None:
        assert self._credentials.tls is not None
        session = _native.TlsSession(self._credentials.tls.value, accepts)
        while (awaits := session.handshake(self._socket.fileno())) != _native.Awaits.NOTHING:
            await self._until_ready(writable=awaits == _native.Awaits.WRITABLE)
        self._socket.tls = session
        # Whatever came in the clear must not pass for something that came through TLS.
        self._wire.close_fds()
        self._wire = Wire(self._socket, auth.GRAMMAR)

    def _settle_tls(self, theirs: auth.Secured) -> None:
        """A local connection goes on in the clear, since it passes descriptors. So both ends must
        see it as local, or one that relayed the handshake from TCP could take over."""
        if theirs.local != self._local:
            raise ProtocolError("the connection is relayed between TCP and a local socket")
        if self._local:
            self._socket.tls = None

    def _say(self, message: Message) -> None:
        """A new socket always has room. If it is broken, reading finds out, and may learn why."""
        with contextlib.suppress(OSError):
            self._socket.send(encode(message), socket.MSG_NOSIGNAL)

    async def _hear(self, kind: type[M]) -> M:
        while (message := next(self._wire.messages(), None)) is None:
            if not self._wire.read():
                await self._until_ready(writable=False)
        if isinstance(message, Refused):
            raise _RefusedError(message.detail)
        if not isinstance(message, kind):
            raise unexpected(message)
        return message

    async def _until_ready(self, writable: bool) -> None:
        loop, fd, ready = asyncio.get_running_loop(), self._socket.fileno(), asyncio.Event()
        (loop.add_writer if writable else loop.add_reader)(fd, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writable else loop.remove_reader)(fd)
