"""Caches of any shape, with what each byte means worked out by code that shares none with ours."""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from kvxferd import Layout, Plane, Rank


@dataclass
class Spec:
    """A plane, as the manual describes it."""

    form: str  # token, head, stacked, block, opaque or state
    name: str
    heads: int = 1
    dims: dict = field(default_factory=dict)  # of each of the planes that it holds
    dtype: str = "bfloat16"
    order: str = "NHD"
    window: int | None = None
    shape: tuple = ()
    axis: int | None = 0
    parts: tuple = ()  # (heads, width)
    format: str = "packed"
    rows: int = 1  # of a plane per block

    @property
    def group(self):
        return "state" if self.form == "state" else "window" if self.window else "full"

    def plane(self):
        name, paged = self.name, {"dtype": self.dtype, "window": self.window}
        if self.form == "state":
            parts = [n if width == 1 else (n, width) for n, width in self.parts] or None
            return Plane.state(
                name, shape=self.shape, dtype=self.dtype, axis=self.axis, parts=parts
            )
        if self.form == "opaque":
            packing = {"shape": self.shape, "format": self.format, "shards": self.heads}
            return Plane.opaque(name, **packing, **paged)
        if self.form == "block":
            rows = {"rows": self.rows} if self.rows > 1 else {}
            return Plane.per_block(
                name, kv_heads=self.heads, head_dim=self.dims[name], **paged | rows
            )
        planes = [
            Plane.per_token(inner, kv_heads=self.heads, head_dim=dim, order=self.order, **paged)
            for inner, dim in self.dims.items()
        ]
        if self.form == "token":
            return planes[0]
        return Plane.interleaved(name, planes, per="head" if self.form == "head" else "block")

    def block(self, rank, size):
        """The offset of each byte in the rank's block, shaped as its tensor and then the item."""
        heads, dims = len(held(rank, self.heads)), list(self.dims.values())
        grid = (size, heads) if self.order == "NHD" else (heads, size)
        if self.form == "state":
            return offsets(self._state(rank).shape)
        shape = {
            "stacked": (len(dims), *grid, *dims[:1]),
            "block": (*[self.rows] * (self.rows > 1), heads, *dims),
            "opaque": self.shape,
        }.get(self.form, (*grid, sum(dims)))
        return offsets((*shape, getattr(torch, self.dtype).itemsize))

    def elements(self, rank, size, begin, end):
        """For tokens [begin, end): a plane's name, a table entry, some offsets in that block, and
        numbers that tell those bytes from all others of the plane, on whichever rank."""
        block, heads = self.block(rank, size), np.array(held(rank, self.heads))

        def numbers(row, width):
            return (row * self.heads + heads[:, None]) * width + np.arange(width)

        if begin < end and self.form == "state":
            yield self.name, 0, block.ravel(), self._state(rank).ravel()
        elif begin < end and self.form in ("block", "opaque"):
            for entry in range(begin // size, (end - 1) // size + 1):
                width, first = block.size // len(heads) // self.rows, entry * self.rows
                labels = [numbers(first + row, width) for row in range(self.rows)]
                yield self.name, entry, block.ravel(), np.ravel(labels)
        elif begin < end:
            cuts = list(itertools.accumulate(self.dims.values()))[:-1]
            views = block if self.form == "stacked" else np.split(block, cuts, axis=2)
            for (name, view), token in itertools.product(
                zip(self.dims, views, strict=True), range(begin, end)
            ):
                row = view[token % size] if self.order == "NHD" else view[:, token % size]
                yield name, token // size, row.ravel(), numbers(token, row[0].size).ravel()

    def dealt(self, rank, size, begin, end, ranks, interleave):
        """As `elements`, where that many ranks share the tokens."""
        if self.form in ("block", "opaque"):
            if interleave == size:
                for name, entry, *rest in self.elements(rank, size, begin, end):
                    if entry % ranks == rank.tp % ranks:
                        yield name, entry // ranks, *rest
            else:
                for *place, labels in self.elements(rank, size * ranks, begin, end):
                    yield *place, labels * ranks + rank.tp % ranks
            return
        own = [t for t in range(end) if t // interleave % ranks == rank.tp % ranks]
        for position, token in enumerate(own):
            if token >= begin:
                places = self.elements(rank, size, position, position + 1)
                labels = self.elements(rank, size, token, token + 1)
                yield from ((*a[:3], b[3]) for a, b in zip(places, labels, strict=True))

    def _state(self, rank):
        whole = offsets((*self.shape, getattr(torch, self.dtype).itemsize))
        if self.axis is None:
            return whole
        columns, start = [], 0
        for heads, width in self.parts or [(self.shape[self.axis], 1)]:
            columns += [
                start + head * width + i for head in held(rank, heads) for i in range(width)
            ]
            start += heads * width
        return whole.take(columns, self.axis % len(self.shape))


def offsets(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def held(rank, total):
    if total < rank.tp_size:
        return [rank.tp * total // rank.tp_size]
    return np.array_split(range(total), rank.tp_size)[rank.tp].tolist()


def token(name, heads, dim, **options):
    return Spec("token", name, heads, {name: dim}, **options)


def kv(heads=4, k=8, v=8, **options):
    return [token("k", heads, k, **options), token("v", heads, v, **options)]


def joined(form, planes):
    dims = {plane.name: plane.dims[plane.name] for plane in planes}
    return replace(planes[0], form=form, name="+".join(dims), dims=dims)


def scale(name, heads=4, dim=1, dtype="float32", **options):
    return Spec("block", name, heads, {name: dim}, dtype, **options)


def mla():
    return [token("latent", 1, 32), token("rope", 1, 8)]


def recurrent(parts=((8, 1), (8, 1), (16, 1))):
    width = sum(heads * size for heads, size in parts)
    return [
        Spec("state", "conv", shape=(3, width), axis=1, parts=parts),
        Spec("state", "ssm", dtype="float32", shape=(4, 5, 6)),
    ]


@dataclass
class Shape:
    """An engine: its cache, and how its ranks split it."""

    layers: list
    tp_size: int = 1
    block_size: int | dict = 16
    stages: list | None = None  # of ranges
    dcp_size: int = 1  # of the group "full"
    interleave: int = 1
    chunked: bool = False  # the group "window"

    def first_token(self, spec, tokens):
        if spec.window and self.chunked:
            return tokens // spec.window * spec.window
        return tokens - (spec.window or tokens)

    def entry_tokens(self, group):
        return self.size(group) * (self.dcp_size if group == "full" else 1)

    def size(self, group):
        return (
            self.block_size.get(group, 1) if isinstance(self.block_size, dict) else self.block_size
        )

    def layout(self):
        layers = [[spec.plane() for spec in layer] for layer in self.layers]
        more = {"dcp_size": self.dcp_size, "dcp_interleave": self.interleave}
        more["chunked"] = ["window"] * self.chunked
        return Layout.of(layers, block_size=self.block_size, **more)

    def ranks(self):
        stages = self.stages or [range(len(self.layers))]
        return [
            (Rank(tp, self.tp_size, pp, len(stages)), layers)
            for pp, layers in enumerate(stages)
            for tp in range(self.tp_size)
        ]

    def elements(self, spec, rank, begin, end, tokens):
        """Those of tokens [begin, end) that move for a request of `tokens`."""
        begin = max(begin, self.first_token(spec, tokens))
        size = self.size(spec.group)
        if spec.group == "full" and self.dcp_size > 1:
            return spec.dealt(rank, size, begin, end, self.dcp_size, self.interleave)
        return spec.elements(rank, size, begin, end)


def random_pair(rng, tp_sizes=(1, 2, 3, 4, 6), paged_only=False):
    """Two engines that can exchange KV, and a number that `have` must be a multiple of."""
    tps, window = rng.choices(tp_sizes, k=2), rng.randint(1, 30)
    counts = [n for n in (1, 2, 3, 4, 6, 12) if all(n < tp or n % tp == 0 for tp in tps)]
    windows = [None] if paged_only else [None, None, window]
    kinds = [_random_layer(rng, counts, min(tps), rng.choice(windows), paged_only) for _ in "abc"]
    layers = [kinds[0], *rng.choices([*kinds, []], k=rng.randint(0, 4))]
    rng.shuffle(layers)
    specs = [spec for layer in layers for spec in layer]
    groups = sorted({spec.group for spec in specs} - {"state"})
    whole = {s.group: rng.choice([1, 4, 6]) for s in specs if s.form in ("block", "opaque")}

    def side(tp_size):
        sizes = {group: whole.get(group, rng.choice([1, 2, 3, 4, 8, 12, 16])) for group in groups}
        filled = [number for number, layer in enumerate(layers) if layer][1:]
        edges = [0, *sorted(rng.sample(filled, min(len(filled), rng.randint(0, 2)))), len(layers)]
        stages = list(itertools.starmap(range, itertools.pairwise(edges)))
        return Shape([_stored(rng, layer) for layer in layers], tp_size, sizes or 16, stages)

    return side(tps[0]), side(tps[1]), math.lcm(*whole.values())


def random_dcp_pair(rng, tp_sizes=(1, 2, 4, 6, 8)):
    """As `random_pair`, with one side or both sharded by token."""
    tps = rng.sample([rng.choice(tp_sizes), rng.choice(tp_sizes[1:])], 2)
    heads = rng.choice([1, 1, 2]) if min(tps) >= 4 else 1
    choices = [[n for n in range(1, tp + 1) if tp % (n * heads) == 0] for tp in tps]
    while max(dcps := [rng.choice(each) for each in choices]) == 1:
        pass
    sizes = rng.choices([1, 2, 4, 6, 8, 16], k=2)
    runs = [rng.choice([n for n in range(1, size + 1) if size % n == 0]) for size in sizes]
    layers = [kv(heads, 2, 2), [token(name, heads, 3) for name in ("latent", "rope")]]
    layers += rng.choice([[], [kv(heads, 1, 1, window=5)], [recurrent(((24, 1),))[:1]]])
    step = 1
    if rng.random() < 0.4:  # whole blocks need equal sharding, or a block's tokens side by side
        whole = Spec("opaque", "packed", heads, shape=(3,)), scale("rows", heads, 2, rows=3)
        layers.append([rng.choice(whole)])
        sizes[1], runs = sizes[0], [sizes[0]] * 2
        if common := [n for n in choices[0][1:] if n in choices[1] and rng.random() < 0.5]:
            dcps, runs = [common[0]] * 2, [1, 1]
        step = sizes[0] * dcps[1]
    sides = (
        Shape([_stored(rng, layer) for layer in layers], tp, size, None, dcp, run)
        for tp, size, dcp, run in zip(tps, sizes, dcps, runs, strict=True)
    )
    return *sides, step


def _random_layer(rng, counts, shards, window, paged_only):
    dtype, heads = rng.choice(["int8", "bfloat16", "float32"]), rng.choice(counts)
    dim, other = rng.randint(1, 5), rng.choice(counts)
    paged = {"dtype": dtype, "window": window}
    parts = tuple((rng.choice(counts), rng.randint(1, 3)) for _ in range(rng.randint(1, 3)))
    shape, axis = [rng.randint(1, 3), rng.randint(1, 3)], rng.randrange(3)
    shape.insert(axis, sum(count * width for count, width in parts))
    choices = [
        kv(heads, dim, dim, **paged),
        [token(name, heads, rng.randint(1, 5), **paged) for name in ("latent", "rope", "extra")],
        [token("indexer", other, 3, dtype="uint8", window=window)],
        [scale("scale", other, rng.randint(1, 2), window=window)],
        [Spec("opaque", "packed", rng.randint(1, shards), shape=(2, dim, 3), **paged)],
        [Spec("state", "conv", dtype=dtype, shape=tuple(shape), axis=axis, parts=parts)],
        [Spec("state", "ssm", shape=(dim, other), axis=rng.choice([-1, None]))],
    ]
    picked = rng.sample(choices[: 5 if paged_only else 7], rng.randint(1, 3))
    return [spec for specs in picked for spec in specs]


def _stored(rng, layer):
    """The same planes in other tensors, orders and places."""
    stored, order = [], rng.choice(["NHD", "HND"])
    specs = [replace(spec, order=order) if spec.form == "token" else spec for spec in layer]
    for names, forms in ((("k", "v"), ["head", "stacked"]), (("latent", "rope"), ["head"])):
        found = [spec for spec in specs if spec.name in names]
        if found and rng.random() < 0.5:
            stored.append(joined(rng.choice(forms), rng.sample(found, 2)))
            specs = [spec for spec in specs if spec.name not in names]
    return rng.sample(stored + specs, len(stored) + len(specs))
