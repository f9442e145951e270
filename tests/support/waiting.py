import time

import pytest

import kvxferd

PATIENCE = 20  # seconds before a test calls something a hang; no test measures speed
SETTLE = 0.15  # long enough for something that must not happen to happen


def eventually(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never held"
        time.sleep(0.005)
    return value


def settles(read, value):
    """It gets to the value, and no further."""
    deadline = time.monotonic() + PATIENCE
    while read() != value and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(SETTLE)
    assert (found := read()) == value, f"{found} instead of {value}"


def succeed(*transfers):
    for transfer in transfers:
        transfer.result(PATIENCE)


def fail(reason, *transfers, naming=""):
    for transfer in transfers:
        with pytest.raises(kvxferd.TransferError) as caught:
            transfer.result(PATIENCE)
        assert caught.value.reason == reason, caught.value
        assert naming in caught.value.detail
