"""The control messages and their framing. docs/protocol.md is the reference for both.

A message is a little-endian uint32 length and that much JSON. Between daemons of version 3, two
checksums follow the length once they have greeted each other.

Readers ignore fields that they do not know, so a version may gain optional fields; anything else
takes a new version.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout.descriptor_cache import DescriptorCache
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor

CLIENT_VERSIONS = (1, 2, 3, 4)  # also cover the shared memories and our own queue messages
OPERATOR_VERSIONS = (1, 2, 3)
PEER_VERSIONS = (
    1,
    2,
    3,
)  # also cover the frames, and the control table as a peer on this host reads it

INCARNATION_CHARS = 16  # at the start of a token; the same in all of one run of a daemon

Int32 = Annotated[int, Meta(ge=0, le=limits.INT32_MAX)]
Serial = Annotated[int, Meta(ge=1, lt=1 << 47)]
Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_BYTES_MAX)]
Tag = Annotated[bytes, Meta(max_length=limits.TAG_BYTES_MAX)]
Inputs = Annotated[
    dict[Annotated[str, Meta(max_length=limits.LABEL_CHARS_MAX)], Tag],
    Meta(max_length=limits.INPUTS_MAX),
]
Seconds = Annotated[float, Meta(ge=0, le=limits.TIMEOUT_SECONDS_MAX)]
Table = Annotated[list[Int32], Meta(max_length=limits.TABLE_BLOCKS_MAX)]
MoreTables = Annotated[list[Table], Meta(max_length=limits.GROUPS_MAX)]  # after the first group's
Keys = Annotated[bytes, Meta(max_length=limits.KEYS_MAX * limits.KEY_DIGEST_BYTES)]
Mark = Annotated[
    int, Meta(ge=0, lt=1 << 62)
]  # the call counts once the device progress has passed it
Versions = Annotated[tuple[Int32, ...], Meta(max_length=64)]
Methods = Annotated[tuple[Annotated[str, Meta(max_length=32)], ...], Meta(max_length=8)]
Chunk = tuple[Int32, Int32, Int32]  # slot, tokens cached, tokens new
SignalSource = Literal["client", "external", "counters"]


class ProtocolError(Exception):
    """The other end sent something that no version we speak allows."""


class DamagedError(ProtocolError):
    """A message failed its checksum."""


class Message(msgspec.Struct, tag=str.lower, gc=False):
    pass


# Any connection.


class Ping(Message):
    pass


class Pong(Message):
    pass


class Refused(Message):
    detail: str
    wrong_argument: bool = False


# Client to daemon. A transfer's handle is its first generation.


class Attach(Message, omit_defaults=True):
    """Comes with the control table and, for counters, the step and the layer counter."""

    versions: Versions
    wire_model: Name = msgspec.field(
        name="model"
    )  # this and `renamed_model` as in a rank descriptor
    name: Name
    rank: Rank | None
    signals: SignalSource
    queue_key: Annotated[int, Meta(ge=-(1 << 31), lt=1 << 32)] | None
    renamed_model: Name | None = None

    @property
    def model(self) -> str:
        return self.renamed_model or self.wire_model

    @property
    def former_model(self) -> str | None:
        return self.renamed_model and self.wire_model


class Map(Message):
    """Comes with the pool, or the ring if it has a size. From version 2, the device progress
    follows."""

    rank_desc: RankDescriptor = msgspec.field(name="party")
    blocks: Int32
    ring_bytes: Annotated[int, Meta(ge=limits.RING_BYTES_MIN, le=limits.RING_BYTES_MAX)] | None = (
        None
    )
    more_blocks: Annotated[list[Int32], Meta(max_length=limits.GROUPS_MAX)] = []


class Borrow(Message):
    """The device copier has pinned the shared staging."""

    loan: Int32


class Send(Message, omit_defaults=True):
    handle: Serial
    control_entry: Int32 = msgspec.field(name="cell")
    request: Name
    blocks: Table
    tokens: Int32
    written: Int32
    tag: Tag | None
    timeout: Seconds | None
    after: Mark = 0
    loads: list[Serial] = []  # that are filling its blocks
    more_blocks: MoreTables = []
    inputs: Inputs | None = None


class Extend(Message):
    handle: Serial
    blocks: Table
    loads: list[Serial] = []
    more_blocks: MoreTables = []


class Restart(Message):
    handle: Serial
    generation: Serial = msgspec.field(name="ticket")


class Withdraw(Message):
    """From version 4. Cancels a send, unless a receiver has asked for it."""

    handle: Serial


class Receive(Message, omit_defaults=True):
    handle: Serial
    control_entry: Int32 = msgspec.field(name="cell")
    request: Name
    sources: Annotated[list[Name], Meta(min_length=1, max_length=limits.SOURCES_MAX)]
    blocks: Table
    tokens: Int32
    have: Int32
    tag: Tag | None
    timeout: Seconds | None
    after: Mark = 0
    more_blocks: MoreTables = []
    inputs: Inputs | None = None
    sender_timeout: Seconds | None = None


class Save(Message):
    handle: Serial
    control_entry: Int32 = msgspec.field(name="cell")
    keys: Keys
    blocks: Table
    first_block: Int32
    slot: Int32 | None
    timeout: Seconds | None
    after: Mark
    loads: list[Serial]


class Load(Message):
    handle: Serial
    control_entry: Int32 = msgspec.field(name="cell")
    keys: Keys
    blocks: Table
    timeout: Seconds | None
    after: Mark
    readers: list[Serial]  # the open sends and saves of its blocks
    first_block: Int32 = 0


class Lookup(Message):
    number: Serial
    keys: Keys


class Cancel(Message):
    handle: Serial
    failure: Failure


class StepBegin(Message):
    step: Serial
    reaches: list[tuple[Serial, Int32]]  # handle, tokens
    run: Serial | None = None  # which run of a foreign sender's messages is this step's
    chunks: list[Chunk] = []  # what those messages should say
    counter: Int32 | None = None  # what the step counter will show during this step


class StepEnd(Message):
    step: Serial
    after: Mark = 0


# Daemon to client.


class Attached(Message):
    version: int
    attachment: Serial
    address: str
    queue_key: int | None
    stall_seconds: float
    ring_bytes: int
    pool_bytes: int
    ring_node: int | None = None  # the NUMA node for its ring


class Mapped(Message, omit_defaults=True):
    """Comes with the shared staging, if they have a size."""

    shared_staging_bytes: int | None = msgspec.field(name="commons_bytes", default=None)


class Ended(Message):
    """The daemon has fenced the transfer and forgotten it, so its control entry may be used
    again."""

    handle: Serial
    failure: Failure | None


class Found(Message, omit_defaults=True):
    number: Serial
    blocks: Int32
    remote_blocks: Int32 = 0  # the last so many of them need the cluster store


# An operator's command to the daemon, and the answers.


class Flush(Message):
    versions: Versions
    model: Name


class Flushed(Message):
    blocks: int
    size: int
    other_models: list[str]
    renamed: list[str] = []  # the models that were flushed because this was their former name


class CancelMatching(Message):
    """Ends the transfers that meet every condition given. From version 3."""

    versions: Versions
    requests: Annotated[list[Name], Meta(max_length=limits.CANCEL_IDS_MAX)] = []
    model: Name | None = None
    older_than_seconds: Seconds = 0.0
    unclaimed: bool = False  # only sends that no receiver has asked for


class Status(Message):
    versions: Versions


class DpRank(msgspec.Struct):
    """The ranks that one DP rank of an engine has on this node. Bytes are their sums."""

    model: str
    name: str
    dp: int
    ranks: int
    padded: bool
    in_step: bool
    from_metadata: bool  # this and the next three are of the latest step
    decoding: bool
    tokens: int
    step_bytes: int
    window_bytes: int
    staging_bytes: int
    waiting_bytes: int
    moved_bytes: list[int]  # sent, received, saved and loaded


class DpStatistics(Message, tag="standings"):
    dp_ranks: list[DpRank]


class Record(Message):
    versions: Versions
    seconds: Annotated[float, Meta(gt=0, le=limits.TRACE_SECONDS_MAX)]


class Recording(Message):
    began: float  # on the monotonic clock, as the spans are


class Traced(Message):
    attached: int = msgspec.field(name="resident")
    rank_desc: RankDescriptor = msgspec.field(name="party")


class Spans(Message):
    rows: list[tuple[int, int, int, int, int, int]]  # as TraceSpan in native/dataplane/trace.h
    dropped: int
    seconds: float = 0.0  # how far into the recording they were taken; an older daemon does not say


class Recorded(Message):
    pass


# Receiving daemon to sending daemon.


class Hello(Message, omit_defaults=True):
    versions: Versions
    checksums: bool
    authentication: Methods = ()  # if any, see authentication.py for what follows
    resume: Name | None = None  # the token of a link whose connection broke
    check: Mark | None = None
    mooncake: Name | None = None  # the protocol with which it could read frames
    mooncake_check: Mark | None = None
    describe: bool = False  # asks for overview.Description in place of a link


class Join(Message, omit_defaults=True):
    """Opens a data connection. From here on the connection carries frames, from sender to
    receiver."""

    token: Name
    resumptions: Int32 = 0  # as in the last welcome


class Presence(Message):
    """Opens a connection that carries nothing more. Only for a source whose welcome takes it."""

    token: Name
    resumptions: Int32


class Pull(Message, tag="want", omit_defaults=True):
    transfer: Serial
    request: Name
    rank_desc: msgspec.Raw = msgspec.field(name="party")  # see pack_rank_desc
    have: Int32
    tokens: Int32
    tag: Tag | None
    inputs: Inputs | None = None
    sender_timeout: Seconds | None = None  # asks for `Unsent`


class Accept(Message):
    """Answers an offer: that part's frames are to name `stream` as their transfer."""

    transfer: Serial
    offer: Serial
    stream: Serial


