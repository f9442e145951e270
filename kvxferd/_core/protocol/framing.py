"""What the client, operator and peer protocols share. docs/protocol.md is the reference for all.

A message is a little-endian uint32 length and that much JSON. Between daemons, two checksums
follow the length once they have greeted each other. _wire.py writes and reads them.

Readers ignore fields that they do not know, so a version may gain optional fields; anything else
takes a new version.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NoReturn, get_args

import msgspec
from msgspec import Meta

from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol.descriptor_cache import DescriptorCache

Int32 = Annotated[int, Meta(ge=0, le=limits.INT32_MAX)]
Int62 = Annotated[int, Meta(ge=0, lt=1 << 62)]
Serial = Annotated[int, Meta(ge=1, lt=1 << 47)]
Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_BYTES_MAX)]
Detail = Annotated[str, Meta(max_length=limits.DETAIL_CHARS_MAX)]
Tag = Annotated[bytes, Meta(max_length=limits.TAG_BYTES_MAX)]
Inputs = Annotated[
    dict[Annotated[str, Meta(max_length=limits.LABEL_CHARS_MAX)], Tag],
    Meta(max_length=limits.INPUTS_MAX),
]
Seconds = Annotated[float, Meta(ge=0, le=limits.TIMEOUT_SECONDS_MAX)]
Versions = Annotated[tuple[Int32, ...], Meta(max_length=64)]

DECODE_ERRORS = msgspec.DecodeError, UnicodeDecodeError, RecursionError
to_json = msgspec.json.Encoder().encode
_RANK_DESC_DECODER = msgspec.json.Decoder(RankDescriptor)
_RANK_DESCS = DescriptorCache()


class ProtocolError(Exception):
    """The other end sent something that no version we speak allows."""


class DamagedError(ProtocolError):
    """A message failed its checksum."""


class Message(msgspec.Struct, tag=str.lower, gc=False):
    pass


Handler = Callable[[Any], None]
Handlers = Mapping[type[Message], Handler]  # each takes messages of its type


class Ping(Message):
    pass


class Pong(Message):
    pass


class Refused(Message):
    detail: str
    wrong_argument: bool = False


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def pack_rank_desc(rank_desc: RankDescriptor) -> msgspec.Raw:
    """Every pull repeats its descriptor. Kept as bytes, it is decoded and checked only once."""
    return msgspec.Raw(to_json(rank_desc))


def as_peers_read_it(rank_desc: RankDescriptor) -> RankDescriptor:
    """An engine that comes back gets the same object, which the caches find without comparing."""
    return unpack_rank_desc(to_json(rank_desc))


def unpack_rank_desc(packed: bytes) -> RankDescriptor:
    if known := _RANK_DESCS.known.get(packed):
        return known
    if len(packed) > limits.RANK_DESC_BYTES_MAX:
        raise ProtocolError(
            f"a rank descriptor is over the limit of {limits.RANK_DESC_BYTES_MAX} bytes"
        )
    try:
        rank_desc = _RANK_DESC_DECODER.decode(packed)
    except DECODE_ERRORS as error:
        _RANK_DESCS.clear()  # checking its layout has left entries that nobody has weighed
        raise malformed(error) from None
    _RANK_DESCS.add(packed, rank_desc)
    return rank_desc


def malformed(error: Exception) -> ProtocolError:
    """For one of DECODE_ERRORS."""
    return ProtocolError(f"a message is malformed: {str(error)[:200]!r}")


class Grammar:
    """The messages that one end of a connection may send."""

    def __init__(self, messages: Any, bytes_max: int) -> None:
        self.kinds: tuple[type[Message], ...] = get_args(messages) or (messages,)
        self.decoder = msgspec.json.Decoder(messages)
        self.bytes_max = bytes_max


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


def reject(message: Message) -> NoReturn:
    raise unexpected(message)
