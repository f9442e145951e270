"""Reported failures in which one block has two owners: wrong output, usually with no error."""

import time

import pytest
from support.cases import WHOLE, begin, only_mapped, only_staged, only_tcp
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import LIMIT, SETTLE, WAIT_SECONDS, eventually, fail, succeed


@only_tcp
def test_a_layer_delayed_past_an_abort_does_not_touch_the_blocks_next_owner(case, proxy_to):
    """https://github.com/sgl-project/sglang/issues/24527"""
    (prefill, decode), slow = case.ranks(), proxy_to(case.near)
    out, into, step = begin(prefill, decode, "a", 2, range(7), slow)
    sent, stale = case.near.growth("bytes_total"), case.far.growth("stale_frames_total")
    slow.data_connections_open.clear()
    step.layer_written(2)
    eventually(sent)
    into.cancel()
    fail("cancelled", into, out)
    step.__exit__(None, None, None)
    succeed(prefill.offer("b"), decode.fetch("b", prefill, range(7)))
    slow.data_connections_open.set()
    eventually(stale)
    decode.assert_holds(("b", range(7), 0, TOKENS))


def test_a_sender_that_wakes_after_an_abort_does_not_touch_the_blocks_next_owner(case):
    prefill, decode = case.ranks()
    other = case.rank(case.far, name="other")
    out, into, step = begin(prefill, decode, "a", 2, range(7))
    with case.near.frozen():
        step.layer_written(2)
        into.cancel()
        fail("cancelled", into)
        succeed(other.offer("b"), decode.fetch("b", other, range(7)))
    fail("cancelled", out)


@only_tcp
@only_staged
def test_nothing_is_written_before_the_engines_queued_work_on_the_blocks(late_device, case):
    """https://github.com/vllm-project/vllm/pull/47373"""
    prefill, decode = case.rank(case.near), case.rank(case.far, device=late_device)
    out = prefill.offer("r")
    with late_device.stalled():
        decode.write("the last owner", TARGET)
        into = decode.fetch("r", prefill)
        assert not into.wait_layer(0, 0.05)
        decode.assert_holds()
    succeed(into, out)
    late_device.synchronize()
    decode.assert_holds(WHOLE)


@only_staged
def test_a_layer_announced_before_its_write_ends_is_read_after_it(late_device, case):
    """https://github.com/sgl-project/sglang/pull/33970"""
    prefill, decode = case.rank(case.near, device=late_device), case.rank(case.far)
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    for cached, new in ((0, 48), (48, 48), (96, 4)):
        with prefill.step([(0, cached, new)]) as step:
            for layer in range(4):
                late_device.synchronize()
                with late_device.stalled():
                    prefill.write("r", SOURCE, cached, cached + new, [layer])
                    step.layer_written(layer)
                    time.sleep(0.02)
    succeed(into, out)


def test_a_finished_requests_handle_and_id_give_nothing_of_its_blocks_next_owner(case):
    """https://github.com/vllm-project/vllm/issues/52234"""
    prefill, decode = case.ranks()
    succeed(old := prefill.offer("a"), decode.fetch("a", prefill))
    failures = case.far.growth("transfers_total", outcome="failure")
    out = prefill.offer("b")
    old.restart()
    old.extend(SOURCE)
    old.cancel()
    fail("timeout", decode.fetch("a", prefill, range(20, 27), timeout=SETTLE))
    eventually(lambda: failures() == 1)
    succeed(decode.fetch("b", prefill, range(40, 47)), out)
    decode.assert_holds(("a", TARGET, 0, TOKENS), ("b", range(40, 47), 0, TOKENS))


@only_tcp
def test_a_block_outside_the_pool_is_refused_on_either_side(case):
    prefill, decode = case.ranks()
    with pytest.raises(ValueError, match="block id 64 is out of range"):
        prefill.send("r", blocks=[*SOURCE[:6], 64], tokens=TOKENS)
    with pytest.raises(ValueError, match="block id 64 is out of range"):
        decode.fetch("r", prefill, [*TARGET[:6], 64])


@only_tcp
@only_mapped
@pytest.mark.parametrize("ahead", ["near", "far"])
def test_a_lease_runs_on_its_own_clock_when_the_others_is_an_hour_off(case, unshared, ahead):
    """https://github.com/vllm-project/vllm/pull/50326"""
    lease = {"wait_timeout_seconds": LIMIT}
    with unshared("--time", "--monotonic", "3600"):
        shifted = case.start(**lease)
    assert "3600" in shifted.proc("timens_offsets").read_text()
    case.near, case.far = (shifted, case.far) if ahead == "near" else (case.start(**lease), shifted)
    prefill, decode = case.ranks()
    early, late = prefill.offer("r"), prefill.offer("late", range(40, 47))
    assert not early.wait(SETTLE)
    succeed(decode.fetch("r", prefill), early)
    assert late.wait(WAIT_SECONDS)
    fail("timeout", late, decode.fetch("late", prefill, range(40, 47)), naming="receiver to call")
    decode.assert_holds(WHOLE)
