"""The link that a receiving daemon dials: it chooses the transport and opens the lanes."""

import asyncio
import contextlib
import os
import socket
import time
import weakref
from collections.abc import Callable

from kvxferd import _native
from kvxferd._core import limits, messages
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.receive_table import ReceiveTable
from kvxferd._core.transcript import Transcript
from kvxferd._daemon import logs, sockets
from kvxferd._daemon.auth.dialler import Dialler
from kvxferd._daemon.auth.handshake import AuthenticationError
from kvxferd._daemon.auth.peer_socket import tls_of
from kvxferd._daemon.channel import Channel
from kvxferd._daemon.node import Node
from kvxferd._daemon.peer_link import PeerLink
from kvxferd._daemon.resident import populate

_DIAL_SECONDS_MAX = 10.0
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.005, 0.2  # between two tries to resume
# A link ends when so many connections in a row have broken early, and brought no new KV.
_FRUITLESS_MAX, _EARLY_HEARTBEATS = 8, 3
_FIRST_TRIES = 3


class _DialError(Exception):
    def __init__(self, failure: Failure, final: bool = False) -> None:
        self.failure = failure
        self.final = final  # another try would end alike


class SourceLink(PeerLink):
    def __init__(
        self,
        node: Node,
        table: ReceiveTable,
        address: Address,
        forget: Callable[["SourceLink"], None],
    ) -> None:
        super().__init__(node, str(address))
        self._table = table
        self._address = address
        self._forget = forget
        self._dialler = Dialler(node.credentials)
        # What waits for the link to be established.
        self._early_messages: list[messages.Message] = []
        self._early_streams = weakref.WeakValueDictionary[int, _native.Inbound]()
        self._populating: dict[int, asyncio.Task[None]] = {}
        self._token = ""
        self._connected_at = 0.0
        self._fruitless = 0
        self._old_control: socket.socket | None = None
        self._dialling = asyncio.create_task(self._dial_in_time())

    def listen(self, id: int, stream: _native.Inbound) -> None:
        if self._native is None:
            self._early_streams[id] = stream
        else:
            stream.listen(self._native)

    def expect(self, stream: _native.Inbound, id: int, plan: _native.Plan) -> bool:
        assert self._native is not None
        return stream.add_part(self._native, id, plan)

    def tell(self, message: messages.Message) -> None:
        if self._channel is None:
            self._early_messages.append(message)
        else:
            super().tell(message)

    async def _dial_in_time(self) -> None:
        seconds = min(self._node.patience.stall_seconds, _DIAL_SECONDS_MAX)
        try:
            await asyncio.wait_for(self._dial_with_retries(), seconds)
        except asyncio.TimeoutError:
            self.break_off(Failure(Reason.UNREACHABLE, f"no answer in {seconds:g} s"))
        except (OSError, UnicodeError) as error:
            self.break_off(Failure(Reason.UNREACHABLE, _explained(error)))
        except AuthenticationError as error:
            self.break_off(Failure(Reason.PROTOCOL, str(error)))
        except _DialError as error:
            self.break_off(error.failure)

    async def _dial_with_retries(self) -> None:
        """A connection may also break, or be damaged, before there is a link to resume."""
        for _ in range(_FIRST_TRIES - 1):
            try:
                await self._dial()
                return
            except ConnectionResetError:
                pass
            except _DialError as error:
                if error.final:
                    raise
        await self._dial()

    async def _dial(self) -> None:
        config = self._node.config
        with contextlib.ExitStack() as unused:
            first = await self._dialler.dial_first(self._address)
            channel, welcome = await self._greet(first, unused)
            transport, where = "tcp", channel.wire.socket.getpeername()
            why = f"this daemon's transport is {config.transport}"
            if config.transport != "tcp":
                try:
                    channel, welcome, where = await self._move_to_local(channel, welcome, unused)
                    transport, why = "shm", "it is on this host"
                except _DialError as error:
                    why = error.failure.detail
            if transport == "tcp" and (config.transport == "shm" or not welcome.carries):
                whose = "this daemon" if config.transport == "shm" else "the source"
                detail = f"transport is shm on {whose}, but {why}"
                failure = Failure(Reason.MISMATCH, detail)
                for message in (*self._early_messages, messages.Goodbye(failure)):
                    channel.send(message)  # so that the senders hear of it too
                raise _DialError(failure, final=True)
            lanes = await self._dial_lanes(channel, where, unused)
            self._token, self._where = welcome.token, (channel.wire.socket.family, where)
            native = self._establish(channel, transport, welcome.checksums)
            unused.pop_all()
        logs.info("connected to a source", peer=self.peer, transport=transport, because=why)
        for stream in self._early_streams.values():
            stream.listen(native)
        self._join(lanes)
        for message in self._early_messages:
            self.tell(message)
        self._early_messages.clear()

    async def _dial_lanes(
        self, channel: Channel, where: object, unused: contextlib.ExitStack
    ) -> list[socket.socket]:
        family = channel.wire.socket.family
        lanes = [
            unused.enter_context(await self._dialler.dial(family, where))
            for _ in range(self._node.config.connections_per_peer)
        ]
        if channel.closed:
            raise _DialError(Failure(Reason.PEER_LOST, "the connection was closed"))
        return lanes

    def _join(self, lanes: list[socket.socket]) -> None:
        assert self._native is not None
        self._connected_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            for lane in list(map(stack.enter_context, lanes)):
                with contextlib.suppress(OSError):  # the native lane finds it broken
                    lane.send(messages.encode(messages.Join(self._token)), socket.MSG_NOSIGNAL)
                self._native.add_receive_lane(self._node.workers, lane.fileno(), tls_of(lane))

    def _on_broken(self, failure: Failure) -> None:
        assert self._native is not None
        assert self._channel is not None
        early = (
            time.monotonic() < self._connected_at + _EARLY_HEARTBEATS * self._node.heartbeat_seconds
        )
        fruitless = early and self._native.moved_at() < self._connected_at
        self._fruitless = self._fruitless + 1 if fruitless else 0
        if self._fruitless == _FRUITLESS_MAX:
            self.break_off(failure)
            return
        logs.debug("resuming a link", peer=self.peer, detail=failure.detail)
        self._let_go_of_old_control()
        # It stays open for now: the source would take its end for the end of this daemon.
        self._old_control = self._channel.set_aside()
        self._interrupt(failure, self._node.heartbeat_seconds)
        self._dialling = asyncio.create_task(self._keep_redialling(failure))

    async def _keep_redialling(self, cause: Failure) -> None:
        """Until the link is given up, which cancels this."""
        pause = _PAUSE_SECONDS_MIN
        while True:
            try:
                await self._redial()
                return
            except ConnectionRefusedError:
                self.break_off(Failure(Reason.PEER_LOST, f"it is gone: {cause.detail}"))
                return
            except _DialError as error:
                if error.final:
                    self.break_off(Failure(Reason.PEER_LOST, error.failure.detail))
                    return
            except (OSError, AuthenticationError):
                pass
            await asyncio.sleep(pause)
            pause = min(2 * pause, _PAUSE_SECONDS_MAX)

    async def _redial(self) -> None:
        assert self._transcript is not None
        with contextlib.ExitStack() as unused:
            first = await self._dialler.dial(*self._where)
            channel, welcome = await self._greet(first, unused, self._token)
            if welcome.token != self._token:
                raise _DialError(Failure(Reason.PEER_LOST, "the source has restarted"), final=True)
            lanes = await self._dial_lanes(channel, self._where[1], unused)
            unused.pop_all()
        self._use(channel)
        channel.send(self._transcript.report())
        try:
            self._join(lanes)
        except OSError as error:  # out of descriptors
            raise _DialError(Failure(Reason.PEER_LOST, str(error)), final=True) from None

    def _resume(self, transcript: Transcript, unheard: list[messages.Message]) -> None:
        assert self._native is not None
        assert self._channel is not None
        for message in unheard:
            self._channel.send(message)
        self._let_go_of_old_control()
        self._node.metrics.resumptions.inc()
        logs.info("resumed a link", peer=self.peer)
        step = limits.GAPS_PER_MESSAGE_MAX
        for transfer, stream, attempt, gaps in self._native.find_gaps():
            for at in range(0, len(gaps) or 1, step):
                self.tell(messages.Missing(transfer, stream, attempt, gaps[at : at + step]))

    def _let_go_of_old_control(self) -> None:
        if self._old_control is not None:
            self._old_control.close()
            self._old_control = None

    async def _move_to_local(
        self, remote: Channel, welcome: messages.Welcome, unused: contextlib.ExitStack
    ) -> tuple[Channel, messages.Welcome, str]:
        """The socket's name is random and abstract, so reaching it proves that we share a host."""
        if welcome.local_socket is None:
            raise _DialError(Failure(Reason.MISMATCH, "the source's transport is tcp"))
        where = f"\0{sockets.LOCAL_PREFIX}{welcome.local_socket}"
        try:
            sock = await self._dialler.dial(socket.AF_UNIX, where)
        except AuthenticationError as error:
            raise _DialError(Failure(Reason.PROTOCOL, f"on its local socket, {error}")) from None
        except OSError:
            detail = "the source is on another host or in another network namespace"
            raise _DialError(Failure(Reason.MISMATCH, detail)) from None
        channel, local = await self._greet(sock, unused)
        # Anyone on this host can bind that name, but only the source knows how its tokens start.
        incarnation = welcome.token[: messages.INCARNATION_CHARS]
        if welcome.version >= 3 and not local.token.startswith(incarnation):
            channel.close()
            raise _DialError(Failure(Reason.MISMATCH, "its local socket is another program's"))
        remote.close()
        return channel, local, where

    async def _greet(
        self, sock: socket.socket, unused: contextlib.ExitStack, resume: str | None = None
    ) -> tuple[Channel, messages.Welcome]:
        reply: asyncio.Future[messages.Message | Failure] = asyncio.Future()

        def answer(outcome: messages.Message | Failure) -> None:
            if reply.done() or not isinstance(outcome, messages.Welcome):
                channel.close()
            if not reply.done():
                reply.set_result(outcome)

        channel = Channel(sock, messages.FROM_SENDER, answer, answer)
        unused.callback(channel.close)
        hello = messages.Hello(messages.PEER_VERSIONS, self._node.config.checksums, resume=resume)
        channel.send(messages.sealed(hello))
        match await reply:
            case messages.Welcome() as welcome if messages.is_damaged(welcome):
                raise _DialError(Failure(Reason.CHECKSUM, "its greeting was damaged on its way"))
            case messages.Welcome() as welcome if welcome.version in messages.PEER_VERSIONS:
                channel.version = welcome.version
                if welcome.version >= 3:
                    channel.wire.add_checksums()
                return channel, welcome
            case messages.Refused(detail):
                raise _DialError(Failure(Reason.PROTOCOL, detail), final=True)
            case Failure(reason, detail):
                raise _DialError(Failure(reason, f"{detail}; is that a kvxferd's `listen` port?"))
        raise _DialError(Failure(Reason.PROTOCOL, "it did not answer as a kvxferd daemon does"))

    def _on_message(self, message: messages.Message) -> None:
        assert self._native is not None
        match message:
            case messages.Fail(transfer, failure):
                self._table.refused(self.id, transfer, failure)
            case messages.Offer(transfer, offer, party):
                self._table.offered(self.id, transfer, offer, messages.unpack_party(bytes(party)))
            case messages.Share(share) if self.transport == "shm":
                self._map_share(share)
            case messages.Unshare(share) if share in self._populating:
                self._populating.pop(share).cancel()
                self._native.drop_share(share)
            case _:
                raise messages.unexpected(message)

    def _map_share(self, id: int) -> None:
        assert self._native is not None
        assert self._channel is not None
        with contextlib.ExitStack() as fds:
            fds.callback(os.close, pool_fd := self._channel.wire.take_fd())
            fds.callback(os.close, board_fd := self._channel.wire.take_fd())
            share = _native.Share(pool_fd, board_fd)
        self._native.add_share(id, share)
        self._populating[id] = asyncio.create_task(populate(share))
        self._channel.send(messages.Shared(id))

    def _on_lost(self, failure: Failure) -> None:
        for task in (self._dialling, *self._populating.values()):
            if task is not asyncio.current_task():
                task.cancel()
        self._let_go_of_old_control()
        self._table.link_lost(self.id, failure)
        self._forget(self)

    def _is_needed(self) -> bool:
        return self._table.depends_on(self.id)


def _explained(error: Exception) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused; is `kvxferd serve` running there?"
    return str(error)
