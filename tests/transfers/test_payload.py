"""The small payload that travels with a transfer's KV."""

import random

import pytest
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import LIMIT, SETTLE, WAIT_SECONDS, await_heard, awaits, fail, succeed

from kvxferd import Rank

WHOLE = ("r", TARGET, 0, TOKENS)
MOST = 128 << 10


@pytest.mark.parametrize("size", [0, 1, 32 << 10, (32 << 10) + 1, MOST])
def test_a_payload_that_is_set_before_the_receiver_calls(prefill, decode, size):
    payload, out = random.Random(size).randbytes(size), prefill.offer("r")
    out.set_payload(payload)
    succeed(into := decode.fetch("r", prefill, wants_payload=True), out)
    assert into.payload == payload
    decode.assert_holds(WHOLE)


def test_the_kv_alone_ends_neither_side(prefill, decode):
    out, into = prefill.offer("r"), decode.fetch("r", prefill, wants_payload=True)
    assert all(into.wait_layer(layer, WAIT_SECONDS) for layer in decode.layers)
    assert not into.wait(SETTLE)
    assert (out.done(), into.payload, decode.finished()) == (False, None, [])
    assert "open" in repr(into)
    out.set_payload(b"token")
    succeed(into, out)
    assert into.payload == b"token"


def test_the_payload_alone_ends_neither_side_and_outlasts_a_restart(prefill, decode):
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    into = decode.fetch("r", prefill, wants_payload=True)
    out.set_payload(b"first")
    await_heard(prefill, decode)
    out.restart()
    out.extend(SOURCE)
    out.set_payload(b"second")
    assert not into.wait(SETTLE)
    assert into.payload is None
    prefill.compute("r", SOURCE)
    succeed(into, out)
    assert into.payload == b"first"
    decode.assert_holds(WHOLE)


def test_a_receiver_that_has_every_token_still_waits_for_it(nodes, prefill, decode):
    out, into = prefill.offer("r"), decode.fetch("r", prefill, have=TOKENS, wants_payload=True)
    awaits(nodes.far, ("receive", "sender", None))
    out.set_payload(b"token")
    succeed(into, out)
    assert into.payload == b"token"
    decode.assert_holds()


def test_a_receiver_that_does_not_want_it_does_not_get_it(prefill, decode):
    out = prefill.offer("r")
    out.set_payload(b"token")
    succeed(into := decode.fetch("r", prefill), out)
    assert into.payload is None
    out.set_payload(b"too late")


def test_one_rank_on_one_of_two_sources_gives_it_to_every_receiving_rank(nodes):
    senders = [nodes.prefill(rank=Rank(0, 2), name="p"), nodes.decode(rank=Rank(1, 2), name="p")]
    receivers = [nodes.decode(rank=Rank(tp, 4)) for tp in range(4)]
    sources = [sender.address for sender in senders]
    sends = [sender.offer("r") for sender in senders]
    receives = [rank.fetch("r", sources, wants_payload=True) for rank in receivers]
    sends[1].set_payload(b"token")
    succeed(*receives, *sends)
    assert [into.payload for into in receives] == [b"token"] * 4


def test_another_prompt_gets_no_payload(prefill, decode):
    out = prefill.offer("r", tag="mine")
    out.set_payload(b"token")
    into = decode.fetch("r", prefill, tag="theirs", have=TOKENS, wants_payload=True)
    fail("mismatch", into, out, naming="tag")
    assert into.payload is None


@pytest.mark.parametrize("side", [0, 1])
def test_a_cancel_after_the_last_byte_of_kv_fails_both_sides(prefill, decode, side):
    transfers = prefill.offer("r"), decode.fetch("r", prefill, wants_payload=True)
    assert all(transfers[1].wait_layer(layer, WAIT_SECONDS) for layer in decode.layers)
    transfers[side].cancel()
    fail("cancelled", *transfers)


def test_a_late_payload_is_no_stall_and_a_missing_one_times_out(cluster):
    limits = {"stall_timeout_seconds": LIMIT / 2, "wait_timeout_seconds": 1.5 * LIMIT}
    _, _, prefill, decode = cluster.pair(transport="tcp", **limits)
    late, never = prefill.offer("r"), prefill.offer("s", [30], 1)
    into = decode.fetch("r", prefill, wants_payload=True)
    forsaken = decode.fetch("s", prefill, [30], 1, wants_payload=True)
    assert not into.wait(LIMIT)
    late.set_payload(b"token")
    succeed(into, late)
    fail("timeout", never, forsaken, naming="payload")


def test_a_damaged_payload_is_sent_again(cluster, proxy_to):
    near, far, prefill, decode = cluster.pair(transport="tcp")
    proxy, payload = proxy_to(near), random.Random(0).randbytes(MOST)
    proxy.flip(MOST // 2, "from_source")
    out, into = prefill.offer("r"), decode.fetch("r", proxy, wants_payload=True)
    out.set_payload(payload)
    succeed(into, out)
    assert into.payload == payload
    assert [line for line in far.log() if "resumed a link" in line.values()]


def test_more_payloads_than_a_link_may_leave_unsent_wait_for_a_frozen_receiver(cluster):
    near, far, prefill, decode = cluster.pair(transport="tcp", heartbeat_timeout_seconds=20)
    ids, nothing = list(map(str, range(640))), {"blocks": [], "tokens": 0}
    sends = [prefill.send(id, **nothing) for id in ids]
    receives = [
        decode.receive(id, source=near.address, wants_payload=True, **nothing) for id in ids
    ]
    await_heard(prefill, decode)
    with far.frozen():
        for out in sends:
            out.set_payload(out.id.encode().ljust(MOST))
            prefill.lookup([b"key"])  # whose answer shows that the daemon has read the payload
    succeed(*receives, *sends)
    assert [into.payload.rstrip().decode() for into in receives] == ids
    assert not [line for line in far.log() if "resumed a link" in line.values()]


def test_wrong_arguments_leave_the_transfer_open(prefill, decode):
    out = prefill.offer("r")
    for wrong in (bytes(MOST + 1), "text", None):
        with pytest.raises(ValueError, match="a payload must be bytes, and at most 131072"):
            out.set_payload(wrong)
    with pytest.raises(ValueError, match="wants_payload"):
        decode.fetch("r", prefill, wants_payload=1)
    succeed(decode.fetch("r", prefill), out)
