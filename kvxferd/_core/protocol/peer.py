"""The messages between two daemons. The receiving daemon dials the sending one."""

import zlib
from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank import Rank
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

PEER_VERSIONS = (3,)  # also cover the frames, and the control table as a peer reads it
INCARNATION_CHARS = 16  # at the start of a token; the same in all of one run of a daemon

Methods = Annotated[tuple[Annotated[str, Meta(max_length=32)], ...], Meta(max_length=8)]
CompressionMode = Literal["auto", "always", "never"]
TransportOffers = Annotated[dict[Name, str], Meta(max_length=16)]  # by the transport's name


# Receiving daemon to sending daemon.


class Hello(Message, omit_defaults=True):
    versions: Versions
    checksums: bool
    authentication: Methods = ()  # if any, see authentication.py for what follows
    resume: Name | None = None  # the token of a link whose connection broke
    check: Int62 | None = None
    mooncake: Name | None = None  # for this and `transports`, see `offers_in`
    mooncake_check: Int62 | None = None
    describe: bool = False  # asks for overview.Description in place of a link
    transports: TransportOffers = {}
    transports_check: Int62 | None = None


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
    layout_version: Int32 = 1  # the newest that its daemon reads in an offer
    wants_payload: bool = False  # asks for `Payload`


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
    attempt: Int62
    gaps: Annotated[list[tuple[Int32, Int32, Int62]], Meta(max_length=limits.GAPS_PER_MESSAGE_MAX)]


class Detached(Message):
    """A receiving rank is gone, so a request that still waits for its call waits in vain."""

    rank_desc: msgspec.Raw = msgspec.field(name="party")
    failure: Failure


class Compress(Message):
    """This daemon reads compressed frames, and has this setting. Only for a source whose welcome
    takes it."""

    mode: CompressionMode


class Shared(Message):
    share: Serial


class RouteState(Message):
    route: Serial
    frame_bytes: Annotated[int, Meta(ge=0, le=limits.DIRECT_SLOT_BYTES_MAX)]  # at most; 0 is off
    why_off: Detail | None = None


# Sending daemon to receiving daemon.


class Welcome(Message, omit_defaults=True):
    version: int
    token: Name
    checksums: bool
    carries: bool  # whether KV may travel on this kind of connection
    # For this, `mooncake` and `transports`, see `offers_in`. A factory's default is never omitted.
    local_socket: Name | None = msgspec.field(default_factory=lambda: None)
    check: Int62 | None = None
    resumptions: Int32 = 0
    mooncake: Name | None = None
    mooncake_check: Int62 | None = None
    takes_presence: bool = False
    takes_compress: bool = False
    transports: TransportOffers = {}
    transports_check: Int62 | None = None


class Offer(Message):
    """This rank will send a part of a pull, or send it in another order than the receiver's own."""

    transfer: Serial
    offer: Serial
    rank_desc: msgspec.Raw = msgspec.field(name="party")


class Unsent(Message):
    """No rank here has called within a pull's `sender_timeout`. The pull stays open."""

    transfer: Serial


class Payload(Message):
    """The next piece of the sender's payload, for a pull that wants it."""

    transfer: Serial
    data: Annotated[bytes, Meta(max_length=limits.PAYLOAD_PIECE_BYTES_MAX)]
    last: bool


class Share(Message):
    """Comes with an engine's cache and control table, both read-only."""

    share: Serial


class Unshare(Message):
    share: Serial


class Route(Message):
    """On a direct link: one of this daemon's ranks offers its ring to that rank of the other."""

    route: Serial
    model: Name
    name: Name
    rank: Rank
    sender: Detail  # for the log
    offer: RingOffer | None
    why_not: Detail | None = None


# Between daemons, either way.


class RouteClosed(Message):
    route: Serial


class Fail(Message):
    transfer: Serial
    failure: Failure


class Heard(Message):
    """Counts all messages on the link but those of this kind, pings, pongs and the greeting."""

    count: Int62


class Goodbye(Message):
    """The link ends, and with it every transfer on it."""

    failure: Failure


_FromPeer = RouteClosed | Fail | Heard | Goodbye | Ping | Pong
_Opening = Hello | Join | Presence
_OnTransfers = Pull | Accept | Ack | Missing | Detached
_FromReceiver = _Opening | _OnTransfers | Compress | Shared | RouteState | _FromPeer
_FromSender = Welcome | Refused | Offer | Unsent | Payload | Share | Unshare | Route | _FromPeer

FROM_RECEIVER = Grammar(_FromReceiver, limits.PEER_MESSAGE_BYTES_MAX)
FROM_SENDER = Grammar(_FromSender, limits.PEER_MESSAGE_BYTES_MAX)

_Greeting = TypeVar("_Greeting", Hello, Welcome)
# These transports were released with a field of their own. Any other's offer is in `transports`.
_OWN_FIELDS = {"shm": "local_socket", "mooncake": "mooncake"}


def sealed(greeting: _Greeting, offers: Mapping[str, str]) -> _Greeting:
    """Adds the transports' offers, and checksums: a greeting comes before those are agreed on."""
    own = {_OWN_FIELDS[name]: offers[name] or None for name in offers if name in _OWN_FIELDS}
    others = {name: offer for name, offer in offers.items() if name not in _OWN_FIELDS}
    greeting = msgspec.structs.replace(greeting, transports=others, **own)
    return msgspec.structs.replace(greeting, **_checks_of(greeting))


def offers_in(greeting: Hello | Welcome) -> dict[str, str]:
    own = {name: getattr(greeting, field, None) for name, field in _OWN_FIELDS.items()}
    return greeting.transports | {name: offer for name, offer in own.items() if offer}


def required_transport(welcome: Welcome) -> str:
    """Of a source that does not carry KV on this link. Only Mooncake then goes unmentioned."""
    return next(iter(offers_in(welcome)), "mooncake")


def is_damaged(greeting: Hello | Welcome) -> bool:
    checks = _checks_of(greeting)
    if greeting.check is None:
        del checks["check"]
    return any(getattr(greeting, field) != check for field, check in checks.items())


def _checks_of(greeting: Hello | Welcome) -> dict[str, int | None]:
    """Later fields have checks of their own, since a daemon that skips them verifies the first."""
    fields: tuple[object, ...]
    if isinstance(greeting, Hello):
        fields = greeting.versions, greeting.checksums, greeting.resume
    else:
        fields = greeting.version, greeting.token, greeting.checksums, greeting.carries
    mooncake, others = greeting.mooncake, greeting.transports
    return {
        "check": zlib.crc32(msgspec.json.encode(fields)),
        "mooncake_check": zlib.crc32(mooncake.encode()) if mooncake else None,
        "transports_check": zlib.crc32(msgspec.json.encode(others)) if others else None,
    }
