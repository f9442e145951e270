"""Reported failures in which blocks or memory are never given back."""

import operator
import os

import pytest
import sysv_ipc
from support.cases import begin
from support.faults import own_queue_keys
from support.staged import HALF
from support.waiting import WAIT_SECONDS, eventually, fail, succeed

from kvxferd._cli.child import Child


def test_aborts_free_their_blocks_while_the_sender_is_silent(case):
    """https://github.com/vllm-project/vllm/issues/46283"""
    prefill, decode = case.ranks()
    for round in range(20):
        table = [(7 * round + at) % 64 for at in range(7)]
        out, into, step = begin(prefill, decode, f"r{round}", 2, table)
        with case.near.frozen():
            step.__exit__(None, None, None)
            into.cancel()
            fail("cancelled", into)
            decode.reset()
        fail("cancelled", out)
        decode.assert_holds()


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_an_abort_at_any_point_gives_exactly_one_release(case, side):
    """https://github.com/vllm-project/vllm-ascend/issues/16662"""
    prefill, decode = case.ranks()
    calls = [lambda: prefill.offer("early"), lambda: decode.fetch("early", prefill)]
    first, second = calls if side == "sender" else reversed(calls)
    (aborted := first()).cancel()
    fail("cancelled", aborted, naming=side)
    fail("cancelled", second(), naming=side)
    decode.assert_holds()
    for layers in range(5):
        out, into, step = begin(prefill, decode, f"after {layers}", layers)
        for _ in range(2):
            (out if side == "sender" else into).cancel()
        if layers < 4:
            fail("cancelled", out, into, naming=side)
            with pytest.raises(Exception, match="cancelled"):
                into.wait_layer(0)
        else:
            succeed(into)  # it had every byte; the sender may not have heard so
            assert out.wait(WAIT_SECONDS)
        step.__exit__(None, None, None)


def test_an_abort_after_the_end_and_before_the_poll_changes_nothing(case):
    prefill, decode = case.ranks()
    out, into = prefill.offer("r"), decode.fetch("r", prefill)
    assert out.wait(WAIT_SECONDS)
    into.cancel()
    out.cancel()
    out.restart()
    out.extend([1])
    succeed(out, into)


def test_a_killed_engine_is_unmapped_everywhere_and_the_next_takes_its_rank(case, cleanup):
    """https://github.com/LMCache/LMCache/issues/4014"""
    daemons = near, far = case.near, case.far
    decode = case.rank(far, shape=HALF if case.staged else ())
    mapped = lambda: [d.proc("maps").read_text().count("memfd:kvxferd-") for d in daemons]  # noqa: E731
    near.await_metric("ranks", 0)
    far.await_metric("ranks", 1)
    engines = cleanup.enter_context(Child("support.doomed:Nursery", near.socket, case.staged))
    engines.result()
    descriptors, before = [], mapped()
    for round in range(20):
        request = f"r{round}" if round % 2 else None
        engines.call("start", case.model, request)
        if request:
            into = decode.fetch(request, near)
            assert into.wait_layer(0, WAIT_SECONDS)
        assert mapped()[0] > before[0]
        engines.call("kill")
        if request:
            fail("engine_lost", into)
        eventually(lambda: all(map(operator.le, mapped(), before)))
        near.await_metric("ranks", 0)
        descriptors.append(sum(len(os.listdir(daemon.proc("fd"))) for daemon in daemons))
    assert min(descriptors[-4:]) <= min(descriptors[1:5])
    for key in own_queue_keys(near)[-20:]:
        with pytest.raises(sysv_ipc.ExistentialError):
            sysv_ipc.MessageQueue(key)
