"""What a transport is. native/dataplane/transport.h is its native half.

The links do all that is the same for every transport: they dial, authenticate, greet, resume and
time out. Every transport passes the tests in tests/transports.
"""

import abc
import socket
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

from kvxferd import _native
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol.framing import Message, unexpected
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.ranks.direct import DirectEnd
from kvxferd._daemon.runtime.helper import Helper

# Streams that an endpoint has yet to start, each with its link, transfer and plan.
WaitingStreams = weakref.WeakKeyDictionary[_native.Outbound, tuple[_native.Link, int, _native.Plan]]


class Abilities(NamedTuple):
    same_host_only: bool = False  # its links run over a Unix socket, and are never resumed
    one_sided: bool = False  # the receiver reads KV from the sender's memory
    encrypts: bool = False  # KV stays inside a link's TLS
    device_memory: bool = False  # it moves KV without a pass through host memory

    @property
    def needs_checksums(self) -> bool:
        """Only a checksum shows that a read over the network came too late."""
        return self.one_sided and not self.same_host_only


class Resources(NamedTuple):
    """What the daemon gives its transports."""

    config: Config  # as it was at the start
    data_plane: _native.DataPlane
    workers: _native.Workers
    heartbeat_seconds: float
    ids: Iterator[int]
    ranks: Callable[[], Iterable["LocalRank"]]


class Control(Protocol):
    """A link's control connection, for a transport that has messages of its own. It is a weak
    reference, valid until the endpoint's `close`."""

    peer: str

    def tell(self, message: Message) -> None: ...

    def tell_with(self, message: Message, fds: Sequence[int]) -> None: ...

    def take_fd(self) -> int: ...

    def break_off(self, failure: Failure) -> None: ...


class LocalRank(Protocol):
    id: int
    rank_desc: RankDescriptor
    direct: DirectEnd | None
    staged: bool
    read_only_fds: list[int]  # of a mapped cache, and of the control table

    @property
    def why_not_direct(self) -> str: ...


class Endpoint:
    """A transport's state at one end of one link. As it is, it only holds the native half."""

    def __init__(self, native: _native.Transport) -> None:
        self.native = native

    def start(
        self,
        link: _native.Link,
        rank: LocalRank,
        receiver: RankDescriptor,
        stream: _native.Outbound,
        transfer: int,
        plan: _native.Plan,
    ) -> None:
        """Starts the stream, now or when the receiver is ready for this rank's KV."""
        stream.start(link, transfer, rank.id, plan)

    def release(self, rank: LocalRank) -> None:
        """The rank has detached, and its streams are closed."""

    def hear(self, message: Message) -> None:
        """Takes a message that the link has no use for."""
        raise unexpected(message)

    def close(self) -> None:
        """The link has ended."""


class UnavailableError(Exception):
    """A transport cannot start. The text names the cause and the fix."""


class Transport(abc.ABC):
    """One for each daemon. The receiving daemon puts `offer` in its hello. If the sending one
    `accepts` that, it puts its own in the welcome, to which the receiver may have an `objection`.
    """

    title: ClassVar[str]  # its name in a sentence
    abilities: ClassVar[Abilities]

    def __init__(self, name: str, resources: Resources) -> None:
        self.name = name
        self.resources = resources
        self.offer = ""  # only the same transport on the other daemon reads it
        self.why_chosen = "both daemons have it"  # for the log
        self.frames_count_as = name  # in kvxferd_bytes_total
        self.helpers: Mapping[str, Helper] = {}  # its processes, by their label in the metrics

    # Its life.

    @staticmethod
    def why_not_automatic(config: Config) -> str | None:
        """Why `transport: auto` is to leave it off."""
        return None

    async def start(self) -> None:  # noqa: B027
        """Raises UnavailableError, and then `close` is not called."""

    def tick(self) -> None:  # noqa: B027
        """Several times in each heartbeat time."""

    async def close(self) -> None:  # noqa: B027
        """Its links have ended."""

    # The greeting.

    def accepts(self, sock: socket.socket, offer: str) -> bool:
        """Whether it carries the link that was greeted on this socket. May raise ProtocolError."""
        return sock.family != socket.AF_UNIX and self.objection(offer) is None

    def objection(self, offer: str) -> str | None:
        """Why the other daemon's offer will not do. It is empty if there was none."""
        return None if offer else f"the source has no {self.title} for this link"

    def local_address(self, offer: str) -> str:
        """If `same_host_only`: the Unix socket of the daemon that made this offer."""
        raise NotImplementedError

    # Its links. `offer` is the other daemon's.

    def route_failed(self, id: int, detail: str) -> None:  # noqa: B027
        """If `device_memory`: the data plane has turned off that route."""

    def routes(self) -> list[bool]:
        """If `device_memory`: for each pair of ranks that this daemon receives for, whether on."""
        return []

    @abc.abstractmethod
    def open_sending(self, control: Control, offer: str) -> Endpoint: ...

    @abc.abstractmethod
    def open_receiving(self, control: Control, offer: str) -> Endpoint: ...
