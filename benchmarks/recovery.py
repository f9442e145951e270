"""How soon a killed or silent process is noticed, and what that costs the others."""

import contextlib
import itertools
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.small_ranks import start_rank
from kvxferd._cli.launch import LocalDaemon

_SETTLE_SECONDS = 0.05  # for a request to reach the other side
_QUIET_SECONDS = 1.0
_RETURN_SECONDS_MAX = 30.0
_ids = map(str, itertools.count())


class _Node:
    def __init__(
        self, stack: contextlib.ExitStack, folder: Path, name: str, transport: str
    ) -> None:
        self._stack = stack
        self.daemon = stack.enter_context(LocalDaemon(folder, name, transport=transport))
        self.start_engine()

    def start_engine(self) -> None:
        self.rank = self._stack.enter_context(start_rank(self.daemon.socket))
        self.rank.result()


@contextlib.contextmanager
def _nodes(count: int, transport: str) -> Iterator[list[_Node]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvxferd-")))
        yield [_Node(stack, folder, f"d{index}", transport) for index in range(count)]


def killed(transport: str, repeats: int) -> dict[str, float]:
    """In ms. Each figure is the worst of its repeats."""
    figures = {}
    with _nodes(2, transport) as (prefill, decode):
        _await_success(prefill, decode)
        for side, part in itertools.product(("prefill", "decode"), ("daemon", "engine")):
            victim = prefill if side == "prefill" else decode
            runs = [_kill(prefill, decode, victim, part) for _ in range(repeats)]
            figures[f"{side}_{part}_noticed_ms"] = max(run[0] for run in runs) * 1e3
            figures[f"{side}_{part}_back_ms"] = max(run[1] for run in runs) * 1e3
        runs = [_kill(prefill, decode, decode, "daemon", unread=True) for _ in range(repeats)]
        figures["decode_unread_noticed_ms"] = max(run[0] for run in runs) * 1e3
    return figures


def silent() -> dict[str, float]:
    """A third daemon freezes while it fetches from the prefill node and serves the decode node."""
    with _nodes(3, "tcp") as (prefill, decode, third):
        _await_success(prefill, decode)
        quiet = _latencies(prefill, decode, _after(_QUIET_SECONDS))
        _leave_open(prefill, third)
        _leave_open(third, decode)
        frozen_at = time.monotonic()
        third.daemon.process.send_signal(signal.SIGSTOP)
        prefill.rank.call("complete_send")  # more than the sockets take
        beside = _latencies(prefill, decode, lambda: prefill.rank.call("has_failed"), every=50)
        noticed = max(node.rank.call("failed_at") for node in (prefill, decode)) - frozen_at
        quiet += _latencies(prefill, decode, _after(_QUIET_SECONDS))
        third.daemon.process.kill()
    return {
        "noticed_seconds": noticed,
        "quiet_us": statistics.median(quiet) * 1e6,
        "beside_us": statistics.median(beside) * 1e6,
    }


def _kill(
    prefill: _Node, decode: _Node, victim: _Node, part: str, unread: bool = False
) -> tuple[float, float]:
    """Seconds from the kill to the other side's failure, and from the return to a success."""
    _leave_open(prefill, decode)
    process = victim.daemon.process if part == "daemon" else victim.rank.process
    if unread:  # a ping, so that its kernel resets the connection
        process.send_signal(signal.SIGSTOP)
        time.sleep(_QUIET_SECONDS)
    killed_at = time.monotonic()
    process.kill()
    noticed_at = (decode if victim is prefill else prefill).rank.call("failed_at")
    process.wait()
    (victim.daemon.start if part == "daemon" else victim.start_engine)()
    back_at = time.monotonic()
    return noticed_at - killed_at, _await_success(prefill, decode) - back_at


def _leave_open(prefill: _Node, decode: _Node) -> None:
    prefill.rank.call("begin_send", id := next(_ids))
    decode.rank.call("begin_receive", id, prefill.daemon.address)
    time.sleep(_SETTLE_SECONDS)
    if prefill.rank.call("has_failed") or decode.rank.call("has_failed"):
        raise RuntimeError("a request failed before the fault")


def _await_success(prefill: _Node, decode: _Node) -> float:
    """Requests fail at once on a rank that has not attached again, so it keeps trying."""
    too_late = _after(_RETURN_SECONDS_MAX)
    while not too_late():
        id = next(_ids)
        if prefill.rank.call("offer", id) and (
            arrived := decode.rank.call("receive", [id], prefill.daemon.address)
        ):
            return float(arrived)
        time.sleep(0.005)
    raise TimeoutError("no request has succeeded")


def _latencies(
    prefill: _Node, decode: _Node, over: Callable[[], bool], every: int = 1
) -> list[float]:
    seconds: list[float] = []
    while len(seconds) % every or not over():
        ids, began = [next(_ids)], time.monotonic()
        prefill.rank.start("send", ids)
        arrived = decode.rank.call("receive", ids, prefill.daemon.address)
        if not prefill.rank.result() or arrived is None:
            raise RuntimeError("a request between healthy daemons failed")
        seconds.append(arrived - began)
    return seconds


def _after(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline
