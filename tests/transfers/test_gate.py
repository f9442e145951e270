"""Gated copies run in attention's windows. A blocking wait would lift the gate, so these poll."""

import time

import pytest
from support.devices import Cpu
from support.fixtures import fixed
from support.kv import BLOCK_BYTES, FULL, SOURCE, TARGET, TOKENS, arrived, keys
from support.waiting import SETTLE, WAIT_SECONDS, eventually, settles, succeed

from kvxferd import Rank, gate

LAYER = 7 * BLOCK_BYTES // 4
CHUNK = (0, 0, FULL)
LOADED = ("old", TARGET, 0, FULL)
ELSEWHERE = list(range(40, 47))


def settings(**gate):
    return {
        "gate": {"deadline_seconds": 600, **gate},
        "pool": {"host_bytes": "16MiB"},
        "staging": {"ring_bytes": "1MiB"},
    }


transport = fixed("tcp")
daemon_settings = fixed(settings(prefetch_layers=1))


@pytest.fixture(autouse=True)
def no_current_gate(monkeypatch):
    monkeypatch.setattr(gate, "_current", None)


def primed(worker):
    succeed(worker.keep("old"))
    worker.reset()
    return worker


@pytest.fixture
def rank(nodes):
    return primed(nodes.prefill())


@pytest.fixture(params=["mapped", "staged"])
def access(request):
    return Cpu() if request.param == "staged" else None


def copied(daemon, direction):
    return daemon.growth("pool_bytes_total", direction=direction)


def test_an_idle_ranks_gate_is_open_whatever_its_neighbours_do(nodes, rank):
    with nodes.prefill(name="busy").step([CHUNK]):
        eventually(rank.recall("old").done)
        eventually(rank.keep("new", ELSEWHERE).done)
    rank.assert_holds(LOADED, ("new", ELSEWHERE, 0, FULL))


def test_a_load_runs_one_layer_ahead_of_attention(nodes, access):
    rank = primed(nodes.prefill(device=access))
    waits = nodes.near.growth("gate_wait_seconds_count", direction="load")
    with rank.step([CHUNK]) as step:
        load = rank.recall("old")
        settles(lambda: arrived(load), [])
        for layer in range(3):
            step.attention_start(layer)
            settles(lambda: arrived(load), list(range(layer + 2)))
        assert load.done()
    rank.assert_holds(LOADED)
    assert (waits(), nodes.near.metric("gate_deadlines_total")) == (4, 0)


def test_a_save_goes_only_in_windows_and_after_the_step(nodes, access):
    rank, saved = nodes.prefill(device=access), copied(nodes.near, "save")
    waited = nodes.near.growth("gate_wait_seconds_sum", direction="save")
    save = rank.save(keys("r"), blocks=SOURCE, slot=0)
    with rank.step([CHUNK]) as step:
        rank.write("r", SOURCE, 0, FULL)
        step.layer_written(0)
        settles(saved, 0)
        step.attention_start(0)
        step.layer_written(1)
        settles(saved, 2 * LAYER)
        step.attention_end(0)
        step.layer_written(2)
        step.attention_start(0)  # the first one counted
        settles(saved, 2 * LAYER)
    eventually(save.done)
    assert waited() > SETTLE
    rank.reset()
    succeed(rank.recall("r"))
    rank.assert_holds(("r", TARGET, 0, FULL))


def test_a_window_follows_the_device_and_not_python(late_device, nodes):
    rank = primed(nodes.prefill(device=late_device))
    with rank.step([CHUNK]) as step:
        load = rank.recall("old")
        late_device.synchronize()
        with late_device.stalled():
            step.attention_start(0)
            settles(lambda: arrived(load), [])
        settles(lambda: arrived(load), [0, 1])
        with late_device.stalled():
            step.__exit__(None, None, None)
            settles(lambda: arrived(load), [0, 1])
    eventually(load.done)
    rank.assert_holds(LOADED)


