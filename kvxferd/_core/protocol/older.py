"""Puts a message so that a reader of an older version takes it rightly."""

import functools

from msgspec.structs import replace

from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.layout import Layout, is_basic
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.planes import Plane
from kvxferd._core.protocol.framing import Message, pack_rank_desc, unpack_rank_desc
from kvxferd._core.protocol.peer import Detached, Pull

_REASONS_FROM_VERSION_2 = (Reason.DEVICE, Reason.EVICTED, Reason.POOL_FULL)


def for_version(message: Message, version: int | None) -> Message:
    if version is None or version >= 3:
        return message
    if isinstance(message, Pull | Detached):
        message = replace(
            message, rank_desc=pack_rank_desc(_basic(unpack_rank_desc(bytes(message.rank_desc))))
        )
    failure = getattr(message, "failure", None)
    if version == 1 and failure is not None and failure.reason in _REASONS_FROM_VERSION_2:
        older = Failure(Reason.STEP_FAILED, f"{failure.reason.value}: {failure.detail}")
        message = replace(message, failure=older)
    return message


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def _basic(rank_desc: RankDescriptor) -> RankDescriptor:
    """An older daemon would skip the fields that it does not know, and misread the layout. So it
    gets one that fits no sender, and then fails both sides with this plane's name."""
    if is_basic(rank_desc.layout):
        return rank_desc
    plane = Plane("a cache shape that needs a newer daemon on the sender", "uint8", 1, 1, "NHD")
    return replace(rank_desc, layout=Layout(rank_desc.layout.layers, 1, (plane,)))
