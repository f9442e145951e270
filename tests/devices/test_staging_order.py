"""No read before its event, no write before the engine's queued work, no report before the copy."""

import time

import pytest
from support.fixtures import fixed
from support.kv import FULL, SOURCE, TARGET, TOKENS, arrived, keys
from support.waiting import SETTLE, WAIT_SECONDS, fail, settles, succeed

from kvxferd.gate import record_attention_compute_start

WHOLE = ("r", TARGET, 0, TOKENS)
CHUNK = (0, 0, TOKENS)

transport = fixed("tcp")


@pytest.fixture(scope="module")
def daemon_settings():
    """Without the gate, which could hide a missing wait."""
    gate = {"loads": False, "saves": False}
    return {"staging": {"ring_bytes": "1MiB"}, "pool": {"host_bytes": "16MiB"}, "gate": gate}


@pytest.fixture
def staged(late_device, nodes):
    return nodes.prefill(device=late_device)


def assert_recalls(worker, request):
    worker.reset()
    succeed(worker.recall(request))
    worker.assert_holds((request, TARGET, 0, FULL))


@pytest.mark.parametrize("how", ["final", "prefix final", "layer_written", "end of the step"])
def test_nothing_is_read_before_the_device_has_written_it(late_device, nodes, staged, decode, how):
    into = decode.fetch("r", staged)
    saved = nodes.near.growth("pool_bytes_total", direction="save")
    if how in ("layer_written", "end of the step"):  # their own marks pass before the stall
        out = staged.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
        save = staged.save(keys("r"), blocks=SOURCE, slot=0)
        late_device.synchronize()
    with late_device.stalled():
        if how == "final":
            save, out = staged.keep("r"), staged.send("r", blocks=SOURCE, tokens=TOKENS)
        elif how == "prefix final":
            save = staged.keep("r")
            out = staged.send("r", blocks=SOURCE, tokens=TOKENS, slot=0, written=64)
        elif how == "layer_written":
            staged.compute("r", SOURCE, 0, FULL)
        else:
            with staged.step([(0, 0, FULL)]):
                staged.write("r", SOURCE, 0, FULL)
        time.sleep(SETTLE)
        decode.assert_holds()
        assert saved() == 0
    if how == "prefix final":
        staged.compute("r", SOURCE, 64, 36)
    succeed(into, out, save)
    decode.assert_holds(WHOLE)
    assert_recalls(staged, "r")


def test_a_layer_goes_once_its_event_is_reached_while_later_ones_wait(late_device, staged, decode):
    out, into = staged.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", staged)
    with staged.step([CHUNK]) as step:
        staged.write("r", SOURCE, layers=[0])
        step.layer_written(0)
        with late_device.stalled():
            staged.write("r", SOURCE, layers=[1, 2, 3])
            step.layer_written(1)
            settles(lambda: arrived(into), [0])
        settles(lambda: arrived(into), [0, 1])
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_nothing_is_loaded_before_work_queued_on_the_blocks(late_device, nodes, staged):
    other = nodes.prefill(name="other")
    succeed(other.keep("r"))
    with late_device.stalled():
        staged.write("the last owner", TARGET, 0, FULL)
        into = staged.recall("r")
        assert not into.wait_layer(0, SETTLE)
        staged.assert_holds()
    succeed(into)
    late_device.synchronize()
    staged.assert_holds(("r", TARGET, 0, FULL))


def test_nothing_is_reported_before_its_copy_has_finished(late_device, nodes, staged, decode):
    succeed(staged.keep("old"))
    table = SOURCE[:1]
    staged.reset(("a", table, 0, 16))
    with late_device.copies_stalled():
        transfers = [
            staged.recall("old", [20]),
            staged.fetch("b", decode, [21], 16),
            decode.offer("b", [22], 16),
            staged.save(keys("a", 1), blocks=table),
            staged.send("a", blocks=table, tokens=16),
            decode.fetch("a", staged, [23], 16),
        ]
        time.sleep(SETTLE)
        assert [arrived(transfer) for transfer in transfers] == [[]] * 6
        assert staged.hits("a") == 0
    succeed(*transfers)
    staged.assert_holds(("a", table, 0, 16), ("old", [20], 0, 16), ("b", [21], 0, 16))
    decode.assert_holds(("b", [22], 0, 16), ("a", [23], 0, 16))


@pytest.fixture(params=["external", "counters"])
def foreign(request, late_device, nodes, sender, unguarded):
    """A staged rank, and how its own code signals a pass's layers from first to last."""
    if request.param == "external":
        key = request.getfixturevalue("queue").key
        worker = nodes.prefill(device=late_device, signals="external", queue_key=key)
        sender.do("queue", key)

        def signal(first, last):
            sender.signal(first, last, CHUNK)

    else:
        suffix = request.getfixturevalue("suffix")
        worker = nodes.prefill(device=late_device, signals="counters", counter_suffix=suffix)
        sender.do("counters", suffix)

        def signal(first, last):
            if first == 0:
                sender.do("pass")
            sender.do("layer", last)

    with worker.engine:
        yield worker, signal


def test_foreign_signals_count_after_python_has_left_the_step(late_device, foreign, decode):
    prefill, signal = foreign
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    prefill.write("r", SOURCE, layers=[0, 1])
    late_device.synchronize()
    with late_device.stalled():
        with prefill.step([CHUNK]):
            prefill.write("r", SOURCE, layers=[2, 3])
        settles(lambda: arrived(into), [])
        signal(0, 1)
        settles(lambda: arrived(into), [0, 1])
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_foreign_signals_of_a_step_still_running_do_not_count_for_the_next(
    late_device, foreign, decode
):
    prefill, signal = foreign
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    late_device.synchronize()
    with late_device.stalled():
        with prefill.step([(1, 0, TOKENS)]):
            pass
        with prefill.step([CHUNK]):
            prefill.write("r", SOURCE)
        signal(0, 3)
        settles(lambda: arrived(into), [])
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_no_transfer_starts_in_a_graph(late_device, staged, decode):
    with late_device.capturing():
        for call in (
            lambda: staged.send("r", blocks=SOURCE, tokens=TOKENS, slot=0),
            lambda: staged.fetch("r", decode),
            lambda: staged.save(keys("r"), blocks=SOURCE),
            lambda: staged.recall("r"),
        ):
            with pytest.raises(RuntimeError, match="being captured"):
                call()
    succeed(staged.offer("r"), decode.fetch("r", staged))
    decode.assert_holds(WHOLE)


def test_a_step_that_was_only_captured_has_written_nothing(late_device, staged, decode):
    out, into = staged.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", staged)
    save = staged.save(keys("r", 6), blocks=SOURCE[:6], slot=0)
    with late_device.capturing(), staged.step([CHUNK]) as step:
        for layer in staged.layers:
            step.layer_written(layer)
            record_attention_compute_start()
            step.attention_start(layer)
            step.attention_end(layer)
    fail("step_failed", out, into, save, naming="captured")
    decode.assert_holds()
    assert staged.hits("r") == 0


def test_hooks_captured_within_a_step_wait_for_its_end(late_device, staged, decode):
    out, into = staged.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", staged)
    with staged.step([CHUNK]) as step:
        with late_device.capturing():
            step.layer_written(0)
        assert not into.wait_layer(0, SETTLE)
        staged.write("r", SOURCE)
    assert into.wait_layer(0, WAIT_SECONDS)
    succeed(into, out)
    decode.assert_holds(WHOLE)
