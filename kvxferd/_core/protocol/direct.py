"""How a rank describes its direct ring, and what is checked before a library gets to see that."""

import ipaddress
import re
import struct
from typing import Annotated

import msgspec
from msgspec import Meta

from kvxferd._core import limits
from kvxferd._core.protocol.framing import Int32

_Word = Annotated[str, Meta(pattern=r"^[\w./-]{1,64}\Z")]
_SlotBytes = Annotated[int, Meta(ge=4096, le=limits.DIRECT_SLOT_BYTES_MAX)]
_NIXL_START, _NIXL_LENGTH = b"nixlSerDes|Agent", struct.Struct("<Q")
_NIXL_NAME = re.compile(rb"kvxferd-[\da-f]{32}")
# The tags of NIXL's records. An empty one may follow any.
_NIXL_TAG = re.compile(rb"Conns|nixlSecElms|nixlDList|bknd|[tcn](?!\0{7})|")


class RingOffer(msgspec.Struct, frozen=True):
    """A rank's outgoing slots."""

    library: _Word
    protocol: _Word  # the library's; two ranks must have the same
    checksum: _Word
    address: Annotated[int, Meta(ge=1, lt=1 << 62)]
    slots: Annotated[int, Meta(ge=1, le=limits.DIRECT_SLOTS_MAX)]
    slot_bytes: _SlotBytes
    device: Int32 | None  # its index, or None for host memory
    peer: Annotated[bytes, Meta(max_length=limits.DIRECT_PEER_BYTES_MAX)]  # for the library


def objection(theirs: RingOffer, ours: RingOffer) -> str | None:
    """Why the rank that made our offer cannot read from the one that made theirs."""
    for name in ("library", "protocol", "checksum"):
        if (their := getattr(theirs, name)) != (our := getattr(ours, name)):
            return f"the sending rank's {name} is {their}, and the receiving rank's {our}"
    well_formed = _is_nixl_metadata if ours.library == "nixl" else _is_numeric_address
    return None if well_formed(theirs.peer) else "the sending rank's descriptor is malformed"


def _is_numeric_address(peer: bytes) -> bool:
    """So Mooncake never looks up a name for a peer."""
    match = re.fullmatch(rb"(?:\[([\da-f:.]+)\]|([\d.]+)):(\d{1,5})", peer)
    try:
        ipaddress.ip_address((match[1] or match[2]).decode() if match else "")
    except ValueError:
        return False
    return match is not None and 0 < int(match[3]) < 1 << 16


def _is_nixl_metadata(peer: bytes) -> bool:
    """It is one of our agents, and each record lies within the bytes, which NIXL takes on trust."""
    at, records = len(_NIXL_START), []
    while peer.startswith(_NIXL_START) and at + _NIXL_LENGTH.size < len(peer):
        start = at + _NIXL_LENGTH.size
        end = start + _NIXL_LENGTH.unpack_from(peer, at)[0]
        if peer[end : end + 1] != b"|":
            return False
        records.append(peer[start:end])
        if end + 1 == len(peer):
            return _NIXL_NAME.fullmatch(records[0]) is not None
        tag = _NIXL_TAG.match(peer, end + 1)
        assert tag is not None
        at = tag.end()
    return False
