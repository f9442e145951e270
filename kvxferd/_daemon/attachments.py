"""The ranks on this node, one connection to the Unix socket each."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Hashable, Iterator

from kvxferd import _native
from kvxferd._core import limits, messages
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.plan import arrange
from kvxferd._daemon import logs, signal_sources, sockets
from kvxferd._daemon.channel import Channel
from kvxferd._daemon.node import Node, Resident, populate
from kvxferd._daemon.queue_keys import queue_key, shown
from kvxferd._daemon.receives import Receives
from kvxferd._daemon.sends import Sends


class Attachments:
    def __init__(self, node: Node, sends: Sends, receives: Receives, address: str) -> None:
        self.node = node
        self.sends = sends
        self.receives = receives
        self.address = address
        self.all: set[Attachment] = set()
        self._claims: dict[Hashable, Attachment] = {}

    def adopt(self, sock: socket.socket) -> None:
        self.all.add(Attachment(self, sock))

    @contextlib.contextmanager
    def claim(self, thing: Hashable, claimant: "Attachment", problem: str) -> Iterator[None]:
        """Holds a rank, a queue or a counter for one attachment."""
        if thing in self._claims:
            self._claims[thing].catch_up()  # the holder may have died a moment ago
        if thing in self._claims:
            raise ValueError(problem.replace("{holder}", self._claims[thing].title))
        self._claims[thing] = claimant
        try:
            yield
        finally:
            del self._claims[thing]


class Attachment:
    def __init__(self, house: Attachments, sock: socket.socket) -> None:
        self.title = "a rank that has not attached"
        self.source: signal_sources.SignalSource | None = None
        self.steps = _native.Steps(house.node.hub)
        self.hello: messages.Attach | None = None
        self._house = house
        self._node, self._sends, self._receives = house.node, house.sends, house.receives
        self._resident: Resident | None = None
        self._held = contextlib.ExitStack()
        self._channel = Channel(sock, messages.FROM_CLIENT, self._attach, self._lost)

    def catch_up(self) -> None:
        self._channel.catch_up()

    def close(self, failure: Failure) -> None:
        """Fences before it closes the socket: the client takes the close as that promise."""
        if resident := self._resident:
            self._resident = None
            self._sends.detach(resident, failure)
            self._receives.detach(resident, failure)
        self._held.close()
        self._channel.close()
        self._house.all.discard(self)
        if self.hello is not None:
            logs.info("rank detached", rank=self.title)

    def _lost(self, failure: Failure) -> None:
        if failure.reason is not Reason.PEER_LOST:
            logs.warning("dropping a client", rank=self.title, detail=failure.detail)
            self._channel.send(messages.Refused(failure.detail))
        self.close(Failure(Reason.ENGINE_LOST, f"{self.title} is gone"))

    def _attach(self, hello: messages.Message) -> None:
        if not isinstance(hello, messages.Attach):
            raise messages.unexpected(hello)
        version = messages.agree(messages.CLIENT_VERSIONS, hello.versions)
        if len(self._house.all) > limits.ENGINE_CONNECTIONS_MAX:
            raise messages.ProtocolError(f"a daemon serves {limits.ENGINE_CONNECTIONS_MAX} ranks")
        rank = hello.rank
        self.title = (
            f"rank tp={rank.tp} pp={rank.pp} dp={rank.dp} of {hello.model!r} ({hello.name!r})"
        )
        # Random, so that a barrier left in a keyed queue never passes for a later attachment's.
        attachment = 1 + secrets.randbits(46)
        try:
            self._claim(
                (hello.model, hello.name, rank.tp, rank.pp, rank.dp),
                "{holder} is taken; give a second engine of this model another name",
            )
            self._board_fd = self._take_fd()
            self._board = _native.Board(self._board_fd)
            self.source = self._listen(hello, attachment)
        except (ValueError, OSError) as error:
            logs.warning("refused a rank", rank=self.title, detail=error)
            self._channel.send(messages.Refused(str(error), isinstance(error, ValueError)))
            self.close(Failure(Reason.ENGINE_LOST, "refused"))
            return
        self.hello, key = hello, self.source.key
        stall_seconds = self._node.patience.stall_seconds
        self._channel.on_message = self._serve
        self._channel.send(
            messages.Attached(version, attachment, self._house.address, key, stall_seconds)
        )
        queue = {} if key is None else {"queue_key": shown(key)}
        logs.info("rank attached", rank=self.title, signals=hello.signals, **queue)

    def _listen(self, hello: messages.Attach, attachment: int) -> signal_sources.SignalSource:
        source: signal_sources.SignalSource
        if hello.signals == "client":
            uid = sockets.peer_uid(self._channel.wire.socket)
            source = signal_sources.OwnQueue(self.steps, self._board, uid)
        elif hello.signals == "external":
            key = queue_key(self._node.config.queue, hello.rank, hello.queue_key)
            self._claim(
                key,
                f"queue key {shown(key)} collides with that of {{holder}}; "
                f"give one of them another with queue_key or queue.keys",
            )
            source = signal_sources.KeyedQueue(self.steps, self._board, key, attachment)
        else:
            step_fd, layer_fd = self._take_fd(), self._take_fd()
            status = os.fstat(step_fd)
            self._claim(
                (status.st_dev, status.st_ino),
                "these counters collide with those of {holder}; give another counter_suffix",
            )
            source = signal_sources.Counters(self.steps, step_fd, layer_fd)
        self._held.callback(source.close)
        return source

    def _serve(self, message: messages.Message) -> None:
        if isinstance(message, messages.Ping):
            self._channel.send(messages.Pong())
        elif self._resident is not None:
            self._serve_resident(self._resident, message)
        elif isinstance(message, messages.Map):
            self._map(message)
        else:
            raise messages.unexpected(message)

    def _map(self, call: messages.Map) -> None:
        party, hello, pool_fd = call.party, self.hello, self._channel.wire.take_fd()
        assert hello is not None
        try:
            if (party.model, party.name, party.rank) != (hello.model, hello.name, hello.rank):
                raise messages.ProtocolError("the pool is that of another rank")
            sites, size = arrange(party.layout, party.rank, party.layer_count, call.blocks)
            if size > os.fstat(pool_fd).st_size:
                raise messages.ProtocolError("the pool's memory is smaller than its layout")
            pool = _native.Pool(pool_fd, self._board, call.blocks, sites)
            read_only = [self._reopen_read_only(fd) for fd in (pool_fd, self._board_fd)]
        except OSError as error:
            self._channel.send(messages.Refused(f"the daemon cannot map the pool: {error}"))
            return
        finally:
            os.close(pool_fd)
        self._held.callback(asyncio.create_task(populate(pool)).cancel)
        self._resident = Resident(next(self._node.ids), party, pool, read_only, self._channel.send)
        self._sends.table.attach(party)
        self._channel.send(messages.Mapped())

    def _serve_resident(self, resident: Resident, message: messages.Message) -> None:
        assert self.source is not None
        ids = resident.transfers
        match message:
            case messages.StepBegin():
                held = self._sends.holdings
                bindings = [
                    (held[id].stream, tokens)
                    for handle, tokens in message.reaches
                    if (id := ids.get(handle, 0)) in held
                ]
                party = resident.party
                run, chunks = message.run or 0, message.chunks
                self.steps.declare(message.step, party.layer_count, bindings, run, chunks)
                self.source.begin(message, party.first_layer)
            case messages.StepEnd(step):
                self.steps.end(step)
                self.source.end(step)
            case messages.Send(handle) if handle not in ids:
                self._sends.open(resident, message)
            case messages.Receive(handle) if handle not in ids:
                self._receives.open(resident, message)
            case messages.Extend(handle, blocks):
                self._sends.extend(ids.get(handle, 0), blocks)
            case messages.Restart(handle, ticket):
                self._sends.restart(ids.get(handle, 0), ticket)
            case messages.Cancel(handle, failure):
                id = ids.get(handle, 0)
                self._sends.cancel(id, failure)
                self._receives.table.settle(id, failure)
            case _:
                raise messages.unexpected(message)

    def _claim(self, thing: Hashable, problem: str) -> None:
        self._held.enter_context(self._house.claim(thing, self, problem))

    def _take_fd(self) -> int:
        fd = self._channel.wire.take_fd()
        self._held.callback(os.close, fd)
        return fd

    def _reopen_read_only(self, fd: int) -> int:
        copy = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_CLOEXEC)
        self._held.callback(os.close, copy)
        return copy
