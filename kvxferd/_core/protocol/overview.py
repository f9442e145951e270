"""A daemon's answers to `status`, `cancel` and a peer's doctor.

The fields of `Details` are those of `kvxferd status --json`.
"""

import msgspec

from kvxferd._core import limits
from kvxferd._core.layout.rank import Rank
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol.client import Fallback
from kvxferd._core.protocol.framing import Grammar, Message, Refused
from kvxferd._core.protocol.peer import Welcome

TRANSFERS_MAX = 500
PEERS_PER_TRANSFER_MAX = 8
RECENT_SECONDS = 600
RANK_DESCS_MAX, RANK_DESCS_BYTES_MAX = 64, 256 << 10


class RankStatus(msgspec.Struct):
    model: str
    name: str
    rank: Rank | None
    cache: str | None
    signals: str | None
    queue_key: int | None
    in_doubt: bool
    former_model: str | None = None
    fallbacks: list[Fallback] = []
    direct: str | None = None  # the library of its direct path


class Peer(msgspec.Struct):
    address: str
    direction: str
    transport: str | None  # None while it is being dialled


class OpenTransfer(msgspec.Struct):
    direction: str
    request: str | None
    model: str
    name: str
    rank: Rank
    tokens: int
    blocks: int
    age_seconds: float
    waits_for: str
    layer: int | None
    peers: list[str]


class DiskUse(msgspec.Struct):
    path: str
    state: str
    capacity_bytes: int
    used_bytes: int
    blocks: int
    waiting_blocks: int
    errors: dict[str, int]  # by cause


class PoolUse(msgspec.Struct):
    capacity_bytes: int
    used_bytes: int
    blocks: int
    hit_blocks: dict[str, int] | None = None  # by tier; an older daemon has neither
    missed_blocks: int | None = None
    disk: DiskUse | None = None


class RecentFailure(msgspec.Struct):
    """The failures of one direction and reason in the last RECENT_SECONDS."""

    direction: str  # also `fetch`: a peer asked for a request that had no send here
    reason: str
    count: int
    successes: int  # in that direction and time
    succeeded_since: bool  # this and the rest are of the latest one
    age_seconds: float
    model: str
    detail: str


class Descriptors(msgspec.Struct):
    open: int
    limit: int


class Details(msgspec.Struct):
    version: str
    address: str
    state: str
    reload_problem: str | None
    ranks: list[RankStatus]
    peers: list[Peer]
    transfers: list[OpenTransfer]  # the oldest, oldest first
    transfers_omitted: int
    pool: PoolUse
    failures: list[RecentFailure] | None = None  # an older daemon has neither
    descriptors: Descriptors | None = None


class Overview(messages.DpStatistics, tag="standings"):
    """An older command skips the details, and an older daemon has none."""

    details: Details | None = None
    # One of each engine; see framing.pack_rank_desc.
    rank_descs: list[msgspec.Raw] | None = msgspec.field(name="parties", default=None)


class Description(Message):
    """What a daemon tells a peer's doctor."""

    address: str
    rank_descs: list[msgspec.Raw] = msgspec.field(name="parties")
    failures: list[RecentFailure]


class Cancelled(Message):
    count: int
    transfers: list[OpenTransfer]  # the oldest of them, as they were
    unmatched: list[str]  # the ids that were asked for, of which nothing was ended
    forbidden: int  # they match, but are another user's; never counted where ids are given
    models: list[str]  # of the attached engines, in case of a typo


TO_STATUS = Grammar(Overview | Refused, limits.CLIENT_MESSAGE_BYTES_MAX)
TO_CANCEL = Grammar(Cancelled | Refused, limits.CLIENT_MESSAGE_BYTES_MAX)
TO_DOCTOR = Grammar(Description | Welcome | Refused, 2 << 20)
