"""kvxferd.gate: it opens when the device, and not Python, reaches attention."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvxferd import _devices, gate
from kvxferd._client import step
from kvxferd.gate import AttentionComputeStartGate


@pytest.fixture(autouse=True)
def no_current_gate(monkeypatch):
    monkeypatch.setattr(gate, "_current", None)


def test_it_opens_after_the_work_queued_before_attention(device):
    memory, layer = device.allocate(4), AttentionComputeStartGate()
    assert not layer.wait(0.01)
    device.write(memory, 0, b"norm")
    layer.record()
    assert layer.wait()
    assert device.read(memory) == b"norm"
    assert layer.wait(0)


def test_all_waiters_wake(device):
    layer = AttentionComputeStartGate()
    with ThreadPoolExecutor(4) as pool:
        waiters = [pool.submit(layer.wait, timeout) for timeout in (None, 60, 1e300, float("inf"))]
        early = not layer.wait(0.05) and not any(waiter.done() for waiter in waiters)
        layer.record()
        assert early
        assert [waiter.result() for waiter in waiters] == [True] * 4


def test_the_timeout_covers_the_device_too(late_device):
    layer = AttentionComputeStartGate()
    with ThreadPoolExecutor() as pool:
        with late_device.stalled():
            layer.record()
            patient = pool.submit(layer.wait, 60)
            assert not layer.wait(0)
            assert not layer.wait(0.25)
        assert patient.result()


def test_the_first_record_wins(late_device):
    layer = AttentionComputeStartGate()
    layer.record()
    with late_device.stalled():
        layer.record()
        assert layer.wait()


def test_of_racing_records_only_one_is_made(monkeypatch):
    layer, both_inside, calls = AttentionComputeStartGate(), threading.Event(), []

    def resolve_slowly(stream):
        calls.append(stream)
        if len(calls) > 1:
            both_inside.set()
        both_inside.wait(0.1)
        return _devices.CPU, 0

    monkeypatch.setattr(_devices, "resolve_stream", resolve_slowly)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(layer.record, [None, None]))
    assert len(calls) == 1


def test_a_given_stream_is_used_instead_of_the_current_one(late_device):
    on_current, on_side = AttentionComputeStartGate(), AttentionComputeStartGate()
    with late_device.stalled():
        on_current.record()
        on_side.record(late_device.framework.open_stream(1, 0))
        assert on_side.wait()
        assert not on_current.wait(0)


def test_a_record_during_capture_leaves_the_gate_unrecorded(device):
    layer = AttentionComputeStartGate()
    with device.capturing():
        layer.record()
    assert not layer.wait(0.05)
    layer.record()
    assert layer.wait()


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        AttentionComputeStartGate().wait(timeout)


def test_a_bad_stream_is_refused_and_does_not_use_up_the_gate():
    layer = AttentionComputeStartGate()
    with pytest.raises(ValueError, match="stream must be"):
        layer.record(7)
    layer.record()
    assert layer.wait()


def test_recording_before_there_is_a_gate_opens_none():
    gate.record_attention_compute_start()
    first = gate.get_attention_compute_start_gate()
    assert first is gate.get_attention_compute_start_gate()
    assert not first.wait(0.01)


def test_earlier_work_keeps_its_gate(device):
    earlier = gate.get_attention_compute_start_gate()
    later = gate.reset_attention_compute_start_gate()
    assert gate.get_attention_compute_start_gate() is later
    gate.record_attention_compute_start()
    assert later.wait()
    assert not earlier.wait(0.01)


def test_the_open_steps_hear_of_every_call(monkeypatch):
    heard = []
    monkeypatch.setattr(step, "attention_started", heard.append)
    gate.record_attention_compute_start()
    current = gate.reset_attention_compute_start_gate()
    gate.record_attention_compute_start()
    gate.record_attention_compute_start()
    assert heard == [None, current, current]
