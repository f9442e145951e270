"""Caches of every shape between real daemons, checked byte by byte amid canaries."""

import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.devices import Cpu
from support.fixtures import fixed
from support.kv import TOKENS, keys
from support.shapes import (
    Shape,
    Spec,
    joined,
    kv,
    mla,
    random_dcp_pair,
    random_pair,
    recurrent,
    scale,
    token,
)
from support.staged import TINY_RING
from support.waiting import SETTLE, WAIT_SECONDS, fail, succeed

from kvxferd import TransferError
from kvxferd._core.planes import DTYPE_BYTES

HYBRID = [recurrent(), kv(), kv(window=24), recurrent()]
PACKED = Spec("opaque", "kv", 2, shape=(2, 4, 16, 16), format="NZ")
INDEXED = [*mla(), token("indexer", 1, 16, dtype="int8"), token("scale", 1, 1, dtype="float32")]
DELTA_NET = recurrent(((2, 4), (2, 4), (4, 4)))
INT8 = [*kv(dtype="int8"), token("k scale", 4, 1), token("v scale", 4, 1)]
FP8 = [*kv(dtype="float8_e4m3fn"), scale("k scale"), scale("v scale")]
daemon_settings = fixed({**TINY_RING, "pool": {"host_bytes": "8MiB"}})


def random_memory(rng):
    return {"blocks": 160, "device": rng.choice([None, Cpu()]), "aliased": rng.random() < 0.5}


@pytest.mark.parametrize("seed", range(20))
def test_any_shape_moves_between_any_engines(engines, transport, seed):
    rng = random.Random(f"{transport} {seed}")
    move_in_random_chunks(engines, rng, *random_pair(rng, (1, 2, 3)))


@pytest.mark.parametrize("seed", range(12))
def test_tokens_move_between_any_shardings(engines, transport, seed):
    rng = random.Random(f"{transport} {seed}")
    move_in_random_chunks(engines, rng, *random_dcp_pair(rng, (1, 2, 4)))


@pytest.mark.parametrize("dcp_sizes", [(4, 1), (1, 4), (4, 2)])
def test_a_token_shard_that_holds_none_of_a_short_prompt_succeeds_too(engines, dcp_sizes):
    sending, receiving = (Shape([mla()] * 2, 4, dcp_size=size, interleave=4) for size in dcp_sizes)
    prefill, decode = engines.prefill(sending), engines.decode(receiving)
    into = decode.fetch("r", prefill, 3)
    succeed(*into, *prefill.offer("r", 3))
    assert all(each.wait_layer(1, 0) for each in into)
    decode.assert_holds("r", 0, 3)


@pytest.mark.parametrize("layers", [HYBRID[2:3], HYBRID[1:3]])
def test_a_chunk_that_has_just_ended_moves_nothing_and_has_arrived(engines, layers):
    prefill = engines.prefill(shape := Shape(layers, block_size=8, chunked=True))
    (into,) = (decode := engines.decode(shape)).fetch("r", prefill, 48)
    succeed(into, *prefill.offer("r", 48))
    assert into.wait_layer(len(layers) - 1, 0)
    decode.assert_holds("r", 0, 48)


def test_a_chunk_is_no_sliding_window(engines):
    prefill, decode = (
        engines.prefill(Shape(HYBRID[1:3], chunked=True)),
        engines.decode(Shape(HYBRID[1:3])),
    )
    fail("mismatch", *decode.fetch("r", prefill), *prefill.offer("r"))


def test_whole_blocks_with_interleaved_tokens_need_equal_sharding(engines):
    packed = [[Spec("opaque", "kv", shape=(4,))]]
    prefill, decode = engines.prefill(Shape(packed)), engines.decode(Shape(packed, 2, dcp_size=2))
    transfers = *decode.fetch("r", prefill), *prefill.offer("r")
    fail("mismatch", *transfers)
    with pytest.raises(TransferError, match=r"sharding by token of kv differs.*dcp_size 2"):
        transfers[0].result()
    decode.assert_holds()