class Ack(Message):
    transfer: Serial


class Missing(Message):
    """After a break: where each unfinished stream of a part has its first gap, in that attempt."""

    transfer: Serial
    stream: Serial
    attempt: Mark
    gaps: Annotated[list[tuple[Int32, Int32, Mark]], Meta(max_length=limits.GAPS_PER_MESSAGE_MAX)]


class Detached(Message):
    """A receiving rank is gone, so a request that still waits for its call waits in vain."""

    rank_desc: msgspec.Raw = msgspec.field(name="party")
    failure: Failure


class Shared(Message):
    share: Serial


# Sending daemon to receiving daemon.


class Welcome(Message, omit_defaults=True):
    version: int
    token: Name
    checksums: bool
    carries: bool  # whether KV may travel on this kind of connection
    local_socket: Name | None  # an abstract Unix socket, for a daemon on the same host
    check: Mark | None = None
    resumptions: Int32 = 0
    mooncake: Name | None = None  # the caller's protocol, if the link's frames go that way
    mooncake_check: Mark | None = None
    takes_presence: bool = False


class Offer(Message):
    """This rank will send a part of a pull, or send it in another order than the receiver's own."""

    transfer: Serial
    offer: Serial
    rank_desc: msgspec.Raw = msgspec.field(name="party")


