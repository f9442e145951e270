"""The prefix pool's pure parts: what is a hit, and where heads and records lie."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shapes import Shape, kv, recurrent

from kvxferd import Layout, Rank
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.prefix import hits
from kvxferd._core.prefix.disk_plan import PAGE_BYTES, plan_reads, whole_pages
from kvxferd._core.prefix.entry_plan import (
    BlockPart,
    entry_bytes,
    part_bits,
    rank_bits,
    rank_plan,
    whole_part,
)
from kvxferd._core.prefix.parts import cover_from, parts_of
from kvxferd._core.prefix.store_plan import object_format


@pytest.mark.parametrize("order", ["NHD", "HND"])
@pytest.mark.parametrize("saved_at", [1, 2, 3, 6, 12])
@pytest.mark.parametrize("loaded_at", [1, 2, 3, 6, 12])
def test_every_tp_size_finds_its_heads(order, saved_at, loaded_at):
    layout = Layout.attention(
        layers=3, kv_heads=6, head_dim=2, block_size=4, dtype="int8", order=order
    )
    whole = np.arange(3 * 2 * 4 * 6 * 2).reshape(3, 2, 4, 6, 2)  # layer, plane, token, head, byte
    entry, parts = np.full(entry_bytes(layout, 0), -1), 0

    def blocks(tp_size):
        for tp, (pp, layers) in itertools.product(range(tp_size), enumerate([(0, 1), (1, 2)])):
            who = RankDescriptor("m", "n", Rank(tp, tp_size, pp, 2), layout, *layers)
            place, first = rank_plan(who, [saved_at]), tp * 6 // tp_size
            for index, plane in itertools.product(range(len(place.layers)), range(2)):
                block = whole[who.layers[index], plane, :, first : first + max(6 // tp_size, 1)]
                (layer_start,), kind = place.layers[index]
                at = [
                    i
                    for start, size in place.kinds[kind][plane][1]
                    for i in range(start, start + size)
                ]
                block = block if order == "NHD" else block.swapaxes(0, 1)
                yield who, np.add(at, layer_start), block.flatten()

    for who, its_blocks in itertools.groupby(blocks(saved_at), key=lambda row: row[0]):
        for _, at, block in its_blocks:
            entry[at] = block
        parts |= rank_bits(who, 0)
        assert (parts == part_bits(layout, 0, whole_part(layout))) == (
            (entry >= 0).sum() == whole.size
        )
    assert parts == part_bits(layout, 0, whole_part(layout))
    assert all((entry[at] == block).all() for _, at, block in blocks(loaded_at))


@given(st.data(), st.integers(1, 20), st.booleans(), st.sampled_from([2, 4, 6]))
def test_a_hit_is_the_longest_prefix_at_which_every_group_can_resume(data, window, chunked, size):
    layers = [kv(), kv(window=window), recurrent()]
    layers = layers[data.draw(st.integers(0, 1)) : data.draw(st.integers(2, 3))]
    sizes = {"full": 4, "window": size}
    sizes = {layer[0].group: sizes[layer[0].group] for layer in layers if layer[0].form != "state"}
    layout = Shape(layers, block_size=sizes, chunked=chunked).layout()
    places = st.sampled_from([hits.HERE] * 6 + [hits.ABSENT, hits.IN_STORE])
    held = [
        (g, bytearray(data.draw(st.lists(places, min_size=8 * g.per_key, max_size=8 * g.per_key))))
        for g in hits.pool_groups(layout)
    ]

    def resumes(keys, group, places):
        tokens = keys * np.lcm.reduce(list(sizes.values()))
        if group.group.state:
            return places[keys - 1] == hits.HERE
        first = max(tokens - (tokens % window if chunked else window), 0) * bool(group.group.window)
        return all(places[t // sizes[group.group.name]] == hits.HERE for t in range(first, tokens))

    search = hits.longest_hit(held, 8, hits.ON_DISK)
    with pytest.raises(StopIteration) as end:  # noqa: PT012
        while True:
            next(search)
    possible = [keys for keys in range(1, 9) if all(resumes(keys, *each) for each in held)]
    assert end.value.value == max(possible, default=0)


def ranks(layout, tps, tp_size, layers=range(4)):
    return [
        RankDescriptor("m", "n", Rank(tp, tp_size), layout, layers[0], len(layers)) for tp in tps
    ]


def test_a_node_writes_its_ranks_heads_in_the_fewest_parts():
    layout, every = Layout.attention(layers=4, kv_heads=4, head_dim=2), range(4)
    assert parts_of(ranks(layout, [2, 3], 4), 0) == (BlockPart(1, 2, every),)
    assert parts_of(ranks(layout, [1, 2], 4), 0) == (BlockPart(1, 4, every), BlockPart(2, 4, every))
    assert parts_of(ranks(layout, [0, 2, 4, 6], 8), 0) == (whole_part(layout),)
    assert parts_of(ranks(layout, [0, 1], 2, range(1, 3)), 0) == (BlockPart(0, 1, range(1, 3)),)


def test_a_layer_never_comes_from_two_ways_of_splitting_it():
    layout = Layout.attention(layers=4, kv_heads=4, head_dim=2)
    bits = part_bits(layout, 0, whole_part(layout))
    halves = [BlockPart(tp, 2, range(4)) for tp in range(2)]
    quarters = [BlockPart(tp, 4, range(4)) for tp in (2, 3)]
    stages = [BlockPart(0, 1, layers) for layers in (range(1), range(1, 4))]
    assert cover_from(layout, 0, bits, (halves[0], *quarters)) is None
    assert cover_from(layout, 0, bits, (halves[0], *stages)) == tuple(stages)
    assert cover_from(layout, 0, bits, (*halves, *stages)) == tuple(halves)


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.integers(0, 8), st.integers(1, 9)), min_size=1, max_size=5
    ),
    st.sampled_from([1, 7, 40]),
    st.sampled_from([20 << 10, 64 << 10, 1 << 20]),
    st.sampled_from([0, 1 << 20]),
)
def test_the_reads_from_a_disk_bring_each_record_once_in_whole_pages(
    batches, head_dim, bytes_max, last_bytes
):
    layout = Layout.attention(layers=5, kv_heads=2, head_dim=head_dim)
    fmt = object_format("", "m", layout, 0, whole_part(layout))
    size, runs, where, page = fmt.offsets[1], [], [], 0
    for count, position, blocks in batches:
        wanted = range(count)[position % count :][:blocks]
        runs.append((1, page, 0, count, wanted.start, len(wanted)))
        where += [[page * PAGE_BYTES + (r * count + n) * size for r in range(5)] for n in wanted]
        page += whole_pages(count * fmt.object_bytes) // PAGE_BYTES
    brought = []
    for stage in fmt.stages(range(5), bytes_max, last_bytes):
        for read in plan_reads(fmt, stage, runs, bytes_max):
            assert not any(number % PAGE_BYTES for _, *rest in read.ranges for number in rest)
            area = np.concatenate([np.arange(at, at + length) for _, at, length, _ in read.ranges])
            assert len(area) <= bytes_max
            assert area.max() < page * PAGE_BYTES
            for first, end, first_record, end_record, at in read.stretches:
                records = itertools.product(range(first_record, end_record), range(first, end))
                for n, (record, entry) in enumerate(records):
                    start = where[entry][record]
                    assert area[at + n * size] == start == area[at + (n + 1) * size - 1] - size + 1
                    brought.append((entry, record))
    assert sorted(brought) == list(itertools.product(range(len(where)), range(5)))


def test_stages_grow_up_to_a_size_and_halve_to_the_last():
    layout = Layout.attention(layers=32, kv_heads=1, head_dim=8)
    fmt = object_format("", "m", layout, 0, whole_part(layout))

    def lengths(*records):
        return [len(s) for s in fmt.stages(range(32), *(n * fmt.offsets[1] for n in records))]

    assert lengths(32) == lengths(32, 32) == [1, 3, 12, 16]
    assert lengths(10) == [1, 3, 10, 10, 8]
    assert lengths(32, 2) == [1, 3, 12, 8, 4, 2, 2]
    assert lengths(0, 0) == [1] * 32
