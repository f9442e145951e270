"""Puts a message so that a reader of an older version takes it rightly."""

import functools

from msgspec.structs import replace

from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout import Layout, is_basic
from kvxferd._core.messages import Detached, Message, Want, pack_party, unpack_party
from kvxferd._core.party import Party
from kvxferd._core.planes import Plane

_REASONS_FROM_VERSION_2 = (Reason.DEVICE, Reason.EVICTED, Reason.POOL_FULL)


def for_version(message: Message, version: int | None) -> Message:
    if version is None or version >= 3:
        return message
    if isinstance(message, Want | Detached):
        message = replace(message, party=pack_party(_basic(unpack_party(bytes(message.party)))))
    failure = getattr(message, "failure", None)
    if version == 1 and failure is not None and failure.reason in _REASONS_FROM_VERSION_2:
        older = Failure(Reason.STEP_FAILED, f"{failure.reason.value}: {failure.detail}")
        message = replace(message, failure=older)
    return message


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def _basic(party: Party) -> Party:
    """An older daemon would skip the fields that it does not know, and misread the layout. So it
    gets one that fits no sender, and then fails both sides with this plane's name."""
    if is_basic(party.layout):
        return party
    plane = Plane("a cache shape that needs a newer daemon on the sender", "uint8", 1, 1, "NHD")
    return replace(party, layout=Layout(party.layout.layers, 1, (plane,)))