@pytest.mark.parametrize(
    ("shape", "problem"),
    [
        (Shape([kv(2)], 2, dcp_size=2), "dcp_size 2 needs that many ranks for each of the 2 heads"),
        (
            Shape([mla()], 2, dcp_size=2, interleave=3),
            "dcp_interleave 3 must divide",
        ),
        (Shape([mla()], 2, dcp_size=0), "dcp_size must be"),
        (Shape([mla()], chunked=True), "no group with a window"),
        (Shape([kv(1, window=4)], 2, dcp_size={"window": 2}), "no group that keeps every token"),
    ],
)
def test_a_sharding_that_no_engine_has_is_refused(engines, shape, problem):
    with pytest.raises(ValueError, match=problem):
        engines.prefill(shape)


def move_in_random_chunks(engines, rng, sending, receiving, step):
    prefill = engines.prefill(sending, **random_memory(rng))
    decode = engines.decode(receiving, **random_memory(rng))
    tokens = rng.randint(1, 70)
    have, tables = rng.choice([0, rng.randrange(tokens) // step * step]), prefill.tables(tokens)
    edges = sorted({0, *rng.choices(range(tokens), k=2), tokens})
    moment, transfers = rng.choice(edges), prefill.send("r", {}, tokens, slot=0)
    outs, given = list(transfers), dict.fromkeys(tables, 0)
    for begin, end in zip(edges, [*edges[1:], None], strict=True):
        if begin == moment:
            transfers += decode.fetch("r", prefill, tokens, have)
        for group, table in tables.items() if end else ():
            needed = -(-end // sending.entry_tokens(group))
            for out in outs:
                out.extend({group: table[given[group] : needed]})
            given[group] = needed
        if end:
            prefill.compute("r", tables, begin, end, tokens)
    succeed(*transfers)
    decode.assert_holds("r", have, tokens)


NAMED = {
    "unequal K and V": (
        Shape([kv(4, 24, 16)] * 2, 4),
        Shape([kv(4, 24, 16, order="HND")] * 2, 2, 8),
    ),
    "interleaved to separate": (Shape([[joined("head", kv(4, 8, 6))]]), Shape([kv(4, 8, 6)], 2)),
    "separate to stacked": (Shape([kv()], 2), Shape([[joined("stacked", kv(order="HND"))]], 1, 32)),
    "MLA": (Shape([mla()] * 2, 3), Shape([[joined("head", mla())]] * 2, 2, 64)),
    "some indexers": (Shape([INDEXED, mla(), INDEXED], 2), Shape([INDEXED, mla(), INDEXED], 1, 8)),
    "int8 with scales": (Shape([INT8], 2), Shape([INT8], 1, 12)),
    "fp8 with scales": (Shape([FP8], 1), Shape([FP8], 4)),
    "windows": (Shape(HYBRID[1:3], 2), Shape(HYBRID[1:3], 1, {"full": 32, "window": 5})),
    "chunks": tuple(Shape(HYBRID[1:3], *side, chunked=True) for side in ((2, 8), (1, 12))),
    "rows of heads": tuple(Shape([[scale("kv", 4, 8, rows=3)]], size) for size in (4, 2)),
    "states": (Shape([DELTA_NET], 4), Shape([DELTA_NET], 2)),
    "a draft layer": (Shape([kv(), kv(), kv(1, 32, 32)], 2), Shape([kv(), kv(), kv(1, 32, 32)], 4)),
    "opaque blocks": (Shape([[PACKED]] * 2, 2), Shape([[PACKED]] * 2, 4)),
}


@pytest.mark.parametrize("device", [None, Cpu()], ids=["mapped", "registered"])
@pytest.mark.parametrize("name", NAMED)
def test_a_named_shape(engines, name, device):
    engines.move(*NAMED[name], have=16, device=device)


@pytest.mark.parametrize("device", [None, Cpu()], ids=["mapped", "registered"])
def test_short_runs_by_the_thousand_and_a_state_that_fills_many_frames(engines, device):
    parts = ((2, 1), (2, 3))
    state = Spec("state", "conv", dtype="int8", shape=(5000, 8, 7), axis=1, parts=parts)
    wide = Spec("state", "ssm", dtype="int8", shape=(2, 2, 600_000), axis=1)
    engines.move(Shape([[state, wide]]), Shape([[state, wide]], 2), blocks=2, device=device)


def test_groups_that_share_one_allocation_on_a_device(device, engines):
    engines.move(Shape(HYBRID, 2), Shape(HYBRID, 1, 8), device=device, aliased=True)


def test_every_dtype_has_tensors_that_can_be_registered(engines):
    shape = Shape([[token(name, 2, 3, dtype=name) for name in DTYPE_BYTES]])
    prefill, decode = engines.prefill(shape), engines.decode(shape, device=Cpu())
    succeed(*prefill.offer("r"), *decode.fetch("r", prefill))
    decode.assert_holds("r")
    dtypes = {name: tensor.dtype for name, tensor in prefill[0].cache[0].items()}
    assert dtypes == {name: getattr(torch, name) for name in DTYPE_BYTES}


def test_the_most_layers_and_planes(engines):
    widest = [token(f"p{number}", 1, 1) for number in range(16)]
    shape = Shape([widest, *[widest[:1]] * 510, widest])
    prefill, decode = engines.prefill(shape, blocks=1), engines.decode(shape, blocks=1)
    succeed(*prefill.offer("r", 1), *decode.fetch("r", prefill, 1))
    decode.assert_holds("r", tokens=1)


@pytest.mark.parametrize(("layer", "size"), [(kv(window=24), 24 * 128), (FP8, 100 * 64 + 7 * 32)])
def test_only_valid_tokens_and_their_blocks_scales_cross(nodes, engines, layer, size):
    sent = nodes.near.growth("bytes_total", direction="send")
    engines.move(Shape([layer]), Shape([layer]))
    assert sent() == size


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_layer_without_planes_is_never_waited_for(engines, tp_size):
    layers = [[], kv(), [], [], kv(), []]
    prefill, decode = engines.prefill(Shape(layers, tp_size)), engines.decode(Shape(layers))
    (into,), outs = decode.fetch("r", prefill), prefill.send("r", prefill.tables(), slot=0)
    assert all(into.wait_layer(layer, WAIT_SECONDS) for layer in (0, 2, 3, 5))
    assert not into.wait_layer(1, 0)
    prefill.compute("r", prefill.tables())
    succeed(into, *outs)
    decode.assert_holds("r")


def test_a_state_leaves_only_after_the_last_chunk(engines):
    prefill, decode = engines.prefill(Shape([recurrent()])), engines.decode(Shape([recurrent()]))
    tables = prefill.tables()
    transfers = decode.fetch("r", prefill) + prefill.send("r", tables, slot=0)
    prefill.compute("r", tables, 0, TOKENS - 1)
    time.sleep(SETTLE)
    decode.assert_holds()
    with pytest.raises(ValueError, match="needs the recurrent state at 100"):
        prefill.compute("r", tables, TOKENS - 1, TOKENS + 1)
    prefill.compute("r", tables, TOKENS - 1, TOKENS)
    succeed(*transfers)
    decode.assert_holds("r")


def test_a_shorter_receive_gets_the_scale_that_its_last_block_ends_with(engines):
    prefill, decode = engines.prefill(Shape([FP8])), engines.decode(Shape([FP8]))
    tables = prefill.tables()
    (into,), outs = decode.fetch("r", prefill, 20), prefill.send("r", tables, slot=0)
    prefill.compute("r", tables, 0, 24)
    assert not into.wait(SETTLE)
    prefill.compute("r", tables, 24, 40)
    succeed(into, *outs)
    decode.assert_holds("r", tokens=20, computed=40)


def test_a_restart_takes_new_tables_for_every_group(engines):
    prefill, decode = engines.prefill(Shape(HYBRID)), engines.decode(Shape(HYBRID, 2))
    old, new = prefill.tables(seed=1), prefill.tables(seed=2)
    intos, (out,) = decode.fetch("r", prefill), prefill.send("r", old, slot=0)
    with prefill[0].step([(0, 0, TOKENS)]) as step:
        prefill[0].write("first attempt", old)
        step.layer_written(0)
        assert intos[0].wait_layer(0, WAIT_SECONDS)
        out.restart()
    out.extend({"full": new["full"], "window": new["window"]})
    prefill.compute("r", new, 0, 90)
    with pytest.raises(ValueError, match="too short in group 'state'"):
        prefill.compute("r", new, 90, TOKENS)
    out.extend({"state": [None, None, *new["state"]]})
    prefill.compute("r", new, 90, TOKENS)
    succeed(out, *intos)
    decode.assert_holds("r")


@pytest.mark.parametrize(
    ("layers", "own_table"), [(HYBRID[:2], False), (HYBRID[:2], True), (HYBRID[:1], False)]
)
def test_metadata_gives_the_state_with_the_last_chunk(engines, layers, own_table):
    prefill, decode = engines.prefill(Shape(layers)), engines.decode(Shape(layers, 2))
    tables = prefill.tables()
    given = {"full": tables["full"]} if own_table else {}
    transfers = decode.fetch("r", prefill) + prefill.send("r", given, slot=3)

    def compute(begin, end, state):
        metadata = SimpleNamespace(
            kv_seq_lens=[5, end],
            q_seq_lens=[1, end - begin],
            block_table=None if own_table or "full" not in tables else [[0] * 7, tables["full"]],
            linear_state_indices=[0, state],
        )
        with prefill[0].step(metadata=metadata, slots=[None, 3]):
            prefill[0].write("r", tables, begin, end, TOKENS)

    compute(0, 40, 63)
    for state, naming in (
        (-2, "linear_state_indices"),
        (64, "linear_state_indices"),
        (-1, "short"),
    ):
        with pytest.raises(ValueError, match=naming):
            compute(40, TOKENS, state)
    compute(40, TOKENS, tables["state"][0])
    succeed(*transfers)
    decode.assert_holds("r")


def test_metadatas_table_is_that_of_all_tokens_wherever_its_layers_lie(engines):
    shape = Shape([kv(window=24), kv()], 1, {"window": 8, "full": 32})
    prefill, decode = engines.prefill(shape), engines.decode(shape)
    tables = prefill.tables()
    transfers = decode.fetch("r", prefill) + prefill.send("r", {"window": tables["window"]}, slot=0)
    metadata = SimpleNamespace(is_prefill=True, q_seq_lens=[TOKENS], block_table=[tables["full"]])
    with prefill[0].step(metadata=metadata, slots=[0]):
        prefill[0].write("r", tables)
    succeed(*transfers)
    decode.assert_holds("r")


@pytest.mark.parametrize("seed", range(8))
def test_the_prefix_pool_serves_another_tp_size(engines, transport, seed):
    rng = random.Random(f"{transport} {seed}")
    saving, other, _ = random_pair(rng, (1, 2, 3, 4), paged_only=True)
    loading = replace(saving, tp_size=other.tp_size, stages=other.stages)
    first = engines.prefill(saving, **random_memory(rng))
    second = engines.prefill(loading, name="second", **random_memory(rng))
    tokens = 3 * saving.size("full")
    for rank in first:
        rank.write("r", first.tables(tokens, 1), 0, tokens)
        succeed(rank.save(keys("r", 3), blocks=first.tables(tokens, 1)))
    assert second[0].lookup(keys("r", 3)) == 3
    succeed(*[rank.load(keys("r", 3), blocks=second.tables(tokens)["full"]) for rank in second])
    second.assert_holds("r", tokens=tokens)


CONV = recurrent()[0]
MISFITS = {
    "planes differs in layer 1": ([INDEXED, INDEXED], [INDEXED, mla()]),
    "kv_heads of k": ([kv(4)], [kv(2)]),
    "head_dim of v": ([kv(4, 8, 6)], [[joined("head", kv(4, 8, 4))]]),
    "window of k": ([kv(window=24)], [kv(window=32)]),
    "dtype of s ": ([[scale("s")]], [[scale("s", dtype="float16")]]),
    "what a row is kept for": ([[scale("s")]], [[token("s", 4, 1, dtype="float32")]]),
    "format of kv": ([[PACKED]], [[replace(PACKED, format="CPU")]]),
    "shape of kv": ([[PACKED]], [[replace(PACKED, shape=(4, 2, 16, 16))]]),
    "shards of kv": ([[PACKED]], [[replace(PACKED, heads=1)]]),
    "shape of conv": ([[CONV]], [[replace(CONV, shape=(4, 32))]]),
    "parts of conv[0]": ([[CONV]], [[replace(CONV, parts=CONV.parts[::-1])]]),
    "axis of s ": [[[Spec("state", "s", shape=(2, 2), axis=axis)]] for axis in (0, 1)],
}


@pytest.mark.parametrize("naming", MISFITS)
def test_a_misfit_is_refused_on_both_sides_by_its_field(engines, naming):
    sent, wanted = MISFITS[naming]
    prefill, decode = engines.prefill(Shape(sent, 2)), engines.decode(Shape(wanted, 2))
    fail("mismatch", *prefill.offer("r"), *decode.fetch("r", prefill), naming=naming)
    decode.assert_holds()


@pytest.mark.parametrize(
    ("layer", "block_size", "tokens", "naming"),
    [
        (FP8, 32, TOKENS, "block_size of k scale"),
        ([replace(PACKED, heads=1)], 32, TOKENS, "block_size of kv"),
        (recurrent(), 16, TOKENS - 1, "recurrent state"),
        (kv(window=24), 16, TOKENS - 1, "last window of 24"),
    ],
)
def test_what_cannot_be_cut_is_refused(engines, layer, block_size, tokens, naming):
    prefill, decode = engines.prefill(Shape([layer])), engines.decode(Shape([layer], 1, block_size))
    fail("mismatch", *prefill.offer("r"), *decode.fetch("r", prefill, tokens), naming=naming)
    decode.assert_holds()


def test_wrong_tables_are_refused_at_the_call(engines):
    decode = engines.decode(Shape([*HYBRID, FP8]))
    good, window = decode.tables(), decode.tables()["window"]
    receive = lambda blocks, **more: decode[0].receive(  # noqa: E731
        "r", source=decode.address, blocks=blocks, tokens=TOKENS, **more
    )
    send = lambda blocks: decode[0].send("r", blocks=blocks, tokens=TOKENS)  # noqa: E731
    for blocks, naming in [
        (good["full"], "a dict with the groups"),
        ({**good, "other": []}, "a dict with the groups"),
        ({**good, "state": []}, "too short in group 'state'"),
        ({**good, "state": [1, 2]}, "one block in group 'state'"),
        ({**good, "state": [64]}, "out of range"),
        ({**good, "full": [None, *good["full"][1:]]}, "list of block ids"),
        ({**good, "window": [*window[:4], None, *window[5:]]}, "entry 4 .* is None"),
    ]:
        for call in (receive, send):
            with pytest.raises(ValueError, match=naming):
                call(blocks)
    with pytest.raises(ValueError, match="stands twice"):
        receive({**good, "window": [*window[:6], window[5]]})
    with pytest.raises(ValueError, match="have must be a multiple of 16"):
        receive(good, have=8)
