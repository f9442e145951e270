"""Cancels, restarts and deadlines: each transfer ends once, and behind its fence."""

import random
import threading
import time

import pytest
from support.kv import CANARY, SOURCE, TARGET, TOKENS
from support.waiting import LIMIT, SETTLE, WAIT_SECONDS, await_heard, fail, succeed

from kvxferd import Rank

WHOLE = ("r", TARGET, 0, TOKENS)
LARGE = {"blocks": 128, "shape": {"kv_heads": 8, "head_dim": 128, "layers": 2}}
LARGE_TABLE, LARGE_TOKENS = list(range(128)), 128 * 16


def test_a_failure_is_kept_for_the_side_that_has_not_called(prefill, decode):
    prefill.offer("a").cancel()
    fail("cancelled", decode.fetch("a", prefill), naming="sender")
    decode.fetch("b", prefill).cancel()
    fail("cancelled", prefill.offer("b"), naming="receiver")
    decode.assert_holds()


def test_a_retry_replaces_a_failure_that_the_other_side_never_saw(nodes, prefill, decode):
    prefill.offer("r").cancel()
    out = prefill.offer("r")
    nodes.near.await_metric("open_transfers", 1, direction="send")
    assert not out.wait(SETTLE)
    succeed(decode.fetch("r", prefill), out)


def test_an_exception_in_a_step_fails_its_transfers_only(prefill, decode):
    bystander = prefill.offer("other", list(range(40, 47)))
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with pytest.raises(KeyError), prefill.step([(0, 0, TOKENS)]):
        raise KeyError("a secret prompt")
    fail("step_failed", out, into, naming="KeyError")
    decode.assert_holds()
    succeed(decode.fetch("other", prefill), bystander)


def test_closing_the_engine_cancels_what_is_open(prefill, decode):
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    prefill.close()
    assert out.done()
    fail("cancelled", out, into)


def test_nothing_is_written_once_a_cancelled_receive_is_done(nodes):
    prefill, decode = nodes.prefill(**LARGE), nodes.decode(**LARGE)
    prefill.write("r", LARGE_TABLE, 0, LARGE_TOKENS)
    for round in range(25):
        out = prefill.send("r", blocks=LARGE_TABLE, tokens=LARGE_TOKENS)
        into = decode.fetch("r", prefill, LARGE_TABLE, LARGE_TOKENS)
        time.sleep(round * 0.0002)
        into.cancel()
        assert into.wait(WAIT_SECONDS)
        decode.reset()
        assert out.wait(WAIT_SECONDS)
        assert all((decode.view(*plane) == CANARY).all() for plane in decode.planes())


def test_blocks_reused_after_a_cancelled_send_never_pass_as_its_kv(nodes):
    prefill, decode = nodes.prefill(**LARGE), nodes.decode(**LARGE)
    for round in range(15):
        into = decode.fetch("r", prefill, LARGE_TABLE, LARGE_TOKENS)
        out = prefill.offer("r", LARGE_TABLE, LARGE_TOKENS)
        time.sleep(round * 0.0003)
        out.cancel()
        assert out.wait(WAIT_SECONDS)
        prefill.view(1, "v")[::-1] = 0
        assert into.wait(WAIT_SECONDS)
        if "succeeded" in repr(into):
            decode.assert_holds(("r", LARGE_TABLE, 0, LARGE_TOKENS))


def test_a_restart_sends_everything_again_from_the_new_blocks(prefill, decode):
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    prefill.write("first attempt", SOURCE)
    with prefill.step([(0, 0, TOKENS)]) as step:
        step.layer_written(0)
        assert into.wait_layer(0, WAIT_SECONDS)
        out.restart()
        out.extend(table := list(range(40, 47)))
    assert not into.wait(SETTLE)  # the step that was open says nothing of the new table
    prefill.compute("r", table)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_a_restart_may_name_a_new_slot(prefill, decode):
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    prefill.compute("first attempt", SOURCE)
    prefill.send("newcomer", blocks=[], tokens=1, slot=0)
    with pytest.raises(ValueError, match="slot 0 is held by request 'newcomer'"):
        out.restart()
    out.restart(slot=1)
    out.extend(SOURCE)
    into = decode.fetch("r", prefill)
    assert not into.wait_layer(0, SETTLE)
    prefill.compute("r", SOURCE, slot=1)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_blocks_overwritten_right_after_a_restart_never_reach_a_success(nodes):
    prefill, decode = nodes.prefill(**LARGE), nodes.decode(**LARGE)
    rng = random.Random(0)
    for _ in range(15):
        prefill.write("r", LARGE_TABLE, 0, LARGE_TOKENS)
        into = decode.fetch("r", prefill, LARGE_TABLE, LARGE_TOKENS)
        out = prefill.send("r", blocks=LARGE_TABLE, tokens=LARGE_TOKENS, slot=0)
        with prefill.step([(0, 0, LARGE_TOKENS)]):
            pass
        time.sleep(rng.uniform(0, 0.003))
        out.restart()
        prefill.view(1, "v")[::-1] = 0
        time.sleep(0.02)
        out.extend(LARGE_TABLE)
        prefill.compute("r", LARGE_TABLE, 0, LARGE_TOKENS)
        succeed(into, out)
        decode.assert_holds(("r", LARGE_TABLE, 0, LARGE_TOKENS))


