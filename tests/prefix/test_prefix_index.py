"""The prefix pool's pure parts: the index, its memory, and where a rank's heads lie."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvxferd import Layout, Rank
from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.prefix.entry_plan import all_head_bits, entry_bytes, entry_plan, head_bits
from kvxferd._core.prefix.extents import Extents
from kvxferd._core.prefix.index import PrefixIndex

LAYOUT = Layout.attention(layers=2, kv_heads=2, head_dim=16)  # 4 KiB an entry
WIDE = Layout.attention(layers=2, kv_heads=2, head_dim=48)
ENTRY = entry_bytes(LAYOUT)


def rank_desc(model="m", layout=LAYOUT, **rank):
    return RankDescriptor(model, "default", Rank(**rank), layout, 0, layout.layers)


def chain(name, length):
    return [f"{name}{depth}".encode() for depth in range(length)]


def save(index, keys, first_block=0, slot=None, by=None):
    held = index.begin_save(by or rank_desc(), keys, first_block, slot)
    index.release(held, succeeded=True)
    return len(held.entries)


def held(index, keys):
    """Without touching them."""
    present = {entry.key for entry in index._by_age}
    return "".join("x" if key in present else "." for key in keys)


def test_the_least_recently_used_prefix_loses_its_tail_first():
    index = PrefixIndex(6 * ENTRY)
    a, b = chain("a", 3), chain("b", 3)
    save(index, a)
    save(index, b)
    assert index.lookup("m", LAYOUT, a) == 3
    save(index, chain("c", 2))
    assert (held(index, a), held(index, b), index.evictions) == ("xxx", "x..", 2)


@pytest.mark.parametrize("link", ["slot", "lookup"])
def test_a_later_chunk_goes_before_the_chunk_that_it_continues(link):
    index = PrefixIndex(6 * ENTRY)
    a = chain("a", 4)
    save(index, a[:2], slot=1)
    save(index, chain("b", 2), slot=2)
    if link == "lookup":
        index.lookup("m", LAYOUT, a)
    save(index, a[2:], first_block=2, slot=1 if link == "slot" else 9)
    save(index, chain("c", 3))
    assert held(index, a) == "xxx."


def test_a_save_larger_than_the_pool_keeps_its_beginning_and_the_prefix_before_it():
    index = PrefixIndex(4 * ENTRY)
    a = chain("a", 9)
    save(index, a[:2])
    assert save(index, a[2:], first_block=2) == 2
    assert index.lookup("m", LAYOUT, a) == 4


def test_a_block_too_large_for_the_pool_evicts_nothing():
    index = PrefixIndex(2 * ENTRY)
    save(index, chain("a", 2))
    assert save(index, chain("b", 1), by=rank_desc(layout=WIDE)) == 0
    assert index.lookup("m", LAYOUT, chain("a", 2)) == 2


def test_the_number_of_entries_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "POOL_ENTRIES_MAX", 3)
    index = PrefixIndex(9 * ENTRY)
    save(index, chain("a", 2))
    assert (save(index, chain("b", 5)), len(index)) == (3, 3)


RANK_DESCS = [
    rank_desc(),
    rank_desc(tp=0, tp_size=2),
    rank_desc(tp=1, tp_size=2),
    rank_desc(tp=3, tp_size=4),
    rank_desc(layout=WIDE),
    rank_desc("other"),
]
STEPS = st.tuples(
    st.sampled_from(["save", "save", "load", "succeed", "succeed", "fail", "flush"]),
    st.sampled_from(RANK_DESCS),
    st.sampled_from("ab"),
    st.integers(0, 2),
    st.integers(1, 4),
)


@settings(max_examples=300)
@given(st.lists(STEPS, min_size=10, max_size=60))
def test_a_load_finds_only_what_whole_saves_put_there_and_nothing_leaks(steps):
    index = PrefixIndex(9 * ENTRY)
    memory, reservations, era = {}, [], dict.fromkeys(["m", "other"], 0)

    def places(entry, parts):
        bits = [bit for bit in range(8) if parts >> bit & 1]
        pages = [at for start, size in entry.runs for at in range(start, start + size, 4096)]
        return itertools.product(pages, bits)

    def check(held, content):
        for entry, wanted in zip(held.entries, content, strict=True):
            assert {memory.get(place) for place in places(entry, 0xFF)} == {wanted}

    for action, who, name, first, count in steps:
        keys = chain(name, first + count)[first:]
        content = [(who.model, era[who.model], who.layout, key) for key in keys]
        if action == "save":
            reservations.append((held := index.begin_save(who, keys, first, None), content))
            for position in held.written:  # until it ends, its part may hold anything
                memory |= dict.fromkeys(places(held.entries[position], held.heads), "half")
        elif action == "load" and not isinstance(held := index.begin_load(who, keys), int):
            reservations.append((held, content))
        elif action == "flush":
            index.flush(who.model)
            era[who.model] += 1
        elif action in ("succeed", "fail") and reservations:
            held, content = reservations.pop(first % len(reservations))
            for position in held.written if action == "succeed" else ():
                memory |= dict.fromkeys(
                    places(held.entries[position], held.heads), content[position]
                )
            index.release(held, action == "succeed")
        for held, content in reservations:
            if not held.heads:
                check(held, content)
    for held, _ in reservations:
        index.release(held, succeeded=False)
    assert save(index, chain("z", 9)) == 9
    index.flush("m")
    assert (index.used_bytes, len(index), index.models()) == (0, 0, [])


@given(st.lists(st.integers(-8, 8).filter(bool), max_size=80))
def test_extents_never_overlap_and_join_again(steps):
    extents, taken = Extents(40), []
    for step in steps:
        if 0 < step <= extents.free_bytes:
            taken.append(extents.take(step))
            assert sum(size for _, size in taken[-1]) == step
        elif taken:
            extents.give_back(taken.pop(step % len(taken)))
        used = [at for runs in taken for start, size in runs for at in range(start, start + size)]
        assert len(set(used) & set(range(40))) == len(used) == 40 - extents.free_bytes
    for runs in taken:
        extents.give_back(runs)
    assert extents.take(40) == [(0, 40)]


@pytest.mark.parametrize("order", ["NHD", "HND"])
@pytest.mark.parametrize("saved_at", [1, 2, 3, 6, 12])
@pytest.mark.parametrize("loaded_at", [1, 2, 3, 6, 12])
def test_every_tp_size_finds_its_heads(order, saved_at, loaded_at):
    layout = Layout.attention(
        layers=3, kv_heads=6, head_dim=2, block_size=4, dtype="int8", order=order
    )
    whole = np.arange(3 * 2 * 4 * 6 * 2).reshape(3, 2, 4, 6, 2)  # layer, plane, token, head, byte
    entry, parts = np.full(entry_bytes(layout), -1), 0

    def blocks(tp_size):
        for tp, (pp, layers) in itertools.product(range(tp_size), enumerate([(0, 1), (1, 2)])):
            who = RankDescriptor("m", "n", Rank(tp, tp_size, pp, 2), layout, *layers)
            place, first = entry_plan(who, saved_at), tp * 6 // tp_size
            for index, plane in itertools.product(range(len(place.layers)), range(2)):
                block = whole[who.layers[index], plane, :, first : first + max(6 // tp_size, 1)]
                layer_start, kind = place.layers[index]
                at = [
                    i
                    for start, size in place.kinds[kind][plane]
                    for i in range(start, start + size)
                ]
                block = block if order == "NHD" else block.swapaxes(0, 1)
                yield who, np.add(at, layer_start), block.flatten()

    for who, its_blocks in itertools.groupby(blocks(saved_at), key=lambda row: row[0]):
        for _, at, block in its_blocks:
            entry[at] = block
        parts |= head_bits(who)
        assert (parts == all_head_bits(layout)) == ((entry >= 0).sum() == whole.size)
    assert parts == all_head_bits(layout)
    assert all((entry[at] == block).all() for _, at, block in blocks(loaded_at))
