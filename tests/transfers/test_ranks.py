"""Several ranks per daemon, and one request over several ranks and nodes."""

from functools import partial

import pytest
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import SETTLE, await_heard, awaits, fail, succeed

from kvxferd import Rank


def engine(attach, tp_size, pp_size=1, **options):
    return [
        attach(rank=Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size), **options)
        for pp in range(pp_size)
        for tp in range(tp_size)
    ]


@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (8, 1), (2, 2)])
def test_each_rank_gets_its_own_heads_and_layers(nodes, tp_size, pp_size):
    senders, receivers = (engine(side, tp_size, pp_size) for side in (nodes.prefill, nodes.decode))
    intos = [rank.fetch("r", nodes.near) for rank in receivers]
    outs = [rank.send("r", blocks=SOURCE, tokens=TOKENS, slot=0) for rank in senders]
    for rank in senders:
        rank.compute("r", SOURCE)
    succeed(*intos, *outs)
    for rank in receivers:
        rank.assert_holds(("r", TARGET, 0, TOKENS))
    assert receivers[-1].layers == range(4 - 4 // pp_size, 4)
    assert nodes.near.metric("peers", direction="send") == 1


def test_no_sender_succeeds_before_every_receiver_has_acknowledged(nodes):
    senders, receivers = engine(nodes.prefill, 2), engine(nodes.decode, 2)
    outs = [rank.offer("r") for rank in senders]
    succeed(receivers[0].fetch("r", nodes.near))
    assert not outs[0].wait(SETTLE)
    succeed(receivers[1].fetch("r", nodes.near), *outs)


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_one_ranks_failure_reaches_all_including_those_that_call_later(nodes, side):
    senders, receivers = engine(nodes.prefill, 4), engine(nodes.decode, 4)
    outs = [rank.send("r", blocks=SOURCE, tokens=TOKENS, slot=0) for rank in senders[:3]]
    intos = [rank.fetch("r", nodes.near) for rank in receivers[:3]]
    (outs if side == "sender" else intos)[1].cancel()
    fail("cancelled", *outs, *intos, naming=side)
    fail("cancelled", senders[3].offer("r"), receivers[3].fetch("r", nodes.near), naming=side)
    succeed(*[r.offer("r") for r in senders], *[r.fetch("r", nodes.near) for r in receivers])


def test_a_rank_may_be_a_whole_use_of_an_id_ahead_of_its_sibling(nodes):
    senders, receivers = engine(nodes.prefill, 2), engine(nodes.decode, 2)
    outs = [rank.offer("r") for rank in senders]
    succeed(receivers[0].fetch("r", nodes.near))
    again = receivers[0].fetch("r", nodes.near)
    succeed(receivers[1].fetch("r", nodes.near), *outs)
    assert not again.wait(SETTLE)
    for rank in senders:
        rank.write("second", SOURCE)
    outs = [rank.send("r", blocks=SOURCE, tokens=TOKENS) for rank in senders]
    succeed(again, receivers[1].fetch("r", nodes.near), *outs)
    for rank in receivers:
        rank.assert_holds(("second", TARGET, 0, TOKENS))


def test_any_dp_rank_sends_to_any_other(nodes):
    senders = [nodes.prefill(rank=Rank(dp=dp, dp_size=2)) for dp in range(2)]
    receivers = [nodes.decode(rank=Rank(dp=dp, dp_size=3)) for dp in (2, 0)]
    outs = [rank.offer(f"r{dp}") for dp, rank in enumerate(senders)]
    succeed(*[rank.fetch(f"r{dp}", nodes.near) for dp, rank in enumerate(receivers)], *outs)
    for dp, rank in enumerate(receivers):
        rank.assert_holds((f"r{dp}", TARGET, 0, TOKENS))


def test_a_taken_rank_is_refused_until_its_holder_closes(nodes, prefill):
    with pytest.raises(ValueError, match=r"tp=0 pp=0 dp=0 .* is taken"):
        nodes.prefill()
    nodes.prefill(name="another")
    prefill.close()
    nodes.prefill()


def test_prefill_across_two_nodes(cluster):
    sources, far = [cluster.daemon(transport=kind) for kind in ("tcp", "auto")], cluster.daemon()
    ranks = [Rank(tp=tp, tp_size=2) for tp in range(2)]
    senders = [cluster.worker(node, rank=rank) for node, rank in zip(sources, ranks, strict=True)]
    receivers = [cluster.worker(far, rank=rank) for rank in ranks]
    addresses = [node.address for node in sources]

    succeed(*[r.offer("r") for r in senders], *[r.fetch("r", addresses) for r in receivers])
    for rank in receivers:
        rank.assert_holds(("r", TARGET, 0, TOKENS))

    outs = [rank.send("r", blocks=SOURCE, tokens=TOKENS, slot=0) for rank in senders]
    intos = [rank.fetch("r", addresses) for rank in receivers]
    outs[0].cancel()
    fail("cancelled", *outs, *intos)


def test_a_listed_source_that_held_nothing_remembers_nothing(cluster):
    sources, far = [cluster.daemon(), cluster.daemon()], cluster.daemon()
    decode, addresses = cluster.worker(far), [node.address for node in sources]
    for source in sources:
        await_heard(prefill := cluster.worker(source), decode)
        out = prefill.offer("r")
        assert not out.wait(SETTLE)
        succeed(decode.fetch("r", addresses), out)


@pytest.mark.parametrize("lost", ["daemon", "rank"])
def test_decode_lost_between_two_ranks_calls_releases_the_senders(cluster, lost):
    near, far = cluster.daemon(), cluster.daemon()
    senders, receivers = (engine(partial(cluster.worker, node), 2) for node in (near, far))
    outs = [rank.offer("r") for rank in senders]
    succeed(receivers[0].fetch("r", near))
    awaits(near, *[("send", "receiver", None)] * 2)
    far.kill() if lost == "daemon" else receivers[1].close()
    fail("peer_lost" if lost == "daemon" else "engine_lost", *outs)
    receivers = engine(partial(cluster.worker, cluster.daemon()), 2)
    succeed(*[r.fetch("r", near) for r in receivers], *[r.offer("r") for r in senders])


def test_a_rank_that_is_through_may_close_before_its_sibling_calls(nodes):
    outs = [rank.offer("r") for rank in engine(nodes.prefill, 2)]
    for rank in engine(nodes.decode, 2):
        succeed(rank.fetch("r", nodes.near))
        rank.close()
    succeed(*outs)
