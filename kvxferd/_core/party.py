"""Who takes part in a transfer, and whether two parties fit each other."""

from dataclasses import dataclass

from kvxferd._core import checks
from kvxferd._core.layout import Layout, Rank, layout_fields, planes_of, stage_layers

EngineKey = tuple[str, str, int]
Shard = tuple[int, int]


@dataclass(frozen=True)
class Party:
    """One rank and its cache."""

    model: str
    name: str
    rank: Rank
    layout: Layout
    first_layer: int
    layer_count: int

    def __post_init__(self) -> None:
        checks.text("model", self.model)
        checks.text("name", self.name)
        stage_layers(self.layout, self.rank, self.layers)
        for plane in planes_of(self.layout):
            plane.heads_on(self.rank)

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layer_count)

    @property
    def engine(self) -> EngineKey:
        """Shared by the ranks that serve the same requests. Each DP rank has its own."""
        return self.model, self.name, self.rank.dp

    @property
    def shard(self) -> Shard:
        """Which part of a request's KV the rank holds."""
        return self.rank.pp, self.rank.tp

    @property
    def shard_count(self) -> int:
        return self.rank.pp_size * self.rank.tp_size


def difference(sender: Party, receiver: Party) -> str | None:
    """Names the first field that keeps these two from exchanging KV, with both values."""
    pairs: list[tuple[str, object, object]] = [("model", sender.model, receiver.model)]
    if sender.layout != receiver.layout:
        theirs = layout_fields(receiver.layout)
        pairs += [
            (key, mine, theirs.get(key)) for key, mine in layout_fields(sender.layout).items()
        ]
    for field, sent, wanted in pairs:
        if sent != wanted:
            return f"{field} differs: the sender has {sent!r}, the receiver {wanted!r}"
    return None
