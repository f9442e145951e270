"""Reported failures in which "done" comes too early, or never."""

import pytest
from support.cases import WHOLE
from support.kv import BLOCK_BYTES, SOURCE, TARGET, TOKENS
from support.waiting import SETTLE, WAIT_SECONDS, eventually, fail, succeed

from kvxferd import Rank


@pytest.mark.parametrize("outcome", ["lands", "fails"])
def test_one_rank_does_not_speak_for_all(case, outcome):
    """https://github.com/vllm-project/vllm-ascend/issues/8810"""
    senders = [case.rank(case.near, rank=Rank(tp, 4)) for tp in range(4)]
    intos = [case.rank(case.far, rank=Rank(tp, 2)).fetch("r", case.near) for tp in range(2)]
    outs = [rank.send("r", blocks=SOURCE, tokens=TOKENS, slot=0) for rank in senders]
    for rank in senders[:3]:
        rank.compute("r", SOURCE)
    step = senders[3].step([(0, 0, TOKENS)]).__enter__()
    for layer in range(3):
        senders[3].write("r", SOURCE, layers=[layer])
        step.layer_written(layer)
    succeed(intos[0])
    assert intos[1].wait_layer(2, WAIT_SECONDS)
    assert not intos[1].wait_layer(3, 0.2)
    assert not any(out.done() for out in outs)
    if outcome == "lands":
        senders[3].write("r", SOURCE, layers=[3])
        step.__exit__(None, None, None)
        succeed(*intos, *outs)
    else:
        step.__exit__(KeyError, KeyError(), None)
        fail("step_failed", intos[1], *outs, naming="KeyError")


def test_a_sender_that_ends_after_one_token_fails_a_receiver_that_expects_a_hundred(case):
    """https://github.com/sgl-project/sglang/issues/30233"""
    prefill, decode = case.ranks()
    out, into = prefill.offer("short", tokens=1), decode.fetch("short", prefill)
    fail("mismatch", out, into, naming="the sender has 1, the receiver asks for 100")
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    prefill.compute("r", SOURCE, 0, 1)
    assert not into.wait_layer(0, 0.05)
    out.cancel()
    fail("cancelled", into, out, naming="sender")
    decode.assert_holds()


@pytest.mark.parametrize("layers_before_receive", [-1, 0, 2, 4])
def test_receive_may_come_before_during_or_after_prefill(case, layers_before_receive):
    """https://github.com/PaddlePaddle/FastDeploy/pull/7872"""
    prefill, decode = case.ranks()
    if layers_before_receive < 0:
        into = decode.fetch("r", prefill)
        assert not into.wait(0.05)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, 0, TOKENS)]) as step:
        for layer in range(4):
            if layer == layers_before_receive:
                into = decode.fetch("r", prefill)
            prefill.write("r", SOURCE, layers=[layer])
            step.layer_written(layer)
            step.attention_start(layer)
            step.attention_end(layer)
    if layers_before_receive == 4:
        assert not out.wait(0.05)
        into = decode.fetch("r", prefill)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_a_receive_that_never_comes_releases_the_sender(case):
    prefill = case.rank(case.near)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0, timeout=SETTLE)
    prefill.compute("r", SOURCE)
    fail("timeout", out)


@pytest.mark.parametrize("order", ["NHD", "HND"])
def test_chunked_prefill_with_a_growing_table_and_split_blocks(case, order):
    """https://github.com/vllm-project/vllm/pull/30419"""
    prefill, decode = case.ranks(shape={"order": order})
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE[:3], tokens=TOKENS, slot=5)
    prefill.compute("r", SOURCE, 0, 40, slot=5)
    out.extend(SOURCE[3:5])
    prefill.compute("r", SOURCE, 40, 40, slot=5)
    eventually(lambda: (decode.view(3, "v")[TARGET[4]] == prefill.view(3, "v")[SOURCE[4]]).all())
    assert not into.wait_layer(0, 0)
    out.extend(SOURCE[5:])
    prefill.compute("r", SOURCE, 80, 20, slot=5)
    succeed(into, out)
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize(("have", "tokens"), [(80, 100), (37, 100), (0, 50), (97, 99)])
def test_only_the_tokens_that_decode_lacks_move(case, case_transport, have, tokens):
    """https://github.com/xLLM-AI/xllm/pull/2040"""
    prefill, decode = case.ranks()
    moved = case.near.growth("bytes_total", direction="send", transport=case_transport)
    succeed(decode.fetch("r", prefill, tokens=tokens, have=have), prefill.offer("r"))
    decode.assert_holds(("r", TARGET, have, tokens))
    assert moved() == (tokens - have) * BLOCK_BYTES // 16
