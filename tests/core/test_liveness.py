"""When a partner counts as silent, on a made-up clock, and deadlines across a pause of our own."""

import asyncio
import socket
import time

import pytest

from kvxferd._core.protocol.liveness import Liveness, Verdict
from kvxferd._daemon.runtime.deadline import within

WAIT_SECONDS = 100


def first_silent(checks, pause_at, seconds):
    """The partner answers at once, except during its pause."""
    liveness, owed = Liveness(WAIT_SECONDS), False
    for now in checks:
        paused = pause_at <= now < pause_at + seconds
        if owed and not paused:
            liveness.heard()
        verdict = liveness.check(now, True)
        if verdict is Verdict.SILENT:
            return now
        owed = paused and (owed or verdict is Verdict.ASK)
        if verdict is Verdict.ASK and not paused:
            liveness.heard()
    return None


@pytest.mark.parametrize("step", [1, 5, 12])
def test_a_pause_of_nine_tenths_passes_wherever_it_starts(step):
    for start in range(100):
        assert first_silent(range(0, 400, step), start, 0.9 * WAIT_SECONDS) is None


def test_silence_is_found_within_the_patience():
    for start in range(100):
        assert first_silent(range(400), start, 1000) <= start + WAIT_SECONDS


def test_a_pause_of_our_own_is_not_held_against_the_partner():
    liveness = Liveness(WAIT_SECONDS)
    assert liveness.check(1000, True) is Verdict.ASK
    assert liveness.check(1000 + 5 * WAIT_SECONDS, True) is Verdict.FINE


def test_nothing_is_asked_while_nothing_waits():
    liveness = Liveness(WAIT_SECONDS)
    assert {liveness.check(now, False) for now in range(400)} == {Verdict.FINE}


def test_a_deadline_outlasts_a_stop_of_its_own_loop_and_no_silence():
    async def exchange(ours, theirs):
        loop = asyncio.get_running_loop()
        time.sleep(0.6)
        for _ in range(3):
            theirs.send(b"!")
            await asyncio.sleep(0.001)
            await loop.sock_recv(ours, 1)
        return "answered"

    async def main():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            assert await within(0.5, exchange(ours, theirs)) == "answered"
            with pytest.raises(asyncio.TimeoutError):
                await within(0.01, asyncio.get_running_loop().sock_recv(ours, 1))

    asyncio.run(main())
