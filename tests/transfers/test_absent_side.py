"""A transfer whose other side never comes."""

import time

import pytest
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import LIMIT, SETTLE, await_heard, awaits, fail, succeed

from kvxferd import Rank

WHOLE = ("r", TARGET, 0, TOKENS)
BRIEF = 0.1


@pytest.fixture(scope="module")
def transport():
    return "tcp"


def test_a_withdrawn_send_ends_on_all_ranks_and_its_late_receiver_hears_why(nodes, decode):
    ranks = [nodes.prefill(rank=Rank(tp=tp, tp_size=2)) for tp in range(2)]
    sends = [rank.offer("r") for rank in ranks]
    awaits(nodes.near, *[("send", "receiver", None)] * 2)
    sends[0].withdraw()
    fail("evicted", *sends, naming="needed its blocks")
    sends[1].withdraw()
    fail("evicted", decode.fetch("r", ranks[0]), naming="needed its blocks")
    decode.assert_holds()


def test_a_send_that_was_asked_for_is_not_withdrawn(prefill, decode):
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    into = decode.fetch("r", prefill)
    await_heard(prefill, decode)
    out.withdraw()
    prefill.compute("r", SOURCE)
    succeed(out, into)
    decode.assert_holds(WHOLE)


def test_a_receive_gives_up_on_a_sender_that_never_calls(nodes, decode):
    prefill = nodes.prefill(announces=True)
    fail("timeout", decode.fetch("r", prefill, sender_timeout=BRIEF), naming="never called")
    fail("timeout", prefill.offer("r"), naming="never called")  # so a late one holds no block


def test_it_also_gives_up_on_a_source_without_the_engine(nodes, decode):
    fail("timeout", decode.fetch("r", nodes.near, sender_timeout=BRIEF), naming="never called")


def test_it_waits_for_a_request_that_was_announced(nodes, decode):
    prefill = nodes.prefill(announces=True)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    awaits(nodes.near, ("send", "receiver", None))
    into = decode.fetch("r", prefill, sender_timeout=BRIEF)
    fail("timeout", decode.fetch("other", prefill, [20], 1, sender_timeout=2 * BRIEF))
    prefill.compute("r", SOURCE)
    succeed(out, into)


def test_it_waits_for_an_engine_that_does_not_announce(prefill, decode):
    into = decode.fetch("r", prefill, sender_timeout=0)
    await_heard(prefill, decode)
    assert not into.wait(4 * SETTLE)
    succeed(prefill.offer("r"), into)


def test_of_several_sources_one_is_enough(nodes):
    prefill, sources = nodes.prefill(announces=True), [nodes.near.address, nodes.far.address]
    decode = nodes.decode(announces=True)  # it is on the second source
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    awaits(nodes.near, ("send", "receiver", None))
    into = decode.fetch("r", sources, sender_timeout=BRIEF)
    fail("timeout", decode.fetch("other", sources, [20], 1, sender_timeout=2 * BRIEF))
    prefill.compute("r", SOURCE)
    succeed(out, into)
    decode.assert_holds(WHOLE)


def test_a_pause_of_the_source_daemon_is_not_held_against_its_engine(nodes, decode):
    prefill = nodes.prefill(announces=True)
    into = decode.fetch("r", prefill, sender_timeout=LIMIT)
    await_heard(prefill, decode)
    with nodes.near.frozen():
        time.sleep(LIMIT)
    assert not into.wait(SETTLE)
    succeed(prefill.offer("r"), into)
