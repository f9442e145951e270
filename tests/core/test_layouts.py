"""Planes and layouts as callers describe them."""

import pytest

from kvxferd import Layout, Plane, Rank
from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import pack_rank_desc, unpack_rank_desc
from kvxferd._wire import encode


def plane(name="k", **changes):
    return Plane.per_token(name, **{"kv_heads": 2, "head_dim": 8, "dtype": "int8", **changes})


def state(**changes):
    return Plane.state("s", **{"shape": (6, 4), "dtype": "float32", **changes})


def opaque(name="o", **changes):
    keys = {"shape": (6, 4), "dtype": "int8", "format": "NZ", "shards": 2}
    return Plane.opaque(name, **keys | changes)


def rank_desc(layers, rank, held=None):
    return RankDescriptor("m", "n", rank, Layout.of(layers), 0, held or len(layers))


WRONG = {
    "name must be": lambda: plane("k[0]"),
    "dtype must be": lambda: plane(dtype="int4"),
    "window must be": lambda: plane(window=0),
    "group must be": lambda: plane(group=1),
    "format must be": lambda: opaque(format=None),
    "size in shape": lambda: opaque(shape=(4, 0)),
    "axis must be": lambda: state(axis=2),
    "add up to 5": lambda: state(parts=[1, (2, 2)]),
    "parts need an axis": lambda: state(axis=None, parts=[6]),
    "per must be": lambda: Plane.interleaved("kv", [plane(), plane("v")], per="token"),
    "differ only in": lambda: Plane.interleaved("kv", [plane(), plane("v", kv_heads=1)]),
    "number of parts of kv": lambda: Plane.interleaved("kv", [plane()]),
    "a plane's name": lambda: Plane.interleaved("", [plane(), plane("v")]),
    "the same head_dim": lambda: Plane.interleaved(
        "kv", [plane(), plane("v", head_dim=4)], per="block"
    ),
    "layer 0 must be a list": lambda: Layout.of([plane()]),
    "number of different planes": lambda: Layout.of([[]]),
    "parts in layer 0": lambda: Layout.of([[plane(f"p{n}") for n in range(17)]]),
    "number of groups": lambda: Layout.of([[plane(group=f"g{n}")] for n in range(17)]),
    "stands twice": lambda: Layout.of([[plane(), Plane.interleaved("kv", [plane(), plane("v")])]]),
    "another group": lambda: Layout.of([[plane(window=4)], [plane(window=8)]]),
    "must name the groups": lambda: Layout.of([[plane(), state()]], block_size={"state": 1}),
    "bytes in a block": lambda: Layout.of([[plane(head_dim=1 << 30)]]),
    "a part of 6 cannot be split": lambda: rank_desc([[state()]], Rank(0, 4)),
    "has 2 shards": lambda: rank_desc([[opaque()]], Rank()),
    "none of this rank's layers": lambda: rank_desc([[], [plane()]], Rank(pp_size=2), held=1),
}


@pytest.mark.parametrize("naming", WRONG)
def test_a_wrong_description_is_refused(naming):
    with pytest.raises(ValueError, match=naming):
        WRONG[naming]()


def test_groups_are_in_the_order_of_the_layers():
    layers = [[state()], [], [plane(window=4)], [plane(), plane("v", group="draft")]]
    assert Layout.of(layers).groups == ("state", "window", "full", "draft")


def test_the_longest_description_fits_in_a_peers_message():
    label = lambda number: f"{number:0{limits.LABEL_CHARS_MAX}}"  # noqa: E731
    worst = {"dtype": "float8_e4m3fnuz", "window": limits.INT32_MAX, "shards": 1000}
    worst |= {"shape": (10, 10, 10, 10, 10, 10, 1, 1), "format": label(0)}
    planes = [opaque(label(n), group=label(n % 16), **worst) for n in range(limits.PLANES_MAX)]
    layers = [planes[:16], planes[16:32], planes[32:48]] + [planes[48:]] * (limits.LAYERS_MAX - 3)
    layout = Layout.of(layers, block_size={label(n): 1_000_000 + n for n in range(16)})
    name, rank = "\1" * limits.NAME_BYTES_MAX, Rank(999, 1000, 4095, 4096, 4095, 4096)
    longest = RankDescriptor(name, name, rank, layout, 100, 400)
    packed = pack_rank_desc(longest)
    pull = messages.Pull(1 << 46, name, packed, 1 << 30, 1 << 30, bytes(limits.TAG_BYTES_MAX))
    assert len(encode(pull)) <= limits.PEER_MESSAGE_BYTES_MAX
    assert unpack_rank_desc(bytes(packed)) == longest


def test_scales_are_in_the_group_of_what_they_scale():
    k = Plane.per_token("k", kv_heads=1, head_dim=4, dtype="int8")
    with pytest.raises(ValueError, match="s in layer 0 must be in the group"):
        Layout.of([[k, Plane.per_block("s", kv_heads=1, dtype="float32", group="scales")]])
