"""The requests of one seed, and which of their outcomes are acceptable."""

import math
from dataclasses import dataclass, field

from kvxferd._core.errors import Reason
from simulator.decode import Receive
from simulator.memory import TOKENS_MAX
from simulator.pool import Family
from simulator.prefill import Send


@dataclass(eq=False)
class Request:
    id: str
    prompt: int
    tokens: int
    wanted: int
    have: int
    written: int
    sources: list[str]
    timeouts: dict[str, float] = field(default_factory=dict)
    excused: set[Reason] = field(default_factory=set)
    sends: list[Send] = field(default_factory=list)
    receives: list[Receive] = field(default_factory=list)
    sender_timeout: float | None = None
    sent_at: float = math.inf  # when a daemon first heard of a send, and of a receive
    asked_at: float = math.inf
    family: Family | None = None  # if it uses the prefix pool
    loaded: int = 0  # tokens
    saved: range = range(0)  # blocks

    def __repr__(self):
        return f"{self.id}#{self.prompt}[{self.have}:{self.wanted} of {self.tokens}]"

    @property
    def tag(self):
        return bytes([self.prompt])

    @property
    def reasons(self):
        return {t.failure.reason for t in (*self.sends, *self.receives) if t.failure is not None}

    def failures(self, reasons):
        failures = (transfer.failure for transfer in (*self.sends, *self.receives))
        return [f"{f.reason.value}, {f.detail}" for f in failures if f and f.reason in reasons]


class Requests:
    def __init__(self, world):
        self._world = world
        self._rng = world.rng
        self._all = []
        self._called_at = {}  # so that each rank makes its calls in one order

    def add_some(self, count):
        """With few ids between them. Returns how long they take if nothing goes wrong."""
        world, rng = self._world, self._rng
        seconds, each = world.pool.fill() if world.pool else 0.0, world.request_seconds
        for _ in range(count):
            late = rng.random() < 0.03  # by enough for a tick to pass
            request = self.add(rng.choice("aab"), seconds, late * rng.random() * 0.15)
            if late or rng.random() < 0.1:
                request.sender_timeout = rng.random() * each
            if world.pool and rng.random() < 0.8:
                world.pool.join(request)
            self._disturb(request, seconds)
            seconds += rng.random() * 2 * each
        if world.pool:
            world.pool.add_some(seconds)
        return seconds + each

    def add(self, id, after_seconds, sender_delay=0.0):
        world, rng = self._world, self._rng
        tokens = rng.randint(1, TOKENS_MAX)
        wanted = tokens if rng.random() < 0.8 else rng.randint(1, tokens)
        have = 0 if rng.random() < 0.6 else rng.randint(0, wanted)
        written = rng.choice((0, 0, tokens, rng.randint(0, tokens)))
        request = Request(id, len(self._all), tokens, wanted, have, written, world.sources)
        self._all.append(request)
        request.sends = self._call(Send, world.prefill, request, after_seconds + sender_delay)
        request.receives = self._call(Receive, world.decode, request, after_seconds)
        return request

    def _disturb(self, request, after_seconds):
        """Preemptions, cancels, withdrawals and hard limits, about when its bytes move."""
        rng, clock = self._rng, self._world.clock

        def moment():
            return after_seconds + rng.random() * self._world.request_seconds

        for _ in range(rng.choice((0, 0, 1, 2))):
            when = moment()
            for send in request.sends:
                clock.after(
                    when + self._world.lag(), send.rank.process.run, send.rank.restart, send
                )
        if rng.random() < 0.12:
            request.excused.add(Reason.CANCELLED)
            transfer = rng.choice(request.sends + request.receives)
            clock.after(moment(), transfer.rank.process.run, transfer.rank.cancel, transfer)
        if rng.random() < 0.08:
            send = rng.choice(request.sends)
            clock.after(moment(), send.rank.process.run, send.rank.withdraw, send)
        if rng.random() < 0.05:
            request.excused.add(Reason.TIMEOUT)
            request.timeouts[rng.choice(("send", "receive"))] = rng.random() * 0.05

    def judge(self, excused):
        """Every failure needs a cause. A timeout alone is how a lost message or frame looks."""
        failed_ids = set()
        for request in self._all:
            if self._sender_was_late(request, excused):
                request.excused.add(Reason.TIMEOUT)
            reasons, causes = request.reasons, excused | request.excused
            if request.id in failed_ids:  # a retry may collect that failure; see docs/client.md
                causes |= reasons - {Reason.PROTOCOL}
            else:
                _check_agreement(request)
            # A receive can succeed without a source that it needs nothing from, and never reached.
            received = [receive.failure is None for receive in request.receives]
            reuses = [later for later in self._all[request.prompt + 1 :] if later.id == request.id]
            if excused and any(received) and reuses:  # that source then meets its next call
                causes.add(Reason.MISMATCH)
            if reasons & causes or (excused and all(received)):
                causes.add(Reason.TIMEOUT)
                for later in reuses:  # its late ranks may meet that one instead
                    causes |= {Reason.MISMATCH, *later.excused}
            unexplained = request.failures(reasons - causes)
            assert not unexplained, f"{request} failed without a cause: {unexplained[0]}"
            if reasons:
                failed_ids.add(request.id)

    def _sender_was_late(self, request, excused):
        """An engine that does not announce is waited for, but only while it is attached."""
        announces = self._world.prefill[0].memory.rank_desc.announces
        if request.sender_timeout is None or not (announces or Reason.DAEMON_LOST in excused):
            return False
        return request.sent_at >= request.asked_at + request.sender_timeout

    def _call(self, kind, ranks, request, after_seconds):
        world, transfers = self._world, [kind(rank, request) for rank in ranks]
        start = world.clock.now + after_seconds + self._rng.random() * world.request_seconds / 2
        for transfer in transfers:
            rank = transfer.rank
            self._called_at[rank] = max(self._called_at.get(rank, 0), start + world.lag())
            world.clock.at(self._called_at[rank], rank.process.run, rank.call, transfer)
        world.clock.pending += len(transfers)
        return transfers


def _check_agreement(request):
    if request.have < request.wanted and any(send.failure is None for send in request.sends):
        failures = [receive.failure for receive in request.receives if receive.failure]
        assert not failures, f"a send of {request} succeeded, and a receive has {failures[0]}"
