"""Saves that follow a slot's steps, and sends and saves that follow a load."""

import os
import time

import pytest
from support.devices import Cpu
from support.fixtures import fixed
from support.kv import BLOCK_BYTES, FULL, SOURCE, TARGET, arrived, keys
from support.waiting import SETTLE, WAIT_SECONDS, eventually, fail, settles, succeed

LAYER = 7 * BLOCK_BYTES // 4
WHOLE = ("r", TARGET, 0, FULL)
PREFIX = SOURCE[:4]
REST = (0, 64, FULL - 64)

transport = fixed("shm")
daemon_settings = fixed(
    {
        "pool": {"host_bytes": "32MiB"},
        "gate": {"deadline_seconds": 600, "prefetch_layers": 0, "saves": False},
        "staging": {"ring_bytes": "1MiB"},
    }
)


@pytest.fixture(params=["mapped", "staged"])
def rank(request, nodes):
    return nodes.prefill(device=Cpu() if request.param == "staged" else None)


def assert_recalls(worker, blocks=7):
    worker.reset()
    succeed(worker.recall("r", TARGET[:blocks]))
    worker.assert_holds(("r", TARGET, 0, 16 * blocks))


@pytest.mark.parametrize("first_block", [0, 2])
def test_a_save_follows_chunks_that_split_its_blocks(rank, first_block):
    succeed(rank.keep("r", SOURCE[:first_block]))
    rest = slice(first_block, None)
    save = rank.save(keys("r")[rest], blocks=SOURCE[rest], first_block=first_block, slot=3)
    for cached, new in (0, 20), (20, 50), (70, 41):
        rank.compute("r", SOURCE, cached, new, slot=3)
        assert not save.wait(0.03)
    assert rank.hits("r") == first_block
    rank.compute("r", [*SOURCE, 50], 111, 9, slot=3)
    succeed(save)
    assert_recalls(rank)


@pytest.mark.parametrize("ending", ["cancel", "exception", "close"])
def test_a_half_saved_block_is_never_a_hit(nodes, rank, ending):
    other, saved = nodes.prefill(name="other"), nodes.near.growth("pool_bytes_total")
    used = nodes.near.growth("pool_used_bytes")
    save = rank.save(keys("r"), blocks=SOURCE, slot=0)
    step = rank.step([(0, 0, FULL)]).__enter__()
    for layer in range(3):
        step.layer_written(layer)
    eventually(lambda: saved() == 3 * LAYER)
    assert other.hits("r") == 0
    fail("evicted", other.recall("r"))
    if ending != "exception":
        save.cancel() if ending == "cancel" else rank.close()
    step.__exit__(KeyError if ending == "exception" else None, None, None)
    fail("step_failed" if ending == "exception" else "cancelled", save)
    eventually(lambda: used() == 0)
    assert other.hits("r") == 0
    succeed(other.keep("r"))
    assert_recalls(other)


def test_a_slot_that_starts_over_cancels_its_save(prefill):
    save = prefill.save(keys("r"), blocks=SOURCE, slot=0)
    prefill.compute("r", SOURCE, 0, 48)
    prefill.compute("another request", SOURCE, 0, FULL)
    fail("cancelled", save, naming="started over")
    assert prefill.hits("r") == 0


@pytest.mark.parametrize("first_block", [0, 3], ids=["in its table", "beyond its table"])
def test_a_restart_cancels_its_slots_saves(prefill, first_block):
    out = prefill.send("r", blocks=SOURCE[:3], tokens=FULL, slot=0)
    prefill.compute("r", SOURCE, 0, 48)
    rest = slice(first_block, None)
    save = prefill.save(keys("r")[rest], blocks=SOURCE[rest], first_block=first_block, slot=0)
    bystander = prefill.save(keys("other", 1), blocks=SOURCE[:1], slot=1)
    out.restart()
    assert save.done()
    fail("cancelled", save, naming="restarted")
    assert not bystander.done()


