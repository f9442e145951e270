"""How a rank describes its direct ring, and what is checked before a library gets to see that."""

import ipaddress
import re
from typing import Annotated

import msgspec
from msgspec import Meta

from kvxferd._core import limits
from kvxferd._core.protocol.framing import Int32

_Word = Annotated[str, Meta(pattern=r"^[\w./-]{1,64}\Z")]
_SlotBytes = Annotated[int, Meta(ge=4096, le=limits.DIRECT_SLOT_BYTES_MAX)]
_NIXL_START = re.compile(rb"nixlSerDes\|Agent.{8}kvxferd-[\da-f]{32}\|")
_NIXL_TAGS = (b"", b"Agent", b"Conns", b"nixlSecElms", b"nixlDList", b"bknd", b"t", b"c", b"n")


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
    """It names one of our agents, and is a row of whole records, whose lengths NIXL takes on trust.

    A record is a tag, a length, that many bytes and a bar. Some have no tag, and then the length's
    first byte may look like one. So every reading is followed.
    """
    if not _NIXL_START.match(peer):
        return False
    ends, found = [peer.index(b"|") + 1], set()
    while ends:
        at = ends.pop()
        for start in (at + len(tag) + 8 for tag in _NIXL_TAGS if peer.startswith(tag, at)):
            end = start + int.from_bytes(peer[start - 8 : start], "little") + 1
            if peer[end - 1 : end] == b"|" and end not in found:
                found.add(end)
                ends.append(end)
    return len(peer) in found