def test_a_late_event_of_an_earlier_step_leaves_the_gate_shut(late_device, nodes):
    rank = primed(nodes.prefill(device=late_device))
    with late_device.stalled():
        with rank.step([CHUNK]) as first:
            first.attention_start(3)
        second = rank.step([CHUNK]).__enter__()
        load = rank.recall("old")
    settles(lambda: arrived(load), [])
    second.attention_start(0)
    settles(lambda: arrived(load), [0, 1])
    second.__exit__(None, None, None)


def test_only_the_latest_open_step_opens_windows(rank):
    with rank.step([CHUNK]) as first, rank.step([(1, 0, 5)]) as second:
        load = rank.recall("old")
        first.attention_start(2)
        settles(lambda: arrived(load), [])
        second.attention_start(0)
        settles(lambda: arrived(load), [0, 1])


@pytest.mark.parametrize("resets", [False, True])
def test_each_recorded_start_stands_for_the_next_layer(rank, resets):
    gate.record_attention_compute_start()  # outside a step it counts for none
    with rank.step([CHUNK]):
        load = rank.recall("old")
        for layer in range(2):
            if resets:
                gate.reset_attention_compute_start_gate()
            gate.record_attention_compute_start()
            settles(lambda: arrived(load), list(range(layer + 2)))


def test_an_engine_with_both_hooks_is_counted_once(rank):
    with rank.step([CHUNK]) as step:
        load = rank.recall("old")
        step.attention_start(0)
        gate.record_attention_compute_start()
        gate.record_attention_compute_start()
        settles(lambda: arrived(load), [0, 1])


def test_a_wait_lifts_the_gate_for_what_it_waits_for(nodes, access):
    rank = primed(nodes.prefill(device=access))
    with rank.step([CHUNK]):
        load, other = rank.recall("old"), rank.recall("old", range(50, 57))
        save = rank.keep("new", ELSEWHERE)
        assert load.wait_layer(2, WAIT_SECONDS)
        settles(lambda: (arrived(load), arrived(other), save.done()), ([0, 1, 2], [], False))
        assert save.wait(WAIT_SECONDS)
        succeed(load)
        assert arrived(other) == []


def test_a_wait_that_gave_up_shuts_the_gate_again(rank):
    save = rank.save(keys("r"), blocks=SOURCE, slot=0)
    with rank.step([CHUNK]) as step:
        assert not save.wait(0.01)
        for layer in rank.layers:
            step.layer_written(layer)
        settles(save.done, False)


@pytest.mark.parametrize("kind", ["send", "save"])
def test_a_wait_lifts_the_gate_for_the_load_behind_it(rank, decode, kind):
    with rank.step([CHUNK]):
        rank.recall("old")
        if kind == "send":
            decode.fetch("old", rank)
            succeed(rank.send("old", blocks=TARGET, tokens=TOKENS))
            decode.assert_holds(("old", TARGET, 0, TOKENS))
        else:
            succeed(rank.save(keys("copy"), blocks=TARGET))


def test_sends_and_receives_pass_a_shut_gate(nodes, access):
    prefill, decode = nodes.prefill(device=access), nodes.decode(device=access)
    with prefill.step([CHUNK]), decode.step([CHUNK]):
        prefill.offer("r")
        eventually(decode.fetch("r", prefill).done)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_the_config_says_which_traffic_is_gated(cluster, access):
    daemon = cluster.daemon(**settings(loads=False, saves=False, sends=True))
    rank, decode = primed(cluster.worker(daemon, access)), cluster.worker(daemon, name="decode")
    sent = daemon.growth("bytes_total", direction="send")
    out = rank.send("r", blocks=ELSEWHERE, tokens=FULL, slot=0)
    with rank.step([CHUNK]) as step, decode.step([CHUNK]):
        eventually(rank.recall("old").done)
        eventually(rank.keep("r", ELSEWHERE).done)
        into = decode.fetch("r", daemon, tokens=FULL)
        step.layer_written(0)
        assert not into.wait_layer(0, SETTLE)
        step.attention_start(0)
        settles(lambda: arrived(into), [0])
        step.attention_end(0)
        for layer in (1, 2, 3):
            step.layer_written(layer)
        settles(sent, LAYER)
        succeed(out, into)
    decode.assert_holds(("r", TARGET, 0, FULL))
    assert daemon.metric("gate_wait_seconds_count") == 4
    assert daemon.metric("gate_wait_seconds_count", direction="send") == 4


