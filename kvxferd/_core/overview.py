"""A daemon's answer to `status`. Its fields are those of `kvxferd status --json`."""

import msgspec

from kvxferd._core import limits, messages
from kvxferd._core.rank import Rank

TRANSFERS_MAX = 500
PEERS_PER_TRANSFER_MAX = 8


class AttachedRank(msgspec.Struct):
    model: str
    name: str
    rank: Rank | None
    cache: str | None
    signals: str | None
    queue_key: int | None
    in_doubt: bool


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


class PoolUse(msgspec.Struct):
    capacity_bytes: int
    used_bytes: int
    blocks: int


class Details(msgspec.Struct):
    version: str
    address: str
    state: str
    reload_problem: str | None
    ranks: list[AttachedRank]
    peers: list[Peer]
    transfers: list[OpenTransfer]  # the oldest, oldest first
    transfers_omitted: int
    pool: PoolUse


class Overview(messages.Standings, tag="standings"):
    """An older command skips the details, and an older daemon has none."""

    details: Details | None = None


TO_STATUS = messages.Grammar(Overview | messages.Refused, limits.CLIENT_MESSAGE_BYTES_MAX)
