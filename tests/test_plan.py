"""The planner, against a copy that goes token by token."""

import itertools
import random

import numpy as np
import pytest
from support.shapes import Shape, kv, random_pair, recurrent, scale

from kvxferd import _native
from kvxferd._core.parts import held_by, part_between
from kvxferd._core.party import Party, difference
from kvxferd._core.plan import is_plain, plan, plan_part


def parties(shape):
    layout = shape.layout()
    return [Party("m", "n", rank, layout, own[0], len(own)) for rank, own in shape.ranks()]


def pool(shape, party, have, tokens):
    """By layer and plane, [table entry, offset]: a number for each byte that moves, else -1."""
    planes = {}
    for layer in party.layers:
        names = sorted(name for spec in shape.layers[layer] for name in spec.dims or [spec.name])
        for spec in shape.layers[layer]:
            size = shape.size(spec.group)
            blocks = np.full((-(-tokens // size), spec.block(party.rank, size).size), -1)
            for name, entry, offsets, labels in shape.cells(spec, party.rank, have, tokens, tokens):
                blocks[entry, offsets] = labels * len(names) + names.index(name)
            planes[layer, spec.name] = blocks
    return planes


def streams(party, its_plan):
    """Each stream's layer and plane, and the table entry and the offset of each of its bytes."""
    _native.Plan(*its_plan)
    for layer, kind in enumerate(its_plan.layer_kinds, party.first_layer + its_plan.first_layer):
        for strand, course in zip(party.strands[layer], its_plan.kinds[kind], strict=True):
            assert len(course.spans) <= 5
            places = [np.zeros((2, 0), int)]
            for span in course.spans:
                counts = span.blocks, span.rows, span.runs, span.run_bytes
                block, row, run, byte = np.indices(counts).reshape(4, -1)
                offset = span.offset + row * span.row_stride + run * span.run_stride + byte
                places.append([span.first_block + block, offset])
            yield (layer, strand.plane.name), tuple(np.hstack(places))


@pytest.mark.parametrize("seed", range(150))
def test_each_wanted_byte_comes_once_and_from_where_it_lies(seed):
    rng = random.Random(seed)
    sending, receiving, step = random_pair(rng, (1, 2, 3, 4, 6, 8))
    have = rng.choice([0, rng.randint(0, 30) // step * step])
    tokens, receiver = have + rng.randint(1, 40), rng.choice(parties(receiving))
    wanted = pool(receiving, receiver, have, tokens)
    found = {key: np.full_like(blocks, -1) for key, blocks in wanted.items()}
    moved = 0
    for sender in parties(sending):
        assert difference(sender, receiver) is None
        if (part := part_between(sender, receiver)) is None:
            continue
        written = plan_part(receiver, sender, part, have, tokens)
        if is_plain(sender, receiver, part):
            written = plan(receiver, have, tokens)
        source = pool(sending, sender, have, tokens)
        reads = streams(sender, plan_part(sender, receiver, part, have, tokens, tokens))
        for (origin, read), (key, write) in zip(reads, streams(receiver, written), strict=True):
            assert (origin[0], len(read[0])) == (key[0], len(write[0]))
            found[key][write] = source[origin][read]
            moved += len(read[0])
    assert all(np.array_equal(found[key], wanted[key]) for key in wanted)
    assert moved == sum((blocks >= 0).sum() for blocks in wanted.values())
    assert moved == sum(len(at[0]) for _, at in streams(receiver, plan(receiver, have, tokens)))


@pytest.mark.parametrize("seed", range(20))
def test_between_equal_engines_each_rank_serves_its_twin_and_offers_nothing(seed):
    ranks = parties(random_pair(random.Random(seed))[0])
    for sender, receiver in itertools.product(ranks, ranks):
        part = part_between(sender, receiver)
        assert (part is not None) == (sender == receiver)
        assert part is None or is_plain(sender, receiver, part)


@pytest.mark.parametrize("order", ["NHD", "HND"])
def test_between_equal_planes_a_whole_block_is_one_run(order):
    (party,) = parties(Shape([kv(order=order)]))
    (courses,) = plan(party, 0, 1 << 20).kinds
    assert [course.spans for course in courses] == [[(0, 1 << 16, 0, 1024, 1, 0, 1, 0)]] * 2


def test_a_block_with_a_scale_is_final_only_when_the_sender_has_filled_it():
    (party,) = parties(Shape([[*kv(), scale("scale")]]))
    for computed, final in ((20, 20), (25, 25), (100, 32)):
        (courses,) = plan_part(party, party, held_by(party), 0, 20, computed).kinds
        assert {course.tokens for course in courses} == {final}


def test_a_state_is_final_only_with_the_last_token():
    (party,) = parties(Shape([recurrent()]))
    (courses,) = plan(party, 0, 100).kinds
    assert all(course.tokens == 100 and course.block_tokens > 99 for course in courses)
