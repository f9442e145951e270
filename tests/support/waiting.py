import time

import pytest

import kvxferd
from kvxferd._cli.operator import status

WAIT_SECONDS = 20  # seconds before a test calls something a hang; no test measures speed
SETTLE = 0.15  # long enough for something that must not happen to happen
LIMIT = 2  # seconds, for a timeout that a test sits out: above the pauses of a loaded machine


def eventually(condition, what="the condition"):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never held"
        time.sleep(0.005)
    return value


def settles(read, value):
    """It gets to the value, and no further."""
    deadline = time.monotonic() + WAIT_SECONDS
    while read() != value and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(SETTLE)
    assert (found := read()) == value, f"{found} instead of {value}"


def succeed(*transfers):
    for transfer in transfers:
        transfer.result(WAIT_SECONDS)


def awaits(daemon, *expected):
    """Until its status lists these transfers, each as (direction, what it waits for, layer)."""

    def found():
        transfers = status.fetch_overview(daemon.socket).details.transfers
        return [(t.direction, t.waits_for, t.layer) for t in transfers]

    try:
        eventually(lambda: found() == list(expected))
    except AssertionError:
        assert found() == list(expected)


def await_heard(prefill, decode):
    """Until the source has handled all that this rank has called so far. No KV moves."""
    call = {"blocks": [0], "tokens": 1}
    into = decode.receive("barrier", source=prefill.address, have=1, **call)
    succeed(into, prefill.send("barrier", **call))


def fail(reason, *transfers, naming=""):
    for transfer in transfers:
        with pytest.raises(kvxferd.TransferError) as caught:
            transfer.result(WAIT_SECONDS)
        assert caught.value.reason == reason, caught.value
        assert naming in caught.value.detail, caught.value


def status_under_repeated_sigterm(process):
    deadline = time.monotonic() + WAIT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        process.terminate()
        time.sleep(0.0005)
    return process.returncode
