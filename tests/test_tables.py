"""The pure state tables, with a clock and a network that the test makes up."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvxferd import Layout, Rank
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.lifecycle import Event, Patience, Progress, State
from kvxferd._core.liveness import Liveness, Verdict
from kvxferd._core.meetings import Send, Want
from kvxferd._core.party import Party
from kvxferd._core.send_table import SendTable

LAYOUT = Layout.attention(layers=1, kv_heads=2, head_dim=1)
PARTIES = [Party("m", "default", Rank(tp=tp, tp_size=2), LAYOUT, 0, 1) for tp in range(2)]
CANCELLED = Failure(Reason.CANCELLED, "")


class Bench:
    """A table for two ranks, and a record of its effects."""

    def __init__(self):
        self.table = SendTable(self, Patience(stall_seconds=30, wait_seconds=300))
        self.now, self.ids = 0.0, itertools.count(1)
        self.ends, self.refusals, self.streams, self.moved = {}, {}, [], {}
        self.distrusted = []
        for party in PARTIES:
            self.table.attach(party)

    def stream(self, send, want):
        assert send.id not in self.ends
        assert (send.request, send.party.shard) == (want.request, want.party.shard)
        self.streams.append((send, want))

    def progress(self, send, want):
        return self.moved.get(send, Progress(False, send.opened_at))

    def end(self, send, failure):
        assert send.id not in self.ends
        self.ends[send.id] = failure
        if failure is None:
            assert [want.acknowledged for want in send.meeting.receivers.members.values()] == [
                True
            ] * 2

    def refuse(self, want, failure):
        assert want.transfer not in self.refusals
        self.refusals[want.transfer] = failure

    def distrust(self, link, failure):
        self.distrusted.append(link)

    def send(self, tp, request="r", timeout=None):
        common = {"party": PARTIES[tp], "request": request, "tokens": 9, "tag": None}
        send = Send(id=next(self.ids), opened_at=self.now, timeout=timeout, **common)
        self.table.open(send, self.now)
        return send

    def want(self, tp, request="r", link=1):
        common = {"party": PARTIES[tp], "request": request, "tokens": 9, "tag": None}
        want = Want(link=link, transfer=next(self.ids), have=0, **common)
        self.table.want(want, self.now)
        return want

    def advance(self, seconds):
        self.now += seconds
        self.table.tick(self.now)


@settings(max_examples=300)
@given(st.data())
def test_in_any_order_of_events_everything_ends_once_and_is_forgotten(data):
    bench, sends, wants = Bench(), [], []
    table = bench.table
    actions = st.sampled_from(
        [
            "send",
            "send",
            "want",
            "want",
            "ack",
            "ack",
            "cancel",
            "give_up",
            "restart",
            "lose",
            "tick",
        ]
    )
    for action in data.draw(st.lists(actions, max_size=40)):
        tp, request = data.draw(st.integers(0, 1)), data.draw(st.sampled_from("ab"))
        open_sends = [send for send in sends if send.open]
        if action == "send" and not any(
            (send.party, send.request) == (PARTIES[tp], request) for send in open_sends
        ):
            sends.append(bench.send(tp, request))
        elif action == "want":
            wants.append(bench.want(tp, request, link=data.draw(st.integers(1, 2))))
        elif action == "ack" and bench.streams:
            _, want = data.draw(st.sampled_from(bench.streams))
            table.acknowledge(want.link, want.transfer, bench.now)
        elif action == "give_up" and wants:
            want = data.draw(st.sampled_from(wants))
            table.give_up(want.link, want.transfer, CANCELLED, bench.now)
        elif action == "cancel" and open_sends:
            table.cancel(data.draw(st.sampled_from(open_sends)), CANCELLED, bench.now)
        elif action == "restart" and open_sends:
            table.restart(data.draw(st.sampled_from(open_sends)))
        elif action == "lose":
            table.link_lost(tp + 1, CANCELLED, bench.now)
        elif action == "tick":
            bench.advance(data.draw(st.sampled_from([1, 200])))
    for send in sends:  # a send has one receiver, however often it restarts
        assert len({want for streamed, want in bench.streams if streamed is send}) <= 1
    bench.advance(301)
    assert set(bench.ends) == {send.id for send in sends}
    for link in (1, 2):
        table.link_lost(link, CANCELLED, bench.now)
    bench.advance(301)
    assert (len(table.meetings), table.sends) == (0, {})


def test_a_request_that_all_ranks_saw_to_its_end_leaves_nothing_behind():
    bench = Bench()
    sends, wants = [bench.send(tp) for tp in range(2)], [bench.want(tp) for tp in range(2)]
    for want in wants:
        bench.table.acknowledge(want.link, want.transfer, 0)
    assert bench.ends == {send.id: None for send in sends}
    assert len(bench.table.meetings) == 0


def test_an_ended_transfer_takes_no_further_event():
    bench = Bench()
    send = bench.send(0)
    bench.table.cancel(send, CANCELLED, 0)
    for event in Event:
        with pytest.raises(AssertionError):
            send.advance(event)
    assert send.state is State.FAILED


def test_each_limit_counts_from_the_last_progress():
    bench = Bench()
    stalling, waiting, hard = (
        bench.send(0, "a"),
        bench.send(0, "b"),
        bench.send(0, "c", timeout=500),
    )
    bench.moved = {
        stalling: Progress(True, 10),
        waiting: Progress(False, 100),
        hard: Progress(True, 0),
    }
    bench.want(0, "a", link=7)
    ended_at = {}
    while bench.table.sends:
        bench.advance(1)
        ended_at = {id: (bench.now, end.reason) for id, end in bench.ends.items()} | ended_at
    assert ended_at == {
        stalling.id: (40, Reason.STALLED),
        waiting.id: (400, Reason.TIMEOUT),
        hard.id: (500, Reason.TIMEOUT),
    }
    assert bench.distrusted == [7]


def test_a_rank_that_is_through_waits_for_a_sibling_that_still_moves():
    bench = Bench()
    (fast, slow), want = [bench.send(tp) for tp in range(2)], bench.want(0)
    bench.want(1)
    bench.table.acknowledge(want.link, want.transfer, 0)
    for _ in range(100):
        bench.moved = {fast: Progress(True, 0), slow: Progress(True, bench.now)}
        bench.advance(10)
    assert bench.ends == {}


def test_kept_outcomes_are_bounded_in_number_and_in_time(monkeypatch):
    monkeypatch.setattr(limits, "KEPT_OUTCOMES_MAX", 10)
    bench = Bench()
    for index in range(30):
        bench.table.cancel(bench.send(0, f"r{index}"), CANCELLED, 0)
    assert len(bench.table.meetings) == 10
    bench.advance(299)
    assert bench.refusals[bench.want(0, "r29").transfer] == CANCELLED
    bench.advance(1)
    assert len(bench.table.meetings) == 0


def test_a_partner_is_asked_only_when_needed_and_silent_only_after_that():
    liveness = Liveness(patience_seconds=4)
    assert {liveness.check(now, needed=False) for now in range(100)} == {Verdict.FINE}
    verdicts = [liveness.check(now, needed=True) for now in range(100, 104)]
    assert verdicts == [Verdict.ASK, Verdict.FINE, Verdict.FINE, Verdict.SILENT]
    liveness.heard()
    assert liveness.check(104, needed=True) is Verdict.FINE
