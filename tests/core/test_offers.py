"""Which offers a receive accepts, and what that costs."""

import itertools
import random

import pytest
from support.work import lines_run

from core.test_sides import engine
from kvxferd._core.layout.rank import heads_of
from kvxferd._core.planner import part_between
from kvxferd._core.transfer.lifecycle import Timeouts
from kvxferd._core.transfer.receive_table import Receive, ReceiveTable


class Offers:
    def __init__(self, receiver):
        self.table, self.accepted = ReceiveTable(self, Timeouts(30, 300)), []
        times = {"opened_at": 0, "timeout": None}
        self.table.open(Receive(id=1, rank_desc=receiver, have=0, tokens=9, links=[1], **times))
        self.table.ask(1)

    def make(self, senders):
        for number, sender in enumerate(senders):
            self.table.offered(1, 1, number, sender)
        return self.accepted

    def tell(self, link, message):
        pass

    def expect(self, receive, link, sender, part):
        self.accepted.append(sender)
        return len(self.accepted)


def cells(rank_desc, heads):
    return set(itertools.product(rank_desc.layers, heads_of(rank_desc.rank, heads)))


@pytest.mark.parametrize("heads", [1, 4, 8])
def test_each_head_of_each_layer_is_accepted_once_and_from_the_first_engine(heads):
    engines = [engine(heads, *sizes) for sizes in ((1, 1), (2, 2), (8, 1), (4, 4))]
    for seed, receiver in enumerate(itertools.chain(*engines)):
        offers = [s for s in itertools.chain(*engines, *engines) if part_between(s, receiver)]
        random.Random(seed).shuffle(offers)
        accepted, wanted = Offers(receiver).make(offers), cells(receiver, heads)
        assert any(set(accepted) <= set(ranks) and offers[0] in ranks for ranks in engines)
        covered = [cell for sender in accepted for cell in cells(sender, heads) & wanted]
        assert sorted(covered) == sorted(wanted)


def test_a_receive_costs_in_proportion_to_its_senders():
    def work(tp_size):
        senders, (receiver,) = engine(64, tp_size), engine(64, 1)
        assert Offers(receiver).make(senders) == senders
        offers = Offers(receiver)
        return lines_run(lambda: offers.make(senders))

    assert work(64) <= 9 * work(8)
