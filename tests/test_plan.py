"""The planner, against a copy that goes token by token."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvxferd import Layout, Rank
from kvxferd._core.layout import blocks_for
from kvxferd._core.parts import part_between
from kvxferd._core.party import Party
from kvxferd._core.plan import is_plain, plan, plan_part

LAYERS = 4


@st.composite
def engines(draw, kv_heads):
    tp_size = draw(st.sampled_from([n for n in range(1, 14) if n > kv_heads or kv_heads % n == 0]))
    edges = [0, *sorted(draw(st.sets(st.integers(1, LAYERS - 1), max_size=2))), LAYERS]
    shape = {"block_size": draw(st.integers(1, 12)), "order": draw(st.sampled_from(["NHD", "HND"]))}
    layout = Layout.attention(layers=LAYERS, kv_heads=kv_heads, head_dim=2, dtype="int8", **shape)
    return [
        Party("m", "n", Rank(tp, tp_size, pp, len(edges) - 1), layout, first, end - first)
        for pp, (first, end) in enumerate(itertools.pairwise(edges))
        for tp in range(tp_size)
    ]


def labels(party, tokens):
    """What each byte of the rank's blocks is: (token, head, byte) as one number."""
    layout, rank = party.layout, party.rank
    plane, size = layout._planes[0], layout.block_size
    first, count = rank.tp * plane.kv_heads // rank.tp_size, max(plane.kv_heads // rank.tp_size, 1)
    every = np.arange(blocks_for(layout, tokens) * size * plane.kv_heads * 2)
    blocks = every.reshape(-1, size, plane.kv_heads, 2)[:, :, first : first + count]
    return (blocks if plane.order == "NHD" else blocks.swapaxes(1, 2)).reshape(len(blocks), -1)


def stream(party, its_plan):
    blocks, found = labels(party, its_plan.tokens), []
    for span in its_plan.planes[0]:
        for block, row, run in itertools.product(*map(range, (span.blocks, span.rows, span.runs))):
            at = span.offset + row * span.row_stride + run * span.run_stride
            found += blocks[span.first_block + block, at : at + span.run_bytes].tolist()
    return found


@settings(max_examples=300)
@given(st.data(), st.sampled_from([1, 2, 4, 6]), st.integers(0, 30), st.integers(1, 30))
def test_each_wanted_byte_comes_once_and_from_where_it_lies(data, kv_heads, have, more):
    senders, receivers = data.draw(engines(kv_heads)), data.draw(engines(kv_heads))
    receiver, tokens = data.draw(st.sampled_from(receivers)), have + more
    arrived = {layer: [] for layer in receiver.layers}
    for sender in senders:
        if (part := part_between(sender, receiver)) is None:
            continue
        read = plan_part(sender, receiver.layout, part, have, tokens)
        written = plan_part(receiver, sender.layout, part, have, tokens)
        if is_plain(sender, receiver, part):
            written = plan(receiver, have, tokens)
        bytes_ = stream(receiver, written)
        assert stream(sender, read) == bytes_
        assert sender.layers[read.first_layer] == receiver.layers[written.first_layer]
        assert len(read.planes[0]) <= 5
        for layer in receiver.layers[written.first_layer :][: read.layers]:
            arrived[layer] += bytes_
    mine = labels(receiver, tokens).flatten()
    wanted = sorted(mine[(have * kv_heads * 2 <= mine) & (mine < tokens * kv_heads * 2)].tolist())
    assert all(sorted(found) == wanted for found in arrived.values())


@given(st.sampled_from([1, 2, 4, 6]).flatmap(engines))
def test_between_equal_engines_each_rank_serves_its_twin_in_memory_order(ranks):
    for sender, receiver in itertools.product(ranks, ranks):
        part = part_between(sender, receiver)
        assert (part is not None) == (sender == receiver)
        if part is not None:
            assert is_plain(sender, receiver, part)
            whole = labels(sender, 2 * sender.layout.block_size)
            assert stream(sender, plan(sender, 0, 2 * sender.layout.block_size)) == list(whole.flat)
