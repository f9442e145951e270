"""An operator's commands to a daemon, and its answers. The longer answers are in overview.py."""

from typing import Annotated

import msgspec
from msgspec import Meta

from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol.framing import Grammar, Message, Name, Refused, Seconds, Versions

OPERATOR_VERSIONS = (1, 2, 3, 4)


class Flush(Message):
    versions: Versions
    model: Name


class Flushing(Message):
    """From version 4. The flush goes on."""


class Flushed(Message):
    blocks: int
    size: int
    other_models: list[str]
    renamed: list[str] = []  # the models that were flushed because this was their former name
    disk_blocks: int = 0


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
    rows: list[
        tuple[int, int, int, int, int, int]
    ]  # as TraceSpan in native/dataplane/common/trace.h
    dropped: int
    seconds: float = 0.0  # how far into the recording they were taken; an older daemon does not say


class Recorded(Message):
    pass


Command = Flush | CancelMatching | Status | Record
_ToOperator = Flushing | Flushed | DpStatistics | Recording | Traced | Spans | Recorded | Refused
TO_OPERATOR = Grammar(_ToOperator, limits.CLIENT_MESSAGE_BYTES_MAX)
