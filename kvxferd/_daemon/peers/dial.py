"""Dials the connections of a link to one source, greets it, and agrees on the transport."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Message, Refused
from kvxferd._daemon.peers.auth.dialler import Dialler
from kvxferd._daemon.peers.auth.handshake import AuthenticationError
from kvxferd._daemon.peers.link import LinkContext
from kvxferd._daemon.runtime import sockets
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._daemon.runtime.deadline import within
from kvxferd._wire import explain

_DIAL_SECONDS = 10.0  # but no less than the heartbeat time, and no more than the stall timeout
_FIRST_TRIES = 3
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.005, 0.2  # between two tries
_STEP_SECONDS = 1.0  # for a step of a try to resume, at first; each that runs out doubles it


class DialError(Exception):
    def __init__(self, reason: Reason, detail: str, final: bool = False) -> None:
        self.failure = Failure(reason, detail)
        self.final = final  # another try would end alike


class Connections(NamedTuple):
    """The data connections have yet to join."""

    channel: Channel
    welcome: messages.Welcome
    data_connections: list[socket.socket]
    presence: socket.socket | None

    def close(self) -> None:
        self.channel.close()
        for sock in filter(None, (*self.data_connections, self.presence)):
            sock.close()


def _close(sock: socket.socket) -> None:
    sock.close()


class SourceDial:
    """Both ways to dial raise only DialError."""

    def __init__(self, context: LinkContext, address: Address) -> None:
        self.transport = context.transports.common
        self.why = ""  # that transport was chosen
        self.offer = ""  # the source's, for that transport
        self.obstacle = ""  # why the latest try to resume did not even connect
        self._context = context
        self._address = address
        self._dialler = Dialler(context.credentials)
        self._abandoned = False

    def abandon(self) -> None:
        """Call beside cancelling a dial: a step that runs out just then swallows that."""
        self._abandoned = True

    async def first(self, pulls: list[Message]) -> Connections:
        """If no transport suits both ends, the source is told of `pulls`, and that they fail."""
        seconds = min(self._context.stall_seconds, _DIAL_SECONDS)
        seconds = max(seconds, self._context.heartbeat_seconds)
        try:
            return await within(seconds, self._try_first_again(pulls), Connections.close)
        except asyncio.TimeoutError:
            raise DialError(Reason.UNREACHABLE, f"no answer in {seconds:g} s") from None
        except ConnectionRefusedError:
            detail = "the connection was refused; is `kvxferd serve` running there?"
            raise DialError(Reason.UNREACHABLE, detail) from None
        except OSError as error:
            raise DialError(Reason.UNREACHABLE, explain(error)) from None
        except UnicodeError as error:
            raise DialError(Reason.UNREACHABLE, str(error)) from None
        except AuthenticationError as error:
            raise DialError(Reason.PROTOCOL, str(error)) from None

    async def again(self, token: str) -> Connections:
        """Tries until the source is known to be gone, or the caller cancels it."""
        pause, seconds = _PAUSE_SECONDS_MIN, min(self._context.heartbeat_seconds / 3, _STEP_SECONDS)
        while not self._abandoned:
            try:
                return await self._try_to_resume(token, seconds)
            except asyncio.TimeoutError:
                seconds = min(2 * seconds, self._context.heartbeat_seconds)
            except ConnectionRefusedError:
                raise DialError(Reason.PEER_LOST, "it is gone") from None
            except DialError as error:
                if error.final and error.failure.reason is Reason.STALLED:
                    raise
                if error.final:
                    raise DialError(Reason.PEER_LOST, error.failure.detail) from None
            except (OSError, AuthenticationError):
                pass
            await asyncio.sleep(pause)
            pause = min(2 * pause, _PAUSE_SECONDS_MAX)
        raise DialError(Reason.PEER_LOST, "the link has ended")

    async def _try_first_again(self, pulls: list[Message]) -> Connections:
        """A connection may also break, or be damaged, before there is a link to resume."""
        for _ in range(_FIRST_TRIES - 1):
            try:
                return await self._try_first(pulls)
            except (ConnectionResetError, BrokenPipeError):
                pass
            except DialError as error:
                if error.final:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS_MIN)
        return await self._try_first(pulls)

    async def _try_first(self, pulls: list[Message]) -> Connections:
        with contextlib.ExitStack() as unused:
            first = await self._dialler.dial_first(self._address)
            channel, welcome = await self._greet(first, unused)
            self._where: tuple[int, Any] = first.family, first.getpeername()
            channel, welcome = await self._choose(channel, welcome, unused)
            if detail := self._mismatch(welcome):
                for message in (*pulls, messages.Goodbye(Failure(Reason.MISMATCH, detail))):
                    channel.send(message)
                raise DialError(Reason.MISMATCH, detail, final=True)
            connections = await self._dial_rest(channel, welcome, unused, self._dial_another)
            unused.pop_all()
        return connections

    async def _choose(
        self, channel: Channel, welcome: messages.Welcome, unused: contextlib.ExitStack
    ) -> tuple[Channel, messages.Welcome]:
        """The best transport that both ends have."""
        transports, offers, reasons = self._context.transports, messages.offers_in(welcome), []
        for transport in transports.preferred:
            offer = offers.get(transport.name, "")
            if objection := transport.objection(offer):
                if offer and not transport.abilities.same_host_only:  # the source has settled on it
                    raise DialError(Reason.MISMATCH, objection, final=True)
                transports.note_refusal(transport, str(self._address), objection)
                reasons.append(objection)
                continue
            if transport.abilities.needs_checksums and not welcome.checksums:
                raise DialError(Reason.PROTOCOL, f"{transport.title} needs checksums", final=True)
            if transport.abilities.same_host_only:
                address = transport.local_address(offer)
                try:
                    channel, welcome = await self._move_to_local(address, channel, welcome, unused)
                except DialError as error:
                    reasons.append(error.failure.detail)
                    continue
            self.transport, self.why, self.offer = transport, transport.why_chosen, offer
            return channel, welcome
        reasons += transports.why_off
        self.transport, self.offer = transports.common, ""
        self.why = ", and ".join(reasons) or f"this daemon's transport is {transports.wanted}"
        return channel, welcome

    def _mismatch(self, welcome: messages.Welcome) -> str | None:
        transports = self._context.transports
        if not transports.allows(self.transport.name):
            return f"transport is {transports.wanted} on this daemon, but {self.why}"
        if welcome.carries:
            return None
        return f"transport is {messages.required_transport(welcome)} on the source, but {self.why}"

    async def _try_to_resume(self, token: str, seconds: float) -> Connections:
        """Each step may take that long: damage to a length leaves a greeting unanswered."""
        with contextlib.ExitStack() as unused:
            reached = unused.enter_context(await self._reach(seconds))
            first = await within(seconds, self._dialler.authenticate(reached), _close)
            # The source would take the close of a failed try for the end of this daemon.
            sockets.reset_on_close(unused.enter_context(first), True)
            channel, welcome = await within(seconds, self._greet(first, unused, token))
            if welcome.token != token:
                raise DialError(Reason.PEER_LOST, "the source has restarted", final=True)
            connections = await self._dial_rest(
                channel, welcome, unused, lambda: within(seconds, self._dial_another(), _close)
            )
            sockets.reset_on_close(first, False)
            unused.pop_all()
        return connections

    async def _reach(self, seconds: float) -> socket.socket:
        try:
            sock = await within(seconds, sockets.dial(*self._where), _close)
        except asyncio.TimeoutError:
            self.obstacle = "its host does not answer"
            raise
        except OSError as error:
            self.obstacle = "" if isinstance(error, ConnectionRefusedError) else explain(error)
            raise
        self.obstacle = ""
        return sock

    async def _dial_another(self) -> socket.socket:
        return await self._dialler.authenticate(await sockets.dial(*self._where))

    async def _dial_rest(
        self,
        channel: Channel,
        welcome: messages.Welcome,
        unused: contextlib.ExitStack,
        dial: Callable[[], Awaitable[socket.socket]],
    ) -> Connections:
        count = self._context.connections_per_peer()
        data_connections = [unused.enter_context(await dial()) for _ in range(count)]
        presence = unused.enter_context(await dial()) if welcome.takes_presence else None
        if channel.closed or self._abandoned:
            raise DialError(Reason.PEER_LOST, "the connection was closed")
        return Connections(channel, welcome, data_connections, presence)

    async def _move_to_local(
        self, address: str, remote: Channel, welcome: messages.Welcome, unused: contextlib.ExitStack
    ) -> tuple[Channel, messages.Welcome]:
        """Greets the source again on its Unix socket, and then closes the first connection."""
        where = socket.AF_UNIX, address
        try:
            sock = await self._dialler.authenticate(await sockets.dial(*where))
        except AuthenticationError as error:
            raise DialError(Reason.PROTOCOL, f"on its local socket, {error}") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            detail = "the source is on another host or in another network namespace"
            raise DialError(Reason.MISMATCH, detail) from None
        channel, local = await self._greet(sock, unused)
        # Anyone on this host can bind that name, but only the source knows how its tokens start.
        incarnation = welcome.token[: messages.INCARNATION_CHARS]
        if not local.token.startswith(incarnation):
            channel.close()
            raise DialError(Reason.MISMATCH, "its local socket is another program's")
        remote.close()
        self._where = where
        return channel, local

    async def _greet(
        self, sock: socket.socket, unused: contextlib.ExitStack, resume: str | None = None
    ) -> tuple[Channel, messages.Welcome]:
        reply: asyncio.Future[Message | Failure] = asyncio.Future()

        def answer(outcome: Message | Failure) -> None:
            if reply.done() or not isinstance(outcome, messages.Welcome):
                channel.close()
            if not reply.done():
                reply.set_result(outcome)

        channel = Channel(sock, messages.FROM_SENDER, answer, answer)
        unused.callback(channel.close)
        hello = messages.Hello(
            messages.PEER_VERSIONS, self._context.config().checksums, resume=resume
        )
        channel.send(messages.sealed(hello, self._context.transports.offers()))
        match await reply:
            case messages.Welcome() as welcome if messages.is_damaged(welcome):
                raise DialError(Reason.CHECKSUM, "its greeting was damaged on its way")
            case messages.Welcome() as welcome if welcome.version in messages.PEER_VERSIONS:
                channel.wire.add_checksums()
                return channel, welcome
            case messages.Welcome(version):
                ours = list(messages.PEER_VERSIONS)
                detail = f"it chose protocol version {version}, and this daemon speaks {ours}"
                raise DialError(Reason.PROTOCOL, detail, final=True)
            case Refused(detail):
                raise DialError(Reason.PROTOCOL, detail, final=True)
            case messages.Goodbye(Failure(Reason.STALLED, detail)):
                raise DialError(Reason.STALLED, detail, final=True)
            case Failure(reason, detail):
                raise DialError(reason, f"{detail}; is that a kvxferd's `listen` port?")
        raise DialError(Reason.PROTOCOL, "it did not answer as a kvxferd daemon does")
