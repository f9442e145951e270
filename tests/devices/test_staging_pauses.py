"""A staged rank that pauses with its ring full keeps its transfers, and holds up no other rank."""

import time

import pytest
from support.devices import one_device
from support.fixtures import fixed
from support.freezing import frozen
from support.kv import FULL, SOURCE, TARGET, TOKENS
from support.private_network import any_transport  # noqa: F401
from support.staged import HALF, TINY_RING, Numpy
from support.waiting import LIMIT, eventually, fail, succeed

from kvxferd import Rank
from kvxferd._cli.child import Child

WHOLE = ("r", TARGET, 0, TOKENS)
SPARE, KEPT, LOADED = ([*range(first, first + 7)] for first in (40, 47, 54))
PAST_THE_STALL_LIMIT = 1.3 * LIMIT
daemon_settings = fixed(
    {
        "staging": {**TINY_RING["staging"], "shared_bytes": "256KiB"},
        "pool": {"host_bytes": "16MiB"},
        "stall_timeout_seconds": LIMIT,
    }
)


@pytest.fixture
def pausing(nodes, cleanup):
    def start(daemon, dp_size=1):
        child = Child("support.pausing:Pausing", daemon.socket, nodes.model, dp_size)
        cleanup.enter_context(child).result()
        return child

    return start


def test_a_stopped_rank_keeps_its_transfers_and_holds_up_no_other(nodes, pausing):
    """It receives and sends, each beside a rank on the same link and in the same shared staging."""
    stopped, other = pausing(nodes.far, dp_size=2), nodes.prefill(shape=HALF)
    fellow = nodes.decode(device=Numpy(), shape=HALF, rank=Rank(dp=1, dp_size=2))
    stopped.call("open", "fetch", ["a", other.address], {"timeout": 60})
    stopped.call("open", "offer", ["b", SPARE], {"timeout": 60})
    nodes.far.await_metric("open_transfers", 2)
    waits = nodes.far.growth("ring_waits_total", direction="to_device")
    with frozen(stopped.process.pid):
        waiting = [other.offer("a", KEPT), other.fetch("b", nodes.far, SPARE)]
        eventually(waits)
        succeed(other.offer("r"), fellow.fetch("r", other))
        succeed(fellow.offer("s", SPARE), other.fetch("s", fellow, LOADED))
        time.sleep(PAST_THE_STALL_LIMIT)
        assert not any(transfer.done() for transfer in waiting)
    succeed(*waiting)
    stopped.call("finish", ["a", TARGET, 0, TOKENS], ["b", SPARE, 0, TOKENS])
    fellow.assert_holds(WHOLE, ("s", SPARE, 0, TOKENS))
    tables = {"a": KEPT, "b": SPARE, "r": SOURCE, "s": LOADED}
    other.assert_holds(*((request, table, 0, TOKENS) for request, table in tables.items()))


@one_device
def test_each_transfer_waits_for_a_stuck_device_by_its_own_deadline(late_device, nodes, prefill):
    stuck = nodes.decode(device=late_device)
    succeed(stuck.keep("kept", KEPT))
    with late_device.copies_stalled():
        began = time.monotonic()
        patient = [
            prefill.offer("r"),
            stuck.fetch("r", prefill, timeout=60),
            stuck.recall("kept", LOADED, timeout=60),
            stuck.save([b"key"], blocks=KEPT[:1], timeout=60),
        ]
        patient.append(stuck.fetch("not yet sent", prefill, [63], 1))
        out, into = prefill.offer("a", SPARE), stuck.fetch("a", prefill, SPARE)
        load = stuck.recall("kept", [62])
        save = stuck.save([b"other key"], blocks=KEPT[:1])
        fail("device", out, save, naming="no device copy has finished")
        assert time.monotonic() - began >= LIMIT
        nodes.far.await_metric("open_transfers", 4)
        assert not any(transfer.done() for transfer in patient)
    fail("device", into, load)
    succeed(prefill.offer("not yet sent", [63], 1), *patient)
    stuck.write("the next owner", [*SPARE, 62], 0, FULL + 16)
    late_device.synchronize()
    stuck.assert_holds(
        WHOLE,
        ("kept", KEPT, 0, FULL),
        ("kept", LOADED, 0, FULL),
        ("not yet sent", [63], 0, 1),
        ("the next owner", [*SPARE, 62], 0, FULL + 16),
    )


@one_device
def test_dropped_frames_come_again_from_each_rank_and_of_the_last_attempt(late_device, nodes):
    senders = [nodes.prefill(rank=Rank(tp=tp, tp_size=2)) for tp in range(2)]
    stuck, healthy = nodes.decode(device=late_device), nodes.decode(name="healthy")
    waits = nodes.far.growth("ring_waits_total")

    def pass_by(request):
        succeed(*(s.offer(request, SPARE) for s in senders), healthy.fetch(request, nodes.near))

    with late_device.copies_stalled():
        into = stuck.fetch("r", nodes.near, timeout=60)
        outs = [sender.send("r", blocks=SOURCE, tokens=TOKENS, slot=0) for sender in senders]
        senders[0].compute("first attempt", SOURCE)
        eventually(waits)
        pass_by("a")
        outs[0].restart()
        outs[0].extend(SOURCE)
        for sender in senders:
            sender.compute("r", SOURCE)
        pass_by("b")
    succeed(into, *outs)
    stuck.assert_holds(WHOLE)
