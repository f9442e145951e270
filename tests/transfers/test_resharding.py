"""KV between engines of different TP sizes, pipeline stages, block sizes and orders."""

import random
import time
from functools import partial

import pytest
from support.devices import Cpu
from support.fixtures import fixed
from support.kv import SOURCE, TARGET, TOKENS, Worker
from support.staged import HALF, TINY_RING, StagedWorker
from support.waiting import LIMIT, SETTLE, WAIT_SECONDS, fail, succeed

import kvxferd
from kvxferd import Rank

TOKEN_BYTES = 4 * 2 * 4 * 32 * 2  # in all layers and heads
daemon_settings = fixed({**TINY_RING, "pool": {"host_bytes": "4MiB"}})


def engine(attach, tp_size=1, pp_size=1, **shape):
    return [
        attach(rank=Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size), shape=shape)
        for pp in range(pp_size)
        for tp in range(tp_size)
    ]


def assert_all_hold(ranks, *requests):
    for rank in ranks:
        rank.assert_holds(*requests)


@pytest.mark.parametrize("seed", range(20))
def test_any_engine_sends_to_any_other(nodes, cleanup, seed):
    rng = random.Random(seed)
    kv_heads, tokens = rng.choice([1, 2, 6]), rng.randint(1, 100)
    have = rng.choice([0, rng.randrange(tokens)])

    def random_engine(daemon):
        kind = rng.choice([Worker, partial(StagedWorker, device=Cpu())])
        size, order = rng.choice([2, 3, 8, 16, 48]), rng.choice(["NHD", "HND"])
        tp_size = rng.choice([n for n in (1, 2, 3, 4) if n > kv_heads or kv_heads % n == 0])
        attach = lambda **how: kind(daemon.socket, model=nodes.model, **how)  # noqa: E731
        shape = {"kv_heads": kv_heads, "block_size": size, "order": order, **HALF}
        ranks = engine(attach, tp_size, rng.choice([1, 1, 2, 4]), **shape)
        for rank in ranks:
            cleanup.enter_context(rank.engine)
        return ranks, rng.sample(range(64), -(-tokens // size))

    (senders, source), (receivers, target) = map(random_engine, (nodes.near, nodes.far))
    transfers, edges = [], sorted({0, rng.randrange(tokens), tokens})
    calls = [partial(rank.fetch, "r", nodes.near, target, tokens, have=have) for rank in receivers]
    for rank in senders:
        transfers.append(rank.send("r", blocks=source, tokens=tokens, slot=0))
    moments = {call: rng.choice(edges) for call in calls}
    for cached, end in zip(edges, [*edges[1:], None], strict=True):
        transfers += [call() for call in calls if moments[call] == cached]
        for rank in senders if end else ():
            rank.compute("r", source, cached, end - cached)
    succeed(*transfers)
    assert_all_hold(receivers, ("r", target, have, tokens))


@pytest.mark.parametrize(("sending", "receiving", "copies"), [(8, 1, 1), (8, 2, 1), (1, 8, 2)])
def test_each_wanted_byte_crosses_once(nodes, sending, receiving, copies):
    before = nodes.near.metric("bytes_total", direction="send")
    senders, receivers = engine(nodes.prefill, sending), engine(nodes.decode, receiving)
    succeed(*[r.offer("r") for r in senders], *[r.fetch("r", nodes.near) for r in receivers])
    assert_all_hold(receivers, ("r", TARGET, 0, TOKENS))
    moved = nodes.near.metric("bytes_total", direction="send") - before
    assert moved == copies * TOKENS * TOKEN_BYTES


def test_a_layer_has_arrived_only_when_all_its_heads_have(nodes, decode):
    early, late = engine(nodes.prefill, 2)
    into = decode.fetch("r", nodes.near)
    outs = [early.offer("r"), late.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)]
    with late.step([(0, 0, TOKENS)]) as step:
        for layer in late.layers:
            assert not into.wait_layer(layer, SETTLE / 2)
            late.write("r", SOURCE, layers=[layer])
            step.layer_written(layer)
            assert into.wait_layer(layer, WAIT_SECONDS)
    succeed(into, *outs)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_a_restart_of_one_rank_takes_back_its_own_heads_only(nodes):
    (steady, preempted), receivers = engine(nodes.prefill, 2), engine(nodes.decode, 1, order="HND")
    into, out = receivers[0].fetch("r", nodes.near), steady.offer("r")
    again = preempted.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with preempted.step([(0, 0, TOKENS)]) as step:
        preempted.write("first attempt", SOURCE)
        step.layer_written(0)
        assert into.wait_layer(0, WAIT_SECONDS)
        again.restart()
    again.extend(TARGET)
    with preempted.step([(0, 0, TOKENS)]) as step:
        for layer in (3, 2, 1):
            preempted.write("r", TARGET, layers=[layer])
            step.layer_written(layer)
            assert into.wait_layer(layer, WAIT_SECONDS)
        assert not into.wait_layer(0, SETTLE)
        preempted.write("r", TARGET, layers=[0])
    succeed(into, out, again)
    assert_all_hold(receivers, ("r", TARGET, 0, TOKENS))


def test_every_receiver_of_one_sender_follows_its_table_restart_and_load(nodes, prefill):
    receivers = engine(nodes.decode, 4)
    succeed(prefill.keep("r", SOURCE[:3]))
    prefill.reset()
    intos = [rank.fetch("r", nodes.near) for rank in receivers[:3]]
    out = prefill.send("r", blocks=TARGET[:3], tokens=TOKENS, slot=0)
    prefill.compute("first attempt", TARGET, 0, 48)
    time.sleep(SETTLE)
    out.restart()
    out.extend(SOURCE[:2])
    time.sleep(SETTLE)
    out.extend(SOURCE[2:])
    with prefill.step([(0, 48, TOKENS - 48)]) as step:
        load = prefill.recall("r", SOURCE[:3])  # it waits at the gate
        prefill.write("r", SOURCE, 48)
        for layer in prefill.layers:
            step.layer_written(layer)
        intos.append(receivers[3].fetch("r", nodes.near))
        time.sleep(SETTLE)
    succeed(load, out, *intos)
    assert_all_hold(receivers, ("r", TARGET, 0, TOKENS))


@pytest.mark.parametrize(("sending", "receiving"), [(4, 2), (1, 4)])
def test_one_ranks_failure_reaches_every_other(nodes, sending, receiving):
    senders, receivers = engine(nodes.prefill, sending), engine(nodes.decode, receiving)
    outs = [rank.send("r", blocks=SOURCE, tokens=TOKENS, slot=0) for rank in senders]
    intos = [rank.fetch("r", nodes.near) for rank in receivers]
    time.sleep(SETTLE)
    intos[-1].cancel()
    fail("cancelled", *outs, *intos)
    assert_all_hold(receivers)


def test_of_two_links_only_the_stalled_one_is_given_up(cluster, proxy_to):
    near, far = cluster.daemon(transport="tcp", stall_timeout_seconds=LIMIT), cluster.daemon()
    prefill, (direct, proxied) = cluster.worker(near), engine(partial(cluster.worker, far), 2)
    proxy = proxy_to(near)
    proxy.data_connections_open.clear()
    out = prefill.offer("r")
    succeed(direct.fetch("r", near))
    fail("stalled", proxied.fetch("r", proxy), out)
    near.await_metric("peers", 1, direction="send")


def test_a_rank_that_has_sent_its_part_waits_for_a_slow_one_called_or_not(cluster, proxy_to):
    near = cluster.daemon(transport="tcp", stall_timeout_seconds=LIMIT)
    (early, late), proxy = engine(partial(cluster.worker, near), 2), proxy_to(near)
    decode = cluster.worker(cluster.daemon())
    table = range(40, 47)
    intos = [decode.fetch("called", proxy), decode.fetch("uncalled", proxy, table)]
    outs = [early.offer("called"), early.offer("uncalled", table)]
    outs.append(late.send("called", blocks=SOURCE, tokens=TOKENS, slot=0))
    assert not intos[0].wait(1.5 * LIMIT)
    assert not intos[1].done()
    outs.append(late.send("uncalled", blocks=table, tokens=TOKENS, slot=1))
    late.compute("called", SOURCE)
    late.compute("uncalled", table, slot=1)
    succeed(*intos, *outs)
    proxy.data_connections_open.clear()
    fail("stalled", early.offer("stuck"), late.offer("stuck"), decode.fetch("stuck", proxy))


def test_a_success_kept_for_an_unneeded_rank_is_no_other_engines(cluster):
    sources, shape = [cluster.daemon(), cluster.daemon()], {"kv_heads": 1}
    needed, spare = (cluster.worker(sources[tp], rank=Rank(tp, 2), shape=shape) for tp in range(2))
    other = cluster.worker(sources[1], name="other", shape=shape)
    decode = cluster.worker(cluster.daemon(), shape=shape)
    succeed(decode.fetch("r", [node.address for node in sources]), needed.offer("r"))
    time.sleep(SETTLE)
    out = other.offer("r")
    assert not out.wait(SETTLE)
    succeed(spare.offer("r"), decode.fetch("r", sources[1]), out)


def test_ranks_of_one_engine_that_disagree_on_its_size_are_refused(nodes, decode):
    outs = [nodes.prefill(rank=rank).offer("r") for rank in (Rank(1, 2), Rank(0, 1))]
    fail("mismatch", decode.fetch("r", nodes.near), *outs, naming="tp_size or pp_size")


def test_stages_and_copies_of_heads_on_several_nodes(cluster):
    """With one head, only each stage's first rank has bytes to send. The others call last."""
    sources, shape = [cluster.daemon() for _ in range(3)], {"kv_heads": 1}
    places = {(0, 0): 0, (0, 1): 1, (1, 0): 2, (1, 1): 2}
    senders = [
        cluster.worker(sources[node], rank=Rank(tp, 2, pp, 2), shape=shape)
        for (tp, pp), node in places.items()
    ]
    decode = cluster.worker(cluster.daemon(), shape={**shape, "block_size": 32})
    for _ in range(2):
        decode.reset()
        into = decode.fetch("r", [node.address for node in sources])
        succeed(*[rank.offer("r") for rank in senders[:2]], into)
        decode.assert_holds(("r", TARGET, 0, TOKENS))
        time.sleep(SETTLE)
        succeed(*[rank.offer("r") for rank in senders[2:]])


def test_of_two_engines_that_offer_one_request_only_one_is_heard(cluster):
    sources = [cluster.daemon() for _ in range(3)]
    engines = [
        engine(partial(cluster.worker, node), tp_size)
        for node, tp_size in zip(sources, (2, 4, 1), strict=True)
    ]
    decode = cluster.worker(cluster.daemon())
    into, outs = decode.fetch("r", [node.address for node in sources]), [engines[0][0].offer("r")]
    time.sleep(SETTLE)
    for rank in (*engines[1], *engines[2]):
        rank.write("other", SOURCE)
        outs.append(rank.send("r", blocks=SOURCE, tokens=TOKENS))
    assert not into.wait(SETTLE)
    succeed(engines[0][1].offer("r"), into, *outs)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


@pytest.mark.parametrize(("second", "named"), [(range(3, 4), "0 of"), (range(1, 4), "2 of")])
def test_stages_with_a_gap_or_an_overlap_are_refused(nodes, decode, cleanup, second, named):
    outs = []
    for pp, layers in enumerate((range(2), second)):
        rank = kvxferd.connect(nodes.near.socket, model=nodes.model, rank=Rank(pp=pp, pp_size=2))
        cleanup.enter_context(rank).allocate(decode.cache.layout, 64, layers=layers)
        outs.append(rank.send("r", blocks=SOURCE, tokens=TOKENS))
    fail("mismatch", decode.fetch("r", nodes.near), *outs, naming=f"{named} the sender's stages")
    decode.assert_holds()