@pytest.mark.parametrize("save_first", [False, True])
def test_a_restart_cancels_them_also_when_its_send_has_ended(prefill, save_first):
    calls = [
        lambda: prefill.send("r", blocks=SOURCE[:3], tokens=FULL, slot=0),
        lambda: prefill.save(keys("r")[3:], blocks=SOURCE[3:], first_block=3, slot=0),
    ]
    order = -1 if save_first else 1
    out, save = [call() for call in calls[::order]][::order]
    out.cancel()
    out.restart()
    fail("cancelled", save, naming="restarted")


def test_a_restart_of_an_ended_send_with_no_slot_cancels_the_saves_of_its_blocks(nodes, prefill):
    with nodes.near.frozen():
        out = prefill.send("r", blocks=SOURCE, tokens=FULL)
        save = prefill.save(keys("r")[:3], blocks=SOURCE[:3])
        out.cancel()
        out.restart()
    fail("cancelled", save, naming="restarted")


def test_a_restart_spares_the_saves_of_its_slots_next_request(prefill):
    out = prefill.send("old", blocks=range(40, 47), tokens=FULL, slot=0)
    prefill.compute("old", range(40, 47), 0, FULL)
    save = prefill.save(keys("r"), blocks=SOURCE, slot=0)
    out.restart(slot=1)
    prefill.compute("r", SOURCE, 0, FULL)
    succeed(save)
    assert_recalls(prefill)


def prime(rank):
    succeed(rank.keep("r", PREFIX))
    rank.reset()
    rank.finished()


def start(rank, order):
    """A load of the prefix, and a send and a save that read it, called in the given order."""
    load = rank.recall("r", PREFIX) if order != "load last" else None
    out = rank.send("r", blocks=[] if order == "extend" else SOURCE, tokens=FULL, slot=0)
    if order == "extend":
        out.extend(SOURCE)
    save = rank.save(keys("copy"), blocks=SOURCE, slot=0)
    return load or rank.recall("r", PREFIX), out, save


ORDERS = ["load first", "load last", "extend"]


@pytest.mark.parametrize("order", ORDERS)
def test_readers_wait_for_each_layer_of_a_load(nodes, rank, decode, order):
    prime(rank)
    into, saved = (
        decode.fetch("r", rank, tokens=FULL),
        nodes.near.growth("pool_bytes_total", direction="save"),
    )
    with rank.step([(9, 0, 1)]):  # keeps the gate shut from the start
        load, out, save = start(rank, order)
        with rank.step([REST]) as step:
            rank.write("r", SOURCE, 64, FULL)
            for layer in rank.layers:
                step.layer_written(layer)
            step.attention_start(1)
            settles(lambda: (arrived(into), saved()), ([0, 1], 2 * LAYER))
    succeed(load, into, out, save)
    decode.assert_holds(WHOLE)
    rank.reset()
    succeed(rank.recall("copy"))
    rank.assert_holds(WHOLE)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("reason", ["evicted", "cancelled"])
def test_readers_fail_with_their_load(rank, decode, order, reason):
    if reason == "cancelled":
        prime(rank)
    into = decode.fetch("r", rank, tokens=FULL)
    with rank.step([(9, 0, 1)]):
        load, out, save = start(rank, order)
        rank.compute("r", SOURCE, *REST[1:])
        if reason == "cancelled":
            load.cancel()
        fail(reason, out, into, save, load)
    decode.assert_holds()
    assert rank.hits("copy") == 0


@pytest.mark.parametrize("outcome", ["loaded", "evicted"])
def test_a_layers_signal_does_not_overtake_a_load_called_within_the_step(
    nodes, rank, decode, outcome
):
    """The daemon finds both at once, and its native threads are quicker than its Python."""
    if outcome == "loaded":
        prime(rank)
    into = decode.fetch("r", rank, tokens=FULL)
    out = rank.send("r", blocks=SOURCE, tokens=FULL, slot=0)
    save = rank.save(keys("copy"), blocks=SOURCE, slot=0)
    with rank.step([REST]) as step:
        rank.write("r", SOURCE, 64, FULL)
        time.sleep(SETTLE)
        with nodes.near.frozen():
            for block in range(40, 60):
                rank.recall("a backlog", [block])
            rank.recall("r", PREFIX)
            for layer in rank.layers:
                step.layer_written(layer)
        settles(lambda: rank.hits("copy"), 0)
    if outcome == "loaded":
        succeed(into, out, save)
        decode.assert_holds(WHOLE)
    else:
        fail("evicted", into, out, save)
        decode.assert_holds()


