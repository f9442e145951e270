"""The pure state tables, with a clock and a network that the test makes up."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvxferd import Layout, Rank
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol.liveness import Liveness, Verdict
from kvxferd._core.transfer.lifecycle import Event, Progress, State, Timeouts
from kvxferd._core.transfer.rendezvous import PullRecord, SendRecord
from kvxferd._core.transfer.send_table import SendTable

LAYOUT = Layout.attention(layers=1, kv_heads=2, head_dim=1)
RANK_DESCS = [
    RankDescriptor("m", "default", Rank(tp=tp, tp_size=2), LAYOUT, 0, 1) for tp in range(2)
]
CANCELLED = Failure(Reason.CANCELLED, "")


class Bench:
    """A table for two ranks, and a record of its effects."""

    def __init__(self):
        self.table = SendTable(self, Timeouts(stall_seconds=30, wait_seconds=300))
        self.now, self.ids = 0.0, itertools.count(1)
        self.ends, self.refusals, self.streams, self.moved = {}, {}, [], {}
        self.distrusted, self.postponed = [], []
        for rank_desc in RANK_DESCS:
            self.table.attach(rank_desc)

    def stream(self, send, pull):
        assert send.id not in self.ends
        assert (send.request, send.rank_desc.shard) == (pull.request, pull.rank_desc.shard)
        self.streams.append((send, pull))

    def progress(self, send, pull):
        return self.moved.get(send, Progress(False, send.opened_at))

    def end(self, send, failure):
        assert send.id not in self.ends
        self.ends[send.id] = failure
        if failure is None:
            assert [pull.acknowledged for pull in send.rendezvous.receivers.members.values()] == [
                True
            ] * 2

    def refuse(self, pull, failure, met_a_send=False):
        assert pull.transfer not in self.refusals
        self.refusals[pull.transfer] = failure

    def distrust(self, link, failure):
        self.distrusted.append(link)
        return failure

    def soon(self, work):
        self.postponed.append(work)

    def send(self, tp, request="r", timeout=None):
        common = {"rank_desc": RANK_DESCS[tp], "request": request, "tokens": 9, "tag": None}
        send = SendRecord(id=next(self.ids), opened_at=self.now, timeout=timeout, **common)
        self.table.open(send, self.now)
        return send

    def pull(self, tp, request="r", link=1):
        common = {"rank_desc": RANK_DESCS[tp], "request": request, "tokens": 9, "tag": None}
        pull = PullRecord(link=link, transfer=next(self.ids), have=0, **common)
        self.table.pull(pull, self.now)
        return pull

    def advance(self, seconds):
        self.now += seconds
        self.table.tick(self.now - min(seconds, 0.1))  # or the gap would pass for a pause
        self.table.tick(self.now)


@settings(max_examples=300)
@given(st.data())
def test_in_any_order_of_events_everything_ends_once_and_is_forgotten(data):
    bench, sends, pulls = Bench(), [], []
    table = bench.table
    actions = st.sampled_from(
        [
            "send",
            "send",
            "pull",
            "pull",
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
            (send.rank_desc, send.request) == (RANK_DESCS[tp], request) for send in open_sends
        ):
            sends.append(bench.send(tp, request))
        elif action == "pull":
            pulls.append(bench.pull(tp, request, link=data.draw(st.integers(1, 2))))
        elif action == "ack" and bench.streams:
            _, pull = data.draw(st.sampled_from(bench.streams))
            table.acknowledge(pull.link, pull.transfer, bench.now)
        elif action == "give_up" and pulls:
            pull = data.draw(st.sampled_from(pulls))
            table.give_up(pull.link, pull.transfer, CANCELLED, bench.now)
        elif action == "cancel" and open_sends:
            table.cancel(data.draw(st.sampled_from(open_sends)), CANCELLED, bench.now)
        elif action == "restart" and open_sends:
            table.restart(data.draw(st.sampled_from(open_sends)))
        elif action == "lose":
            table.link_lost(tp + 1, CANCELLED, bench.now)
        elif action == "tick":
            bench.advance(data.draw(st.sampled_from([1, 200])))
    for send in sends:  # a send has one receiver, however often it restarts
        assert len({pull for streamed, pull in bench.streams if streamed is send}) <= 1
    bench.advance(301)
    assert set(bench.ends) == {send.id for send in sends}
    for link in (1, 2):
        table.link_lost(link, CANCELLED, bench.now)
    bench.advance(301)
    assert (len(table.rendezvous), table.sends) == (0, {})


def test_a_request_that_all_ranks_saw_to_its_end_leaves_nothing_behind():
    bench = Bench()
    sends, pulls = [bench.send(tp) for tp in range(2)], [bench.pull(tp) for tp in range(2)]
    for pull in pulls:
        bench.table.acknowledge(pull.link, pull.transfer, 0)
    assert bench.ends == {send.id: None for send in sends}
    assert len(bench.table.rendezvous) == 0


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
    bench.pull(0, "a", link=7)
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
    (fast, slow), pull = [bench.send(tp) for tp in range(2)], bench.pull(0)
    bench.pull(1)
    bench.table.acknowledge(pull.link, pull.transfer, 0)
    for _ in range(100):
        bench.moved = {fast: Progress(True, 0), slow: Progress(True, bench.now)}
        bench.advance(10)
    assert bench.ends == {}


def test_a_kept_outcome_outlasts_a_pause_of_the_daemon_by_one_tick():
    bench = Bench()
    bench.table.cancel(bench.send(0), CANCELLED, 0)
    bench.table.tick(1000)
    assert len(bench.table.rendezvous) == 1
    bench.table.tick(1000.1)
    assert len(bench.table.rendezvous) == 0


def test_kept_outcomes_are_bounded_in_number_and_in_time(monkeypatch):
    monkeypatch.setattr(limits, "KEPT_OUTCOMES_MAX", 10)
    bench = Bench()
    for index in range(30):
        bench.table.cancel(bench.send(0, f"r{index}"), CANCELLED, 0)
    assert len(bench.table.rendezvous) == 10
    bench.advance(299)
    assert bench.refusals[bench.pull(0, "r29").transfer] == CANCELLED
    bench.advance(1)
    assert len(bench.table.rendezvous) == 0


@pytest.mark.parametrize("cause", ["a lost link", "a deadline"])
def test_many_sends_end_a_few_at_a_time(cause):
    bench, count = Bench(), 1000
    sends = [bench.send(0, f"r{n}", timeout=1) for n in range(count)]
    for n in range(count):
        bench.pull(0, f"r{n}")
    if cause == "a lost link":
        bench.table.link_lost(1, CANCELLED, bench.now)
        bench.table.restart(sends[-1])
        assert len(bench.streams) == count
    bench.advance(2)
    assert 0 < len(bench.ends) <= 256
    while bench.postponed:
        bench.postponed.pop(0)()
    reason = Reason.CANCELLED if cause == "a lost link" else Reason.TIMEOUT
    assert [failure.reason for failure in bench.ends.values()] == [reason] * count


def test_a_partner_is_asked_only_when_needed_and_silent_only_after_that():
    liveness = Liveness(timeout_seconds=4)
    assert {liveness.check(now, needed=False) for now in range(100)} == {Verdict.FINE}
    verdicts = [liveness.check(now, needed=True) for now in range(100, 105)]
    assert verdicts == [Verdict.ASK, Verdict.FINE, Verdict.FINE, Verdict.FINE, Verdict.SILENT]
    liveness.heard()
    assert liveness.check(105, needed=True) is Verdict.ASK