def test_a_hard_timeout_ends_either_side_and_is_kept_for_the_other(prefill, decode):
    out, into = prefill.offer("a", timeout=0.2), decode.fetch("b", prefill, timeout=0.2)
    with pytest.raises(TimeoutError, match="still open"):
        out.result(0)
    fail("timeout", out, into, naming="0.2 s")
    fail("timeout", decode.fetch("a", prefill), prefill.offer("b"))


def test_the_wait_limit_names_what_was_awaited(cluster):
    near, far = cluster.daemon(wait_timeout_seconds=LIMIT), cluster.daemon()
    prefill, decode = cluster.worker(near), cluster.worker(far)
    lonely, patient = prefill.offer("lonely"), prefill.offer("patient", timeout=60)
    idle = prefill.send("idle", blocks=SOURCE, tokens=TOKENS, slot=0)
    unsent = prefill.fetch("never sent", far)
    fail("timeout", decode.fetch("idle", prefill), idle, naming="the engine to write")
    fail("timeout", lonely, naming="the receiver to call")
    fail("timeout", unsent, naming="the sender's KV")
    succeed(decode.fetch("patient", prefill), patient)


def test_work_that_moves_outlives_both_limits(cluster, transport):
    """Ten requests queue on a capped link for twice the limits."""
    limits = {"stall_timeout_seconds": LIMIT, "wait_timeout_seconds": LIMIT}
    _, _, prefill, decode = cluster.pair(
        {"blocks": 70}, transport=transport, send_rate_bytes_per_second=1_000_000 // LIMIT, **limits
    )
    requests = [(f"r{i}", range(7 * i, 7 * i + 7), 0, TOKENS) for i in range(10)]
    began = time.monotonic()
    outs = [prefill.offer(request, table) for request, table, _, _ in requests]
    succeed(*[decode.fetch(request, prefill, table) for request, table, _, _ in requests], *outs)
    assert time.monotonic() - began > 2 * LIMIT  # 2,048,000 bytes cannot pass the cap any faster
    decode.assert_holds(*requests)


@pytest.mark.parametrize("options", [{}, LARGE], ids=["in socket buffers", "backed up"])
def test_bytes_that_do_not_move_stall(cluster, proxy_to, options):
    near, _, prefill, decode = cluster.pair(options, transport="tcp", stall_timeout_seconds=LIMIT)
    proxy = proxy_to(near)
    proxy.data_connections_open.clear()
    table = list(range(prefill.cache.blocks))
    out, into = (
        prefill.offer("r", table, 16 * len(table)),
        decode.fetch("r", proxy, table, 16 * len(table)),
    )
    fail("stalled", out, into, naming="did not move")
    held, proxy.data_connections_open = (
        proxy.data_connections_open,
        threading.Event(),
    )  # the old data connections stay dead
    proxy.data_connections_open.set()
    near.await_metric("peers", 0)
    succeed(prefill.offer("r"), decode.fetch("r", proxy))
    held.set()


def test_a_retry_from_another_dp_rank_replaces_a_kept_failure(nodes, prefill):
    first, second = (nodes.decode(rank=Rank(dp=dp, dp_size=2)) for dp in range(2))
    first.fetch("r", prefill).cancel()
    await_heard(prefill, first)
    into = second.fetch("r", prefill)
    assert not into.wait(SETTLE)
    succeed(prefill.offer("r"), into)


@pytest.mark.parametrize("first_use", ["needs nothing", "cancelled"])
def test_an_outcome_kept_for_one_prompt_does_not_meet_another(prefill, decode, first_use):
    decode.fetch("r", prefill, have=TOKENS * (first_use == "needs nothing"), tag="old").cancel()
    await_heard(prefill, decode)
    out = prefill.offer("r", tag="new")
    assert not out.wait(SETTLE)
    succeed(decode.fetch("r", prefill, tag="new"), out)
    decode.assert_holds(WHOLE)
