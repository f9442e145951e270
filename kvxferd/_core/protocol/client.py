"""The messages between an engine's client and the daemon on its node."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol.direct import RingOffer
from kvxferd._core.protocol.framing import (
    Detail,
    Grammar,
    Inputs,
    Int32,
    Int62,
    Message,
    Name,
    Ping,
    Pong,
    Refused,
    Seconds,
    Serial,
    Tag,
    Versions,
)
from kvxferd._core.protocol.operator import Command

CLIENT_VERSIONS = (3, 4, 5)  # also cover the shared memories and our own queue messages
LAYOUT_VERSIONS = {3: 1, 4: 2, 5: 2}  # the newest that a daemon reads, by the client version

Table = Annotated[list[Int32], Meta(max_length=limits.TABLE_BLOCKS_MAX)]
MoreTables = Annotated[list[Table], Meta(max_length=limits.GROUPS_MAX)]  # after the first group's
Keys = Annotated[bytes, Meta(max_length=limits.KEYS_MAX * limits.KEY_DIGEST_BYTES)]
Payload = Annotated[bytes, Meta(max_length=limits.PAYLOAD_BYTES_MAX)]
RingBytes = Annotated[int, Meta(ge=limits.RING_BYTES_MIN, le=limits.RING_BYTES_MAX)]
SequenceNumber = Int62  # a call counts once the device progress has passed it
Chunk = tuple[Int32, Int32, Int32]  # slot, tokens cached, tokens new
Spans = Annotated[list[tuple[Int32, Int32]], Meta(max_length=limits.SAVE_SPANS_MAX)]
LocalTier = Literal["host", "disk"]
SignalKind = Literal["client", "external", "counters"]

# What a rank can go without. The keys are a metric's labels.
FEATURES = {
    "direct": "the direct path",
    "pinning": "pinned host memory",
    "packing": "packing on the device",
    "batch_copies": "batch copies",
    "pitched_copies": "pitched copies",
    "task_queue": "torch_npu's task queue",
}


class Fallback(msgspec.Struct):
    """A feature that a rank goes without, and so is slower."""

    feature: Annotated[str, Meta(max_length=limits.LABEL_CHARS_MAX)]
    cause: Annotated[str, Meta(max_length=limits.FALLBACK_CHARS_MAX)]
    fix: Annotated[str, Meta(max_length=limits.FALLBACK_CHARS_MAX)]

    @property
    def title(self) -> str:
        return FEATURES.get(self.feature, self.feature)  # a newer client may know more


# Client to daemon. A transfer's handle is its first generation.


class Attach(Message, omit_defaults=True):
    """Comes with the control table and, for counters, the step and the layer counter."""

    versions: Versions
    wire_model: Name = msgspec.field(name="model")  # with `renamed_model`, as in RankDescriptor
    name: Name
    rank: Rank | None
    signals: SignalKind
    queue_key: Annotated[int, Meta(ge=-(1 << 31), lt=1 << 32)] | None
    renamed_model: Name | None = None

    @property
    def model(self) -> str:
        return self.renamed_model or self.wire_model

    @property
    def former_model(self) -> str | None:
        return self.renamed_model and self.wire_model


class Map(Message):
    """Comes with two descriptors: the cache or the ring, and the device progress."""

    rank_desc: RankDescriptor = msgspec.field(name="party")
    blocks: Int32
    ring_bytes: RingBytes | None = None
    more_blocks: Annotated[list[Int32], Meta(max_length=limits.GROUPS_MAX)] = []


class Borrow(Message):
    """The device copier has pinned the shared staging."""

    number: Int32 = msgspec.field(name="loan")


class Fallbacks(Message):
    """From version 5, after `Mapped`. All that hold now."""

    fallbacks: Annotated[list[Fallback], Meta(max_length=limits.FALLBACKS_MAX)]


class DirectRing(Message):
    """From version 5. Comes with the descriptor of the ring's commands."""

    ring_bytes: RingBytes
    offer: RingOffer


