"""The shape of a model's cache: its layers' planes, and the groups that share a block table."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from kvxferd._core import checks, limits
from kvxferd._core.layout.rank import Rank
from kvxferd._core.layout.segments import Segment, block_bytes, segments_in
from kvxferd._core.layout.token_shard import TokenShard
from kvxferd._core.models.planes import planes_from
from kvxferd._core.planes import Plane, checked_planes

LAYOUT_VERSION = 2
_BLOCK_SIZE_MAX = 1 << 20


class Group(NamedTuple):
    name: str
    block_size: int  # the tokens of one entry of its table, over all the ranks that share them
    window: int | None
    state: bool
    whole: bool  # some of its planes move only as whole blocks
    dcp_size: int = 1
    chunked: bool = False  # its window starts at the last multiple of that size

    @property
    def rows(self) -> int:
        """The tokens in one rank's block."""
        return self.block_size // self.dcp_size

    def first_token(self, have: int, tokens: int) -> int:
        """The first of tokens [have, tokens) that moves."""
        if self.window is None:
            return have
        return max(have, tokens - (tokens % self.window if self.chunked else self.window))

    def entries(self, have: int, tokens: int) -> range:
        """The part of a block table that tokens [have, tokens) move from or to."""
        if self.state:
            return range(int(have < tokens))
        end = -(-tokens // self.block_size)
        return range(
            self.first_token(have, tokens) // self.block_size if have < tokens else end, end
        )


class Layout(
    msgspec.Struct,
    frozen=True,
    cache_hash=True,
    omit_defaults=True,
    rename=lambda field: field.lstrip("_"),
):
    """The shape of a model's paged KV cache. Build one with a method of this class."""

    layers: int
    block_size: int
    _planes: tuple[Plane, ...]
    _layer_planes: tuple[tuple[int, ...], ...] = ()  # by number; none if every layer has them all
    _block_sizes: tuple[tuple[str, int], ...] = ()  # of the groups that have another
    _dcp_sizes: tuple[tuple[str, int], ...] = ()  # of the groups that are sharded by token
    _dcp_interleave: int = 1
    _chunked: tuple[str, ...] = ()  # groups

    def __post_init__(self) -> None:
        for field, high in (("layers", limits.LAYERS_MAX), ("block_size", _BLOCK_SIZE_MAX)):
            value = checks.integer(field, getattr(self, field), 1, high)
            msgspec.structs.force_setattr(self, field, value)
        count = sum(len(plane._sections) or 1 for plane in self._planes)
        checks.integer("the number of different planes and parts", count, 1, limits.PLANES_MAX)
        if self._layer_planes and (
            len(self._layer_planes) != self.layers
            or set().union(*self._layer_planes) != set(range(len(self._planes)))
        ):
            raise ValueError("the layers do not list the layout's planes")
        for name, size in self._block_sizes:
            checks.integer(f"the block_size of {checks.brief(name)}", size, 1, _BLOCK_SIZE_MAX)
            if name not in _paged_groups(self._planes)[1:]:
                raise ValueError(f"{checks.brief(name)} is no group with a block_size of its own")
        self._check_dcp()
        for name in self._chunked:
            if name not in _paged_groups(p for p in self._planes if p._window is not None):
                raise ValueError(
                    f"chunked names {checks.brief(name)}, which is no group with a window"
                )
        checks.integer("the number of groups", len(groups_of(self)), 1, limits.GROUPS_MAX)
        for plane in self._planes:
            size = block_bytes(plane, Rank(), group_of(self, plane).rows)
            checks.integer(f"the bytes in a block of {plane.name}", size, 1, limits.BLOCK_BYTES_MAX)
        segments_of(self, Rank())

    def _check_dcp(self) -> None:
        interleave = checks.integer("dcp_interleave", self._dcp_interleave, 1, _BLOCK_SIZE_MAX)
        for name, ranks in self._dcp_sizes:
            if name not in _full_groups(self._planes):
                raise ValueError(
                    f"dcp_size names {checks.brief(name)}, which is no group that keeps every token"
                )
            size = dict(self._block_sizes).get(name, self.block_size)
            checks.integer("dcp_size", ranks, 2, min(limits.RANKS_MAX, _BLOCK_SIZE_MAX // size))
            if size % interleave:
                raise ValueError(f"dcp_interleave {interleave} must divide the block_size, {size}")

    @classmethod
    def attention(
        cls,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        block_size: int = 16,
        dtype: Any = "bfloat16",
        order: str = "NHD",
    ) -> "Layout":
        """Planes "k" and "v" in every layer.

        `layers` and `kv_heads` are the model's totals. NHD is [blocks, tokens, heads, dim]; HND
        swaps the middle two. `dtype` is a name or a torch dtype.
        """
        planes = tuple(Plane(name, dtype, kv_heads, head_dim, order) for name in ("k", "v"))
        return cls(layers, block_size, planes)

    @classmethod
    def of(
        cls,
        layers: Sequence[Sequence[Plane]],
        *,
        block_size: int | Mapping[str, int] = 16,
        dcp_size: int | Mapping[str, int] = 1,
        dcp_interleave: int = 1,
        chunked: Sequence[str] = (),
    ) -> "Layout":
        """Any cache: the planes of each of the model's layers. A layer may have none.

        `block_size` is one for all groups, or {group: size} for each group that is not a state.
        With a `dcp_size`, that many neighbouring TP ranks take `dcp_interleave` tokens each, in
        turn. It is one for all groups that keep every token, or {group: size}. The groups in
        `chunked` have chunked local attention, with their window as the chunk's size.
        """
        if not isinstance(chunked, list | tuple):
            raise ValueError(f"chunked must be a list of groups, not {checks.brief(chunked)}")
        if not isinstance(layers, list | tuple):
            raise ValueError(
                f"layers must be a list of lists of planes, not {checks.brief(layers)}"
            )
        checks.integer("the number of layers", len(layers), 1, limits.LAYERS_MAX)
        numbers: dict[Plane, int] = {}
        listed = tuple(
            tuple(numbers.setdefault(p, len(numbers)) for p in checked_planes(f"layer {i}", planes))
            for i, planes in enumerate(layers)
        )
        if set(listed) == {tuple(numbers.values())}:
            listed = ()
        more = *_dcp_fields(numbers, dcp_size, dcp_interleave), tuple(chunked)
        if not isinstance(block_size, Mapping):
            return cls(len(layers), block_size, tuple(numbers), listed, (), *more)
        paged = _paged_groups(numbers)
        if set(block_size) != set(paged) or not paged:
            raise ValueError(
                f"block_size must name the groups {paged}, not {checks.brief(block_size)}"
            )
        sizes = {g: checks.integer("block_size", block_size[g], 1, _BLOCK_SIZE_MAX) for g in paged}
        others = tuple((name, size) for name, size in sizes.items() if size != sizes[paged[0]])
        return cls(len(layers), sizes[paged[0]], tuple(numbers), listed, others, *more)

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        block_size: int | Mapping[str, int] = 16,
        dtype: Any = None,
        order: str = "NHD",
    ) -> "Layout":
        """The cache of a Hugging Face model, from its config object or its config.json as a dict.

        `dtype` is by default the config's. A config that does not give the cache exactly raises
        ValueError with the key at fault.
        """
        return cls.of(planes_from(config, dtype, order), block_size=block_size)

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of its block tables, in the order in which the layers bring them up."""
        return tuple(group.name for group in groups_of(self))


def _paged_groups(planes: Iterable[Plane]) -> list[str]:
    return list(dict.fromkeys(plane.group for plane in planes if plane._form != "state"))


def _full_groups(planes: Iterable[Plane]) -> list[str]:
    return _paged_groups(plane for plane in planes if plane._window is None)


def _dcp_fields(
    planes: Iterable[Plane], sizes: Any, interleave: Any
) -> tuple[tuple[tuple[str, int], ...], int]:
    def checked(size: Any) -> int:
        return checks.integer("dcp_size", size, 1, limits.RANKS_MAX)

    if not isinstance(sizes, Mapping):
        sizes = dict.fromkeys(_full_groups(planes), checked(sizes))
    interleave = checks.integer("dcp_interleave", interleave, 1, _BLOCK_SIZE_MAX)
    sharded = tuple((name, checked(size)) for name, size in sizes.items() if checked(size) > 1)
    return sharded, interleave if sharded else 1


def is_sharded_by_token(layout: Layout) -> bool:
    return bool(layout._dcp_sizes)


@functools.lru_cache(maxsize=limits.PEERS_MAX)
def version_of(layout: Layout) -> int:
    """The lowest that has all its fields. A daemon that skipped one would move wrong bytes."""
    has_rows = any(plane._rows > 1 for plane in layout._planes)
    return 2 if layout._dcp_sizes or layout._chunked or has_rows else 1


def planes_of(layout: Layout, layer: int) -> tuple[Plane, ...]:
    if not layout._layer_planes:
        return layout._planes
    return tuple(layout._planes[number] for number in layout._layer_planes[layer])


@functools.lru_cache(maxsize=limits.PEERS_MAX)
def groups_of(layout: Layout) -> tuple[Group, ...]:
    groups: dict[str, Group] = {}
    sizes, dcp_sizes = dict(layout._block_sizes), dict(layout._dcp_sizes)
    for plane in layout._planes:
        ranks = dcp_sizes.get(plane.group, 1)
        size = sizes.get(plane.group, layout.block_size) * ranks
        state, chunked = plane._form == "state", plane.group in layout._chunked
        new = Group(plane.group, size, plane._window, state, False, ranks, chunked)
        known = groups.setdefault(new.name, new)
        if (known.window, known.state) != (new.window, new.state):
            raise ValueError(
                f"{plane.name} differs from the other planes of group {new.name!r} in its window, "
                f"or in being a state: give it another group"
            )
        if plane._form in ("blocks", "opaque"):
            groups[new.name] = known._replace(whole=True)
    return tuple(groups.values())


def group_of(layout: Layout, plane: Plane) -> Group:
    return groups_of(layout)[layout.groups.index(plane.group)]


def main_group(layout: Layout) -> Group:
    """The one that an engine's only block table is for: one of all tokens, if there is any."""
    return min(groups_of(layout), key=lambda group: (group.state, group.window is not None))


@functools.lru_cache(maxsize=limits.PEERS_MAX)
def segments_of(layout: Layout, rank: Rank) -> tuple[tuple[Segment, ...], ...]:
    """For each of the model's layers, in the order of their names."""
    by_plane = {plane: _segments_in(layout, plane, rank) for plane in layout._planes}
    by_planes: dict[tuple[Plane, ...], tuple[Segment, ...]] = {}
    layers = [planes_of(layout, layer) for layer in range(layout.layers)]
    for layer, planes in enumerate(layers):
        if planes in by_planes:
            continue
        found = [segment for plane in planes for segment in by_plane[plane]]
        name = f"the number of planes and parts in layer {layer}"
        checks.integer(name, len(found), 0, limits.PLANES_PER_LAYER_MAX)
        for names in ([plane.name for plane in planes], [segment.name for segment in found]):
            if len(set(names)) < len(names):
                raise ValueError(f"a name stands twice among the planes of layer {layer}: {names}")
        scaled = {plane.group for plane in planes if plane._form not in ("blocks", "state")}
        alone = [p.name for p in planes if p._form == "blocks" and p.group not in scaled]
        if scaled and alone:
            raise ValueError(f"{alone[0]} in layer {layer} must be in the group of what it scales")
        by_planes[planes] = tuple(sorted(found, key=lambda segment: segment.name))
    return tuple(by_planes[planes] for planes in layers)


def _segments_in(layout: Layout, plane: Plane, rank: Rank) -> list[Segment]:
    group = group_of(layout, plane)
    interleave = layout._dcp_interleave if group.dcp_size > 1 else 1
    shard = TokenShard(rank.tp % group.dcp_size, group.dcp_size, interleave)
    return segments_in(plane, rank, group.rows, shard, group.chunked)


def stage_layers(layout: Layout, rank: Rank, layers: Any = None) -> range:
    """The layers of a pipeline stage: those given, or an even share."""
    if layers is None:
        total, stages = layout.layers, rank.pp_size
        layers = range(rank.pp * total // stages, (rank.pp + 1) * total // stages)
    if not (
        isinstance(layers, range)
        and layers.step == 1
        and 0 <= layers.start < layers.stop <= layout.layers
    ):
        raise ValueError(
            f"a rank's layers must be a non-empty range within range({layout.layers}), "
            f"not {checks.brief(layers)}"
        )
    return layers
