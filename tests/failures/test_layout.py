"""Ways in which other systems lost or garbled KV because the two sides' caches differed."""

import contextlib

import pytest
import torch
from support.kv import TOKENS
from support.shapes import Shape, kv, mla, recurrent, scale
from support.waiting import SETTLE, WAIT_SECONDS, fail, succeed

FP8 = kv(dtype="float8_e4m3fn")
SCALES = [scale("k scale"), scale("v scale")]


def test_the_end_of_a_step_flushes_states_that_fired_no_hook(engines):
    layers = [recurrent()] * 3 + [kv(2)]
    prefill, decode = engines.prefill(Shape(layers, 4)), engines.decode(Shape(layers, 2))
    intos, outs = decode.fetch("r", prefill), prefill.send("r", prefill.tables(), slot=0)
    with contextlib.ExitStack() as steps:
        for rank in prefill:
            step = steps.enter_context(rank.step([(0, 0, TOKENS)]))
            rank.write("r", prefill.tables())
            step.layer_written(3)
        assert all(into.wait_layer(3, WAIT_SECONDS) for into in intos)
        assert not intos[0].wait_layer(0, SETTLE)
    succeed(*intos, *outs)
    decode.assert_holds("r")
    assert [rank.finished() + rank.finished() for rank in decode] == [[into] for into in intos]


def test_a_states_parts_are_split_one_by_one_and_few_heads_are_copied(engines):
    layers = [recurrent(), kv(2)]
    prefill, decode = engines.prefill(Shape(layers)), engines.decode(Shape(layers, 4))
    prefill[0].cache[0]["conv"][9] = torch.arange(32)
    prefill[0].cache[1]["k"][3] = torch.arange(2)[:, None]
    call = {"source": prefill.address, "blocks": {"state": [1], "full": [2]}, "tokens": 16}
    intos = [rank.receive("r", **call) for rank in decode]
    succeed(*intos, *prefill.send("r", {"state": [9], "full": [3]}, 16))
    assert [rank.cache[1]["k"][2].unique().item() for rank in decode] == [0, 0, 1, 1]
    assert [rank.cache[0]["conv"][1, 2].tolist() for rank in decode] == [
        [0, 1, 8, 9, 16, 17, 18, 19],
        [2, 3, 10, 11, 20, 21, 22, 23],
        [4, 5, 12, 13, 24, 25, 26, 27],
        [6, 7, 14, 15, 28, 29, 30, 31],
    ]


@pytest.mark.parametrize(
    ("naming", "layers", "model"),
    [
        ("dtype", [FP8] * 4, None),
        ("layers", [kv()] * 3, None),
        ("head_dim", [kv(4, 16, 16)] * 4, None),
        ("model", [kv()] * 4, "test/model@other revision"),
    ],
)
def test_caches_that_differ_are_refused_before_any_write(engines, naming, layers, model):
    prefill, decode = engines.prefill(Shape([kv()] * 4)), engines.decode(Shape(layers), model)
    request = f"other {naming}"
    fail("mismatch", *prefill.offer(request), *decode.fetch(request, prefill), naming=naming)
    decode.assert_holds()


def test_another_block_size_is_converted(engines):
    engines.move(Shape([kv()] * 4), Shape([kv()] * 4, block_size=32))


def test_a_request_is_not_ready_before_its_last_scales(engines):
    shape = Shape([FP8 + SCALES] * 4)
    prefill, decode = engines.prefill(shape), engines.decode(shape)
    (into,), outs = decode.fetch("r", prefill), prefill.send("r", prefill.tables(), slot=0)
    prefill[0].write("r", prefill.tables())
    late = prefill[0].cache[3]["v scale"].view(torch.int32)
    scales = late.clone()
    late.zero_()
    with prefill[0].step([(0, 0, TOKENS)]) as step:
        for layer in range(3):
            step.layer_written(layer)
        assert into.wait_layer(2, WAIT_SECONDS)
        assert not into.wait(SETTLE)
        late.copy_(scales)
    succeed(into, *outs)
    decode.assert_holds("r")


@pytest.mark.parametrize(("sent", "wanted"), [(FP8 + SCALES, FP8), (FP8, FP8 + SCALES)])
def test_a_peer_without_scales_is_refused(engines, sent, wanted):
    prefill, decode = engines.prefill(Shape([sent] * 4)), engines.decode(Shape([wanted] * 4))
    fail("mismatch", *prefill.offer("r"), *decode.fetch("r", prefill), naming="k scale")
    decode.assert_holds()


def test_a_draft_layer_keeps_its_own_shape_and_number_across_stages(engines):
    layers = [mla()] * 4 + [kv()]
    engines.move(Shape(layers, stages=[range(2), range(2, 5)]), Shape(layers))