class SourceTried(Message):
    """Answers AddSource."""

    source: Serial
    problem: Detail | None


class Send(Message, omit_defaults=True):
    handle: Serial
    control_entry: Int32 = msgspec.field(name="cell")
    request: Name
    blocks: Table
    tokens: Int32
    written: Int32
    tag: Tag | None
    timeout: Seconds | None
    after: SequenceNumber = 0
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


class SetPayload(Message):
    """From version 5."""

    handle: Serial
    data: Payload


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
    after: SequenceNumber = 0
    more_blocks: MoreTables = []
    inputs: Inputs | None = None
    sender_timeout: Seconds | None = None
    wants_payload: bool = False  # from version 5


class Save(Message, omit_defaults=True):
    handle: Serial
    control_entry: Int32 = msgspec.field(name="cell")
    keys: Keys
    blocks: Table
    first_block: Int32
    slot: Int32 | None
    timeout: Seconds | None
    after: SequenceNumber
    loads: list[Serial]
    # From version 5. For each group, where its blocks lie in a table with entries for every key.
    more_blocks: MoreTables = []
    spans: Annotated[list[Spans], Meta(max_length=limits.GROUPS_MAX)] = []


class Load(Message):
    handle: Serial
    control_entry: Int32 = msgspec.field(name="cell")
    keys: Keys
    blocks: Table
    timeout: Seconds | None
    after: SequenceNumber
    readers: list[Serial]  # the open sends and saves of its blocks
    first_block: Int32 = 0
    more_blocks: MoreTables = []  # from version 5. A table has only the blocks that are filled


class Lookup(Message):
    number: Serial
    keys: Keys


class Watch(Message):
    """From version 5. Asks for `Held`: now of these keys, and later of every change."""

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
    after: SequenceNumber = 0


# Daemon to client.


class DirectSettings(msgspec.Struct):
    library: str
    ring_bytes: RingBytes
    read_seconds: Seconds  # a read that takes longer is given up
    host: str  # these three are for Mooncake
    protocol: str
    devices: list[str]


class Attached(Message):
    version: int
    attachment: Serial
    address: str
    queue_key: int | None
    stall_seconds: float
    ring_bytes: int
    pool_bytes: int
    ring_node: int | None = None  # the NUMA node for its ring
    direct: DirectSettings | None = None  # from version 5


class Mapped(Message, omit_defaults=True):
    """Comes with a descriptor of the shared staging memory, if the rank is to use that."""

    shared_staging_bytes: int | None = msgspec.field(name="commons_bytes", default=None)


class AddSource(Message):
    """For a rank that has told of its DirectRing. Commands name the source by this id."""

    source: Serial
    offer: RingOffer


class RemoveSource(Message):
    source: Serial


class Ended(Message, omit_defaults=True):
    """The daemon has fenced the transfer and forgotten it. Its control entry is free again."""

    handle: Serial
    failure: Failure | None
    payload: Payload | None = None  # of a receive that wanted one, and has succeeded


class Found(Message, omit_defaults=True):
    number: Serial
    blocks: Int32
    remote_blocks: Int32 = 0  # the last so many of them need a tier
    disk_blocks: Int32 = 0  # the first so many of those need only the disk


class Held(Message):
    """A tier of this node has gained or lost these blocks."""

    group: str
    tier: LocalTier
    held: bool
    keys: Keys


_Call = Borrow | Send | Extend | Restart | Receive | Save | Load | Cancel | StepBegin | StepEnd
_Direct = DirectRing | SourceTried
_FromClient = (
    Attach
    | Map
    | _Direct
    | Lookup
    | Watch
    | _Call
    | Withdraw
    | SetPayload
    | Fallbacks
    | Command
    | Ping
)
_FromDaemon = Attached | Refused | Mapped | AddSource | RemoveSource | Ended | Found | Held | Pong
FROM_CLIENT = Grammar(_FromClient, limits.CLIENT_MESSAGE_BYTES_MAX)
FROM_DAEMON = Grammar(_FromDaemon, limits.CLIENT_MESSAGE_BYTES_MAX)
