"""The sender shares each mapped cache once, read-only. Its frames then only point into that."""

import asyncio
import contextlib
import os
import secrets
import socket

from kvxferd import _native
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Message, ProtocolError
from kvxferd._daemon.runtime import sockets
from kvxferd._daemon.runtime.tasks import populate, watched
from kvxferd._daemon.transports.base import (
    Abilities,
    Control,
    Endpoint,
    LocalRank,
    Resources,
    Transport,
    WaitingStreams,
)
from kvxferd._wire import explain


class ShmTransport(Transport):
    title = "shared memory"
    abilities = Abilities(same_host_only=True, one_sided=True)

    def __init__(self, name: str, resources: Resources) -> None:
        super().__init__(name, resources)
        self.offer = secrets.token_hex(16)
        self.why_chosen = "it is on this host"

    def accepts(self, sock: socket.socket, offer: str) -> bool:
        if sock.family != socket.AF_UNIX:
            return False
        # A peer sees the whole cache, so this is for those who could read it anyway.
        if sockets.peer_uid(sock) not in (0, os.geteuid()):
            raise ProtocolError("the two daemons run as different users")
        return True

    def objection(self, offer: str) -> str | None:
        return None if offer else "the source's transport is not shm or auto"

    def local_address(self, offer: str) -> str:
        """The name is random and abstract, so reaching it proves that two daemons share a host."""
        return f"\0kvxferd-peer-{offer}"

    def open_sending(self, control: Control, offer: str) -> Endpoint:
        return _Sending(_native.ShmTransport(), control)

    def open_receiving(self, control: Control, offer: str) -> Endpoint:
        return _Receiving(_native.ShmTransport(), control)


class _Sending(Endpoint):
    def __init__(self, native: _native.ShmTransport, control: Control) -> None:
        super().__init__(native)
        self._control = control
        # By rank: None once the peer has mapped its cache, and until then the streams that wait.
        self._shares: dict[int, WaitingStreams | None] = {}

    def start(
        self,
        link: _native.Link,
        rank: LocalRank,
        receiver: RankDescriptor,
        stream: _native.Outbound,
        transfer: int,
        plan: _native.Plan,
    ) -> None:
        if rank.staged:
            stream.start(link, transfer, 0, plan)  # with no cache to share, frames hold the KV
            return
        if rank.id not in self._shares:
            self._share(rank)
        if (waiting := self._shares[rank.id]) is None:
            stream.start(link, transfer, rank.id, plan)
        else:
            waiting[stream] = link, transfer, plan

    def release(self, rank: LocalRank) -> None:
        if rank.id in self._shares:
            del self._shares[rank.id]
            self._control.tell(messages.Unshare(rank.id))

    def hear(self, message: Message) -> None:
        if not isinstance(message, messages.Shared):
            super().hear(message)
        elif (waiting := self._shares.get(message.share)) is not None:
            self._shares[message.share] = None
            for stream, (link, transfer, plan) in waiting.items():
                stream.start(link, transfer, message.share, plan)

    def _share(self, rank: LocalRank) -> None:
        self._shares[rank.id] = WaitingStreams()
        try:
            self._control.tell_with(messages.Share(rank.id), rank.read_only_fds)
        except OSError as error:  # later, since the table that asked must not be called back
            failure = Failure(Reason.PEER_LOST, explain(error))
            asyncio.get_running_loop().call_soon(self._control.break_off, failure)


class _Receiving(Endpoint):
    native: _native.ShmTransport

    def __init__(self, native: _native.ShmTransport, control: Control) -> None:
        super().__init__(native)
        self._control = control
        self._populating: dict[int, asyncio.Task[None]] = {}  # for each share

    def hear(self, message: Message) -> None:
        match message:
            case messages.Share(id):
                self._map(id)
            case messages.Unshare(id) if id in self._populating:
                self._unmap(id)
            case _:
                super().hear(message)

    def close(self) -> None:
        for id in list(self._populating):
            self._unmap(id)

    def _map(self, id: int) -> None:
        with contextlib.ExitStack() as fds:
            fds.callback(os.close, cache_fd := self._control.take_fd())
            fds.callback(os.close, table_fd := self._control.take_fd())
            share = _native.Share(cache_fd, table_fd)
        self.native.add_share(id, share)
        self._populating[id] = watched(populate(share))
        self._control.tell(messages.Shared(id))

    def _unmap(self, id: int) -> None:
        self._populating.pop(id).cancel()
        self.native.drop_share(id)
