"""Which ranks of a request meet in the send table, and what that costs."""

import itertools
import random

import pytest
from support.work import lines_run

from kvxferd import Layout, Rank
from kvxferd._core.errors import Reason
from kvxferd._core.layout.layout import stage_layers
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.planner import held_by, serves, template_between
from kvxferd._core.transfer.lifecycle import Timeouts
from kvxferd._core.transfer.rendezvous import PullRecord, SendRecord
from kvxferd._core.transfer.send_table import SendTable


def engine(heads, tp_size, pp_size=1):
    layout = Layout.attention(layers=4, kv_heads=heads, head_dim=8)
    places = itertools.product(range(tp_size), range(pp_size))
    ranks = [Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size) for tp, pp in places]
    stages = [stage_layers(layout, rank, None) for rank in ranks]
    pairs = zip(ranks, stages, strict=True)
    return [RankDescriptor("m", "e", rank, layout, own[0], len(own)) for rank, own in pairs]


class Request:
    """The calls of all its ranks, and the table's effects on them."""

    def __init__(self, senders, receivers):
        self.table = SendTable(self, Timeouts(30, 300))
        self.pairs, self.ends, self.refusals, self.paid = [], [], [], []
        common = {"request": "r", "tokens": 9, "tag": b"a", "inputs": {"media": b"a"}}
        self.sends = [
            SendRecord(id=n, rank_desc=desc, opened_at=0, timeout=None, **common)
            for n, desc in enumerate(senders)
        ]
        self.pulls = [
            PullRecord(link=1, transfer=n, rank_desc=desc, have=0, wants_payload=True, **common)
            for n, desc in enumerate(receivers)
        ]
        for desc in senders:
            self.table.attach(desc)

    def run(self, seed=0):
        calls = self.sends + self.pulls
        random.Random(seed).shuffle(calls)
        for call in calls:
            if isinstance(call, PullRecord):
                self.table.pull(call, 0)
            else:
                self.table.open(call, 0)
                if call.open:
                    self.table.set_payload(call, b"x", 0)
        for pull in self.pulls:
            self.table.acknowledge(1, pull.transfer, 0)

    def stream(self, send, pull):
        self.pairs.append((send.id, pull.transfer))

    def end(self, send, failure):
        self.ends.append(failure and failure.reason)

    def refuse(self, pull, failure, met_a_send=False):
        self.refusals.append(failure.reason)

    def pass_payload(self, pull):
        self.paid.append(pull.transfer)


@pytest.mark.parametrize("heads", [1, 4, 8])
def test_exactly_the_ranks_with_a_part_meet_in_any_order(heads):
    engines = [engine(heads, *sizes) for sizes in ((1, 1), (2, 2), (8, 1), (4, 4))]
    for senders, receivers, seed in itertools.product(engines, engines, range(3)):
        request = Request(senders, receivers)
        request.run(seed)
        every_pair = itertools.product(enumerate(senders), enumerate(receivers))
        assert sorted(request.pairs) == [
            (m, n) for (m, sender), (n, receiver) in every_pair if serves(sender, receiver, 0, 9)
        ]
        assert sorted(request.paid) == list(range(len(receivers)))
        assert (request.ends, len(request.table.rendezvous)) == ([None] * len(senders), 0)


@pytest.mark.parametrize(
    ("side", "field", "value"),
    [
        *itertools.product(["sends", "pulls"], ["tag"], [b"b"]),
        *itertools.product(["sends", "pulls"], ["inputs"], [{"media": b"b"}]),
        *itertools.product(["sends", "pulls"], ["rank_desc"], [engine(16, 8)[5]]),
        ("sends", "tokens", 8),
        ("pulls", "tokens", 10),
        ("pulls", "layout_version", 0),
    ],
)
def test_one_rank_that_does_not_fit_fails_them_all_whenever_it_calls(side, field, value):
    for seed in range(10):
        request = Request(engine(8, 8), engine(8, 8))
        setattr(getattr(request, side)[5], field, value)
        request.run(seed)
        assert request.ends == request.refusals == [Reason.MISMATCH] * 8


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("heads", [1, 64])
def test_a_request_costs_in_proportion_to_its_ranks(heads, fails):
    def work(tp_size):
        ranks = engine(heads, tp_size)
        Request(ranks, ranks).run()  # the first one between two engines finds the pairs
        request = Request(ranks, ranks)
        for pull in request.pulls if fails else ():
            pull.tag = b"b"
        return lines_run(request.run)

    assert work(64) <= 8 * work(8)


def test_the_ranks_of_an_engine_share_their_plans():
    def templates(ranks):
        return {template_between(desc, desc, held_by(desc)) for desc in ranks}

    assert len(templates(engine(8, 8))) == 1
    assert len(templates(engine(8, 8) + engine(8, 4))) == 2
