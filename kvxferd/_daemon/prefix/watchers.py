"""The connections that have asked to hear of the blocks that this node gains and loses."""

from collections.abc import Callable

from kvxferd._core.protocol import client
from kvxferd._core.protocol.framing import Message
from kvxferd._daemon.prefix.placements import Placement

Tell = Callable[[Message], None]


class Watchers:
    """Each hears of all the blocks of its model and layout. It knows which of them it has named."""

    def __init__(self) -> None:
        self._placements: dict[Tell, Placement] = {}

    def __bool__(self) -> bool:
        return bool(self._placements)

    def add(self, tell: Tell, placement: Placement) -> None:
        self._placements[tell] = placement

    def remove(self, tell: Tell) -> None:
        self._placements.pop(tell, None)

    def tell(self, digest: bytes, tier: client.LocalTier, held: bool, keys: bytes) -> None:
        """`digest` is that of the blocks' object format."""
        for tell, placement in self._placements.items() if keys else ():
            for local in placement.groups:
                if digest in local.digests:
                    tell(client.Held(local.group.group.name, tier, held, keys))