@pytest.mark.parametrize("told_by", ["done", "wait", "finished"])
def test_a_failed_load_fails_readers_until_the_engine_knows(nodes, prefill, decode, told_by):
    load = prefill.recall("r", PREFIX)
    eventually(lambda: "evicted" in repr(load))
    into = decode.fetch("r", prefill)
    fail("evicted", prefill.send("r", blocks=SOURCE, tokens=FULL), into)
    fail("evicted", prefill.save(keys("r"), blocks=SOURCE))
    out = prefill.send("late table", blocks=[], tokens=FULL, slot=0)
    out.extend(SOURCE)
    fail("evicted", out)
    decode.assert_holds()
    assert prefill.hits("r") == 0
    assert prefill.finished() if told_by == "finished" else getattr(load, told_by)()
    succeed(
        prefill.keep("r"), prefill.offer("r", tokens=FULL), decode.fetch("r", prefill, tokens=FULL)
    )
    decode.assert_holds(WHOLE)


def test_blocks_take_one_load_at_a_time_and_a_cancelled_one_is_forgotten(prefill, decode):
    prime(prefill)
    with prefill.step([(9, 0, 1)]):
        load = prefill.recall("r", PREFIX)
        with pytest.raises(ValueError, match=f"still being filled, by {load.id}"):
            prefill.recall("other", SOURCE[3:])
        load.cancel()
    succeed(prefill.offer("r", tokens=FULL), decode.fetch("r", prefill, tokens=FULL))
    decode.assert_holds(WHOLE)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reaches_neither_its_parents_gate_nor_its_transfers(prefill, decode):
    prime(prefill)
    out = prefill.offer("other", table := list(range(40, 47)))
    with prefill.step([(9, 0, 1)]) as step:
        load = prefill.recall("r", PREFIX)
        time.sleep(SETTLE)  # so that no thread holds the client's lock at the fork
        if (child := os.fork()) == 0:
            try:
                step.attention_start(0)
                prefill.recall("absent", table)
                step.__exit__(None, None, None)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        time.sleep(SETTLE)
        assert not load.wait_layer(0, 0)
    succeed(load, out, decode.fetch("other", prefill))


def test_a_restart_frees_a_send_from_its_old_load(prefill, decode):
    prime(prefill)
    into = decode.fetch("r", prefill, tokens=FULL)
    with prefill.step([(9, 0, 1)]):
        load, out, _ = start(prefill, "load first")
        out.restart()
        load.cancel()
        assert not out.wait(SETTLE)
    out.extend(table := list(range(40, 47)))
    prefill.compute("r", table, 0, FULL)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_a_request_is_loaded_computed_saved_and_sent_in_one_step(device, nodes):
    prefill, decode = nodes.prefill(device=device), nodes.decode(device=device)
    prime(prefill)
    into = decode.fetch("r", prefill, tokens=FULL)
    load = prefill.recall("r", SOURCE[: prefill.hits("r")])
    out = prefill.send("r", blocks=SOURCE, tokens=FULL, slot=0, written=64)
    save = prefill.save(keys("r")[4:], blocks=SOURCE[4:], first_block=4, slot=0)
    with prefill.step([REST]) as step:
        for layer in prefill.layers:
            prefill.write("r", SOURCE, 64, FULL, [layer])
            step.layer_written(layer)
            assert load.wait_layer(layer, WAIT_SECONDS)
            step.attention_start(layer)
            step.attention_end(layer)
    succeed(load, into, out, save)
    decode.assert_holds(WHOLE)
    assert_recalls(prefill)
