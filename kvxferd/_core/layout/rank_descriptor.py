"""Who takes part in a transfer, and whether two rank descriptors fit each other."""

import functools
import hashlib
from collections.abc import Hashable, Iterator

import msgspec

from kvxferd._core import checks, limits
from kvxferd._core.layout.layout import (
    Layout,
    group_of,
    groups_of,
    planes_of,
    segments_of,
    stage_layers,
    version_of,
)
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.segments import Segment, Traits, check_split

EngineKey = tuple[str, str, int]
Shard = tuple[int, int]


class RankDescriptor(msgspec.Struct, frozen=True, cache_hash=True, omit_defaults=True, dict=True):
    """One rank and its cache."""

    wire_model: str = msgspec.field(name="model")  # the only name that an older daemon reads
    name: str
    rank: Rank
    layout: Layout
    first_layer: int
    layer_count: int
    renamed_model: str | None = None  # if given, `wire_model` is the model's former name
    settings: tuple[tuple[str, str], ...] = ()  # in its engine's words, to explain a mismatch
    announces: bool = False  # its engine calls `send` as soon as a request arrives

    def __post_init__(self) -> None:
        checks.text("model", self.wire_model)
        checks.text("model", self.model)
        checks.settings(dict(self.settings))
        checks.text("name", self.name)
        stage_layers(self.layout, self.rank, self.layers)
        if not any(planes_of(self.layout, layer) for layer in self.layers):
            raise ValueError(f"none of this rank's layers, {self.layers}, has a plane")
        for plane in self.layout._planes:
            check_split(plane, self.rank, group_of(self.layout, plane).dcp_size)

    @functools.cached_property
    def model(self) -> str:
        return self.renamed_model or self.wire_model

    @property
    def former_model(self) -> str | None:
        return None if version_of(self.layout) > 1 else self.renamed_model and self.wire_model

    def shares_ids_with(self, other: "RankDescriptor") -> bool:
        """Ids are scoped by model, under either of its names."""
        return self.wire_model == other.wire_model or self.model == other.model

    @functools.cached_property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layer_count)

    @property
    def segments(self) -> tuple[tuple[Segment, ...], ...]:
        """For each of the model's layers, as this rank would hold them."""
        return segments_of(self.layout, self.rank)

    @functools.cached_property
    def engine(self) -> EngineKey:
        """Shared by the ranks that serve the same requests. Each DP rank has its own."""
        return self.model, self.name, self.rank.dp

    @functools.cached_property
    def shard(self) -> Shard:
        """Which part of a request's KV the rank holds."""
        return self.rank.pp, self.rank.tp

    @functools.cached_property
    def stage(self) -> Hashable:
        """Equal for the ranks that differ only in `tp`, in all that decides whom they fit."""
        place = self.rank.tp_size, self.rank.pp_size, self.rank.pp, self.layers
        return self.wire_model, self.renamed_model, self.layout, *place

    @functools.cached_property
    def shard_count(self) -> int:
        return self.rank.pp_size * self.rank.tp_size


def guarded_model(model: str) -> str:
    """The `wire_model` for a layout of version 2. With it, an older daemon reports a mismatch."""
    digest = hashlib.sha256(model.encode()).hexdigest()[:16]
    return f"of layout version 2, so upgrade the daemon ({digest})"


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def token_bytes(rank_desc: RankDescriptor) -> int:
    """In all of the rank's layers. It is an estimate: windows count in full, and states not."""
    segments = [segment for layer in rank_desc.layers for segment in rank_desc.segments[layer]]
    return sum(
        len(segment.heads)
        * segment.traits.rows
        * segment.head_bytes
        // ((segment.traits.block_size or 1) * segment.shard.ranks)
        for segment in segments
        if segment.traits.per != "request"
    )


@functools.lru_cache(maxsize=limits.PAIRS_KEPT)
def difference(sender: RankDescriptor, receiver: RankDescriptor) -> str | None:
    """Names the first field that keeps these two from exchanging KV, with both values."""
    for field, sent, wanted, where in _fields(sender, receiver):
        if sent != wanted:
            found = f"{field} differs{where}: the sender has {sent!r}, the receiver {wanted!r}"
            settings = _unequal_settings(sender, receiver)
            return f"{settings}. So {found}" if settings else found
    return None


def inputs_problem(sent: dict[str, bytes] | None, wanted: dict[str, bytes] | None) -> str | None:
    """Only what both sides name is compared, so that an older engine still pairs."""
    if sent and wanted:
        for name, digest in sent.items():
            if wanted.get(name, digest) != digest:
                return f"{name} differs: the two sides mean different prompts"
    return None


def tokens_problem(layout: Layout, sent: int, have: int, wanted: int) -> str | None:
    """Why a send of `sent` tokens cannot serve a receive of tokens [have, wanted)."""
    if have == wanted or wanted == sent:
        return None
    problem = f"tokens differs: the sender has {sent}, the receiver asks for {wanted}"
    if wanted > sent:
        return problem
    for group in groups_of(layout):
        if group.state:
            return f"{problem}, and recurrent state exists only for the sender's"
        if group.first_token(have, wanted) < group.first_token(0, sent):
            return f"{problem}, and the sender holds only its last window of {group.window}"
    return None


def _unequal_settings(sender: RankDescriptor, receiver: RankDescriptor) -> str:
    theirs = dict(receiver.settings)
    return "; ".join(
        f"{name} is {value} on the sender and {theirs[name]} on the receiver"
        for name, value in sender.settings
        if theirs.get(name, value) != value
    )


def _fields(
    sender: RankDescriptor, receiver: RankDescriptor
) -> Iterator[tuple[str, object, object, str]]:
    """Each is asked for only if those before it were equal."""
    # A former name tells less, so it counts only towards an engine that has no other.
    if (sender.renamed_model and receiver.renamed_model) or not sender.shares_ids_with(receiver):
        yield "model", sender.model, receiver.model, ""
    yield "layers", sender.layout.layers, receiver.layout.layers, ""
    pairs = list(zip(sender.segments, receiver.segments, strict=True))
    kinds = dict.fromkeys(pairs)
    for mine, theirs in kinds:
        where = f" in layer {pairs.index((mine, theirs))}" if len(kinds) > 1 else ""
        yield "planes", [s.name for s in mine], [s.name for s in theirs], where
        for one, other in zip(mine, theirs, strict=True):
            for field, sent, wanted in zip(Traits._fields, one.traits, other.traits, strict=True):
                yield f"{_called(field, one)} of {one.name}", sent, wanted, where


def _called(field: str, segment: Segment) -> str:
    if field == "kv_heads" and segment.traits.format is not None:
        return "parts" if segment.traits.per == "request" else "shards"
    if field == "format" and segment.traits.per == "request":
        return "axis"
    if field == "dcp":
        return "the sharding by token"
    return "what a row is kept for" if field == "per" else field


def title_of(desc: RankDescriptor) -> str:
    """For the log."""
    return f"tp={desc.rank.tp} pp={desc.rank.pp} dp={desc.rank.dp} of {desc.model!r}"
