"""Engines whose ranks span nodes get hits: from memory, from the disk and through the store."""

import contextlib

import pytest
from support.cluster import new_cluster
from support.kv import keys
from support.pooled import Loading, PooledEngine, Saving, await_written, restart, with_disk
from support.private_network import network_for
from support.shapes import Shape, kv, mla, recurrent
from support.stores import Mooncake
from support.waiting import WAIT_SECONDS, eventually, fail, succeed

import kvxferd

POOL = {"pool": {"host_bytes": "4MiB"}}
LAYERS = [kv(), [*kv(), *mla()], kv(window=24), recurrent()]
SPLITS = {
    "by heads": Shape(LAYERS, tp_size=4),
    "by layers": Shape(LAYERS, stages=[range(2), range(2, 4)]),
    "by both": Shape(LAYERS, tp_size=2, stages=[range(1), range(1, 3), range(3, 4)]),
    "by tokens": Shape([mla(), mla()], tp_size=2, dcp_size=2),
}


def saver(stack, daemons, model, shape):
    return PooledEngine(stack, daemons, model, Saving(**vars(shape)), name="saver")


def loader(stack, daemons, model, shape):
    return PooledEngine(stack, daemons, model, Loading(**vars(shape)))


def test_each_node_has_hits_from_its_own_memory_and_then_from_its_disk(cluster, cleanup, tmp_path):
    daemons = [cluster.daemon(**with_disk(tmp_path / name, 64)) for name in "ab"]
    for model, shape in SPLITS.items():
        saver(cleanup, daemons, model, shape).save("r", 3)
        loader(cleanup, daemons, model, shape).assert_loads("r", 3)
        with kvxferd.connect(daemons[0].socket, model=model, rank=None) as scheduler:
            assert scheduler.lookup(keys("r", 3)) == 3
    cleanup.close()
    for daemon in daemons:
        await_written(daemon)
        restart(daemon)
    for model, shape in SPLITS.items():
        loader(cleanup, daemons, model, shape).assert_loads("r", 3)


def test_half_of_the_heads_are_no_hit_for_an_engine_that_needs_others(cluster, cleanup):
    daemons, shape = [cluster.daemon(**POOL) for _ in "ab"], SPLITS["by heads"]
    spanning = saver(cleanup, daemons, "m", shape)
    spanning.save("r", 3)
    for name, where in (("whole", daemons[:1]), ("swapped", daemons[::-1])):
        other = PooledEngine(cleanup, where, "m", Loading(**vars(shape)), name=name)
        assert set(other.hits("r", 3)) == {0}
        fail("evicted", *other.load("r", 3))


def test_a_rank_that_has_left_still_counts(cluster, cleanup):
    engine = saver(cleanup, [cluster.daemon(**POOL)], "m", Shape([kv()], tp_size=2))
    engine.ranks[1].close()
    cluster.daemons[0].await_metric("ranks", 1)
    succeed(engine.ranks[0].save(keys("r", 3), blocks=[0, 1, 2]))
    assert engine.hits("r", 3) == [0]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with network_for("mooncake"), contextlib.ExitStack() as stack:
        store = Mooncake(stack, tmp_path_factory.mktemp("store"))
        patient = {"timeout_seconds": WAIT_SECONDS, "staging_bytes": "4MiB"}
        settings = POOL | store.settings | {"store": store.settings["store"] | patient}
        cluster = stack.enter_context(new_cluster())
        yield [cluster.daemon(**settings) for _ in range(4)]


@pytest.mark.parametrize(
    ("saving", "savers", "loading", "loaders"),
    [
        ("by heads", 2, "by heads", 2),
        ("by heads", 2, "by layers", 1),
        ("by layers", 2, "by heads", 2),
        ("by both", 2, "by layers", 2),
        ("by heads", 1, "by both", 2),
        ("by tokens", 2, "by tokens", 1),
    ],
)
def test_the_store_takes_each_nodes_part_and_serves_any_other_split(
    fleet, cleanup, saving, savers, loading, loaders
):
    model = f"{saving} on {savers}, {loading} on {loaders}"
    saver(cleanup, fleet[:savers], model, SPLITS[saving]).save("r", 3)
    loader(cleanup, fleet[2 : 2 + loaders], model, SPLITS[loading]).assert_loads("r", 3)


def test_a_prefix_may_be_in_parts_and_its_continuation_whole(fleet, cleanup):
    shape = Shape([kv(), kv()], tp_size=2)
    saver(cleanup, fleet[:2], "mixed", shape).save("r", 2)
    for daemon in fleet[:2]:
        daemon.await_metric("store_waiting_blocks", 0)
    (whole,) = saver(cleanup, fleet[2:3], "mixed", Shape(shape.layers)).ranks
    whole.write("r", {"full": [0, 1, 2, 3]}, 0, 64)
    succeed(whole.save(keys("r", 4)[2:], blocks=[2, 3], first_block=2))
    loader(cleanup, fleet[3:], "mixed", shape).assert_loads("r", 4)


def test_one_nodes_part_in_the_store_is_no_hit_for_a_whole_engine(fleet, cleanup):
    shape = Shape([kv()], tp_size=2)
    spanning, whole = (
        saver(cleanup, fleet[:2], "half", shape),
        loader(cleanup, fleet[2:3], "half", shape),
    )
    spanning.save("r", 2)
    succeed(spanning.ranks[0].save(keys("r", 3)[2:], blocks=[0], first_block=2))
    fleet[0].await_metric("store_waiting_blocks", 0)
    eventually(lambda: whole.hits("r", 3) == [2])
    fail("evicted", *whole.load("r", 3), naming="holds every key")