class Unsent(Message):
    """No rank here has called within a pull's `sender_timeout`. The pull stays open."""

    transfer: Serial


class Share(Message):
    """Comes with an engine's pool and control table, both read-only."""

    share: Serial


class Unshare(Message):
    share: Serial


# Between daemons, either way.


class Fail(Message):
    transfer: Serial
    failure: Failure


class Heard(Message):
    """Counts all messages on the link but those of this kind, pings, pongs and the greeting."""

    count: Mark


class Goodbye(Message):
    """The link ends, and with it every transfer on it."""

    failure: Failure


_Call = Borrow | Send | Extend | Restart | Receive | Save | Load | Cancel | StepBegin | StepEnd
Command = Flush | CancelMatching | Status | Record  # of an operator
_FromClient = Attach | Map | Lookup | _Call | Withdraw | Command | Ping
_FromDaemon = Attached | Refused | Mapped | Ended | Found | Pong
_ToOperator = Flushed | DpStatistics | Recording | Traced | Spans | Recorded | Refused
_FromPeer = Fail | Heard | Goodbye | Ping | Pong
_Opening = Hello | Join | Presence
_FromReceiver = _Opening | Pull | Accept | Ack | Missing | Detached | Shared | _FromPeer
_FromSender = Welcome | Refused | Offer | Unsent | Share | Unshare | _FromPeer

_Greeting = TypeVar("_Greeting", Hello, Welcome)
_LENGTH = struct.Struct("<I")
_CHECKS = struct.Struct("<II")  # of the length, and of the body
_ENCODER = msgspec.json.Encoder()
_RANK_DESC_DECODER = msgspec.json.Decoder(RankDescriptor)
_RANK_DESCS = DescriptorCache()


def encode(message: Message, checked: bool = False) -> bytes:
    body = _ENCODER.encode(message)
    length = _LENGTH.pack(len(body))
    return length + (_CHECKS.pack(zlib.crc32(length), zlib.crc32(body)) if checked else b"") + body