def test_loads_and_saves_share_a_windows_bytes(cluster, access):
    daemon = cluster.daemon(**settings(window_bytes=40_001))
    rank = primed(cluster.worker(daemon, access))
    moved = daemon.growth("pool_bytes_total")
    with rank.step([CHUNK]) as step:
        load, save = rank.recall("old"), rank.keep("new", ELSEWHERE)
        for layer in range(3):
            step.attention_start(layer)
            settles(moved, (layer + 1) * 40_001)
    eventually(lambda: load.done() and save.done())
    succeed(rank.recall("new", range(50, 57)))
    rank.assert_holds(LOADED, ("new", ELSEWHERE, 0, FULL), ("new", range(50, 57), 0, FULL))


@pytest.mark.parametrize(
    ("depth", "share", "layers"),
    [(0, 1, [1, 2]), (2, 0.25, [1.5, 2.5]), (2, 0, [1, 2]), (512, 0.5, [2.5, 3])],
)
def test_prefetch_has_a_depth_and_a_share(cluster, depth, share, layers):
    daemon = cluster.daemon(**settings(prefetch_layers=depth, prefetch_share=share))
    rank, loaded = primed(cluster.worker(daemon)), copied(daemon, "load")
    with rank.step([CHUNK]) as step:
        load = rank.recall("old")
        for layer, expected in enumerate(layers):
            step.attention_start(layer)
            settles(loaded, expected * LAYER)
            assert arrived(load) == list(range(layer + 1))
    eventually(load.done)
    rank.assert_holds(LOADED)


def test_the_stagger_delays_each_rank_in_turn(cluster):
    daemon = cluster.daemon(**settings(stagger_seconds=1, prefetch_layers=0))
    ranks = [primed(cluster.worker(daemon, rank=Rank(tp=tp, tp_size=2))) for tp in range(2)]
    with ranks[0].step([CHUNK]) as first, ranks[1].step([CHUNK]) as second:
        steps, loads = (first, second), [rank.recall("old") for rank in ranks]
        for layer, (prompt, delayed) in enumerate([(0, 1), (1, 0)]):
            began = time.monotonic()
            steps[delayed].attention_start(layer)
            steps[prompt].attention_start(layer)
            eventually(lambda: layer in arrived(loads[delayed]))  # noqa: B023
            assert time.monotonic() - began >= 1
            assert layer in arrived(loads[prompt])


def test_a_copy_goes_at_its_deadline_and_is_counted(cluster, access):
    daemon = cluster.daemon(**settings(deadline_seconds=0.3, sends=True))
    rank, decode = primed(cluster.worker(daemon, access)), cluster.worker(daemon, name="decode")
    with rank.step([CHUNK]):
        for direction, start in [
            ("load", lambda: rank.recall("old")),
            ("save", lambda: rank.keep("r", ELSEWHERE)),
            ("send", lambda: rank.offer("r", ELSEWHERE) and decode.fetch("r", daemon)),
        ]:
            began = time.monotonic()
            eventually(start().done)
            assert time.monotonic() - began >= 0.3
            assert daemon.metric("gate_deadlines_total", direction=direction) == 4
    rank.assert_holds(LOADED, ("r", ELSEWHERE, 0, FULL))
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_a_step_that_raises_opens_the_gate(rank):
    with pytest.raises(KeyError), rank.step([CHUNK]):  # noqa: PT012
        load = rank.recall("old")
        raise KeyError
    eventually(load.done)
    rank.assert_holds(LOADED)


def test_a_restarted_daemon_finds_the_gate_as_it_is(cluster):
    daemon = cluster.daemon(**settings())
    rank = cluster.worker(daemon)
    with rank.step([CHUNK]) as step:
        daemon.kill()
        daemon.start()
        eventually(lambda: daemon.metric("ranks") and rank._transfers.connection.up)
        save = rank.keep("r")
        settles(save.done, False)
        step.attention_start(0)
        eventually(save.done)
    succeed(save)
