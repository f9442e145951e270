"""The planner, against a copy that goes token by token."""

import itertools
import random

import numpy as np
import pytest
from support.shapes import Shape, kv, random_dcp_pair, random_pair, recurrent, scale

from kvxferd import _native
from kvxferd._core.layout.rank_descriptor import RankDescriptor, difference
from kvxferd._core.planner import held_by, is_plain, part_between, serves, template_between


def plan_part(desc, other, part, *tokens):
    return template_between(desc, other, part).plan(*tokens)


def plan(desc, have, tokens):
    return plan_part(desc, desc, held_by(desc), have, tokens)


def rank_descs(shape):
    layout = shape.layout()
    return [RankDescriptor("m", "n", rank, layout, own[0], len(own)) for rank, own in shape.ranks()]


def pool(shape, rank_desc, have, tokens):
    """By layer and plane, [table entry, offset]: a number for each byte that moves, else -1."""
    planes = {}
    for layer in rank_desc.layers:
        names = sorted(name for spec in shape.layers[layer] for name in spec.dims or [spec.name])
        for spec in shape.layers[layer]:
            size = shape.size(spec.group)
            blocks = np.full((-(-tokens // size), spec.block(rank_desc.rank, size).size), -1)
            for name, entry, offsets, labels in shape.elements(
                spec, rank_desc.rank, have, tokens, tokens
            ):
                blocks[entry, offsets] = labels * len(names) + names.index(name)
            planes[layer, spec.name] = blocks
    return planes


def streams(rank_desc, its_plan, spans_max=5):
    """Each stream's layer and plane, and the table entry and the offset of each of its bytes."""
    _native.Plan(*its_plan)
    for layer, kind in enumerate(
        its_plan.layer_kinds, rank_desc.first_layer + its_plan.first_layer
    ):
        for segment, segment_plan in zip(
            rank_desc.segments[layer], its_plan.kinds[kind], strict=True
        ):
            assert len(segment_plan.spans) <= spans_max
            places = [np.zeros((2, 0), int)]
            for span in segment_plan.spans:
                counts = span.blocks, span.rows, span.runs, span.run_bytes
                block, row, run, byte = np.indices(counts).reshape(4, -1)
                offset = span.offset + row * span.row_stride + run * span.run_stride + byte
                places.append([span.first_block + block, offset])
            yield (layer, segment.plane.name), tuple(np.hstack(places))


@pytest.mark.parametrize("seed", range(150))
def test_each_wanted_byte_comes_once_and_from_where_it_lies(seed):
    rng = random.Random(seed)
    check_plans(rng, *random_pair(rng, (1, 2, 3, 4, 6, 8)), spans_max=5)


@pytest.mark.parametrize("seed", range(200))
def test_so_it_does_where_tokens_are_sharded(seed):
    rng = random.Random(seed)
    check_plans(rng, *random_dcp_pair(rng), spans_max=40)


def test_whether_a_shard_is_served_is_known_without_a_plan_for_every_block():
    (whole,), (_, shard) = (
        rank_descs(Shape([kv(1)], size, dcp_size=size, interleave=16)) for size in (1, 2)
    )
    assert [serves(shard, whole, 0, tokens) for tokens in (16, 17, 1 << 50)] == [False, True, True]


def check_plans(rng, sending, receiving, step, spans_max):
    have = rng.choice([0, rng.randint(0, 30) // step * step])
    tokens, receiver = have + rng.randint(1, 40), rng.choice(rank_descs(receiving))
    wanted = pool(receiving, receiver, have, tokens)
    found = {key: np.full_like(blocks, -1) for key, blocks in wanted.items()}
    moved = 0
    for sender in rank_descs(sending):
        assert difference(sender, receiver) is None
        if (part := part_between(sender, receiver)) is None:
            continue
        written = plan_part(receiver, sender, part, have, tokens)
        if is_plain(sender, receiver, part):
            written = plan(receiver, have, tokens)
        source = pool(sending, sender, have, tokens)
        sent = plan_part(sender, receiver, part, have, tokens, tokens)
        assert serves(sender, receiver, have, tokens) != sent.is_empty
        reads, writes = streams(sender, sent, spans_max), streams(receiver, written, spans_max)
        for (origin, read), (key, write) in zip(reads, writes, strict=True):
            assert (origin[0], len(read[0])) == (key[0], len(write[0]))
            found[key][write] = source[origin][read]
            moved += len(read[0])
    assert all(np.array_equal(found[key], wanted[key]) for key in wanted)
    assert moved == sum((blocks >= 0).sum() for blocks in wanted.values())
    assert moved == sum(len(at[0]) for _, at in streams(receiver, plan(receiver, have, tokens)))


@pytest.mark.parametrize("pair", [random_pair, random_dcp_pair])
@pytest.mark.parametrize("seed", range(20))
def test_between_equal_engines_each_rank_serves_its_twin_and_offers_nothing(seed, pair):
    ranks = rank_descs(pair(random.Random(seed))[0])
    for sender, receiver in itertools.product(ranks, ranks):
        part = part_between(sender, receiver)
        assert (part is not None) == (sender == receiver)
        assert part is None or is_plain(sender, receiver, part)


@pytest.mark.parametrize("order", ["NHD", "HND"])
def test_between_equal_planes_a_whole_block_is_one_run(order):
    (rank_desc,) = rank_descs(Shape([kv(order=order)]))
    (segment_plans,) = plan(rank_desc, 0, 1 << 20).kinds
    assert [segment_plan.spans for segment_plan in segment_plans] == [
        [(0, 1 << 16, 0, 1024, 1, 0, 1, 0)]
    ] * 2


def test_a_block_with_a_scale_is_final_only_when_the_sender_has_filled_it():
    (rank_desc,) = rank_descs(Shape([[*kv(), scale("scale")]]))
    for computed, final in ((20, 20), (25, 25), (100, 32)):
        (segment_plans,) = plan_part(
            rank_desc, rank_desc, held_by(rank_desc), 0, 20, computed
        ).kinds
        assert {segment_plan.tokens for segment_plan in segment_plans} == {final}


def test_a_state_is_final_only_with_the_last_token():
    (rank_desc,) = rank_descs(Shape([recurrent()]))
    (segment_plans,) = plan(rank_desc, 0, 100).kinds
    assert all(
        segment_plan.tokens == 100 and segment_plan.block_tokens > 99
        for segment_plan in segment_plans
    )