def sealed(greeting: _Greeting) -> _Greeting:
    """A greeting comes before checksums are agreed on, so it holds its own."""
    checks = {"check": _check_of(greeting), "mooncake_check": _mooncake_check_of(greeting)}
    return msgspec.structs.replace(greeting, **checks)


def is_damaged(greeting: Hello | Welcome) -> bool:
    if greeting.mooncake_check != _mooncake_check_of(greeting):
        return True
    return greeting.check not in (None, _check_of(greeting))


def _mooncake_check_of(greeting: Hello | Welcome) -> int | None:
    """Apart from the other, which daemons that do not know this field also verify."""
    return None if greeting.mooncake is None else zlib.crc32(greeting.mooncake.encode())


def _check_of(greeting: Hello | Welcome) -> int:
    fields: tuple[object, ...]
    if isinstance(greeting, Hello):
        fields = greeting.versions, greeting.checksums, greeting.resume
    else:
        fields = greeting.version, greeting.token, greeting.checksums, greeting.carries
    return zlib.crc32(_ENCODER.encode(fields))


def pack_rank_desc(rank_desc: RankDescriptor) -> msgspec.Raw:
    """Every pull repeats its rank descriptor. Kept as bytes, it is decoded and checked only
    once."""
    return msgspec.Raw(_ENCODER.encode(rank_desc))


def unpack_rank_desc(packed: bytes) -> RankDescriptor:
    if known := _RANK_DESCS.known.get(packed):
        return known
    if len(packed) > limits.RANK_DESC_BYTES_MAX:
        raise ProtocolError(f"a party is over the limit of {limits.RANK_DESC_BYTES_MAX} bytes")
    try:
        rank_desc: RankDescriptor = _decode(_RANK_DESC_DECODER, packed)
    except ProtocolError:
        _RANK_DESCS.clear()  # checking its layout has left entries that nobody has weighed
        raise
    _RANK_DESCS.add(packed, rank_desc)
    return rank_desc


def _decode(decoder: msgspec.json.Decoder[Any], body: bytes | bytearray) -> Any:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a message is malformed: {str(error)[:200]!r}") from None


class Grammar:
    """What one kind of rank descriptor may say."""

    def __init__(self, messages: Any, bytes_max: int) -> None:
        self.decoder = msgspec.json.Decoder(messages)
        self.bytes_max = bytes_max


FROM_CLIENT = Grammar(_FromClient, limits.CLIENT_MESSAGE_BYTES_MAX)
FROM_DAEMON = Grammar(_FromDaemon, limits.CLIENT_MESSAGE_BYTES_MAX)
TO_OPERATOR = Grammar(_ToOperator, limits.CLIENT_MESSAGE_BYTES_MAX)
FROM_RECEIVER = Grammar(_FromReceiver, limits.PEER_MESSAGE_BYTES_MAX)
FROM_SENDER = Grammar(_FromSender, limits.PEER_MESSAGE_BYTES_MAX)


class Parser:
    def __init__(self, grammar: Grammar) -> None:
        self.checked = False
        self._grammar = grammar
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def __iter__(self) -> Iterator[Message]:
        """Takes out each whole message that has been fed."""
        buffer, limit = self._buffer, self._grammar.bytes_max
        while len(buffer) >= (start := _LENGTH.size + _CHECKS.size * self.checked):
            (size,) = _LENGTH.unpack_from(buffer)
            checks = _CHECKS.unpack_from(buffer, _LENGTH.size) if self.checked else None
            if checks and checks[0] != zlib.crc32(buffer[: _LENGTH.size]):
                raise DamagedError("a message was damaged on its way")
            if size > limit:
                raise ProtocolError(f"a message of {size} bytes is over the limit of {limit}")
            if len(buffer) < start + size:
                return
            body = buffer[start : start + size]
            if checks and checks[1] != zlib.crc32(body):
                raise DamagedError("a message was damaged on its way")
            del buffer[: start + size]
            yield _decode(self._grammar.decoder, body)


def agree(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """The newest version that both ends speak."""
    common = set(ours) & set(theirs)
    if not common:
        raise ProtocolError(
            f"no common protocol version: the daemon speaks {list(ours)}, its caller {list(theirs)}"
        )
    return max(common)


def unexpected(message: Message) -> ProtocolError:
    return ProtocolError(f"a {message.__struct_config__.tag} message was not expected here")
