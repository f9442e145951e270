"""Sliding windows, recurrent state and several groups in the prefix pool."""

import random
from dataclasses import replace

import pytest
from support.devices import Cpu
from support.fixtures import fixed
from support.kv import keys
from support.pooled import Loading, PooledEngine, Saving, await_written, restart, with_disk
from support.shapes import Shape, kv, mla, random_dcp_pair, random_pair, recurrent
from support.waiting import SETTLE, fail, succeed

HYBRID = [kv(), kv(window=24), recurrent()]
transport = fixed("tcp")
daemon_settings = fixed(
    {"pool": {"host_bytes": "8MiB"}, "gate": {"deadline_seconds": 600, "saves": False}}
)


@pytest.fixture
def pair(nodes, cleanup):
    def pair(shape, other=None, **memory):
        other = replace(shape, tp_size=other.tp_size, stages=other.stages) if other else shape
        return [
            PooledEngine(cleanup, [nodes.near], nodes.model, kind(**vars(its)), name=name, **memory)
            for kind, its, name in ((Saving, shape, "saver"), (Loading, other, "loader"))
        ]

    return pair


def random_shapes(seed):
    rng = random.Random(seed)
    if seed % 4 == 3:
        return (shape := random_dcp_pair(rng, (1, 2, 4))[0]), shape
    shape, other, _ = random_pair(rng, (1, 2, 3, 4))
    windowed = any(spec.window for layer in shape.layers for spec in layer)
    return replace(shape, chunked=windowed and seed % 3 == 0), other


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_comes_back_exact_at_any_tp_and_pp_size(pair, seed):
    saver, loader = pair(*random_shapes(seed), device=Cpu() if seed % 2 else None)
    saver.save("r", 3)
    loader.assert_loads("r", 3)


def test_any_shape_comes_back_from_the_disk(cluster, cleanup, tmp_path):
    daemon, shapes = cluster.daemon(**with_disk(tmp_path, 256)), map(random_shapes, range(30, 42))
    loaders = []
    for model, (shape, other) in enumerate(shapes):
        PooledEngine(cleanup, [daemon], str(model), Saving(**vars(shape))).save("r", 3)
        loaders.append(Loading(**vars(shape) | {"tp_size": other.tp_size, "stages": other.stages}))
    await_written(daemon)
    cleanup.close()
    restart(daemon)
    for model, shape in enumerate(loaders):
        PooledEngine(cleanup, [daemon], str(model), shape).assert_loads("r", 3)


def test_ranks_that_share_some_planes_and_not_others_save_at_the_same_time(pair):
    saver, loader = pair(Shape([kv(), mla()], tp_size=2), Shape([], tp_size=1))
    tables, saves = saver.parts[0].tables(48), []
    for rank in saver.ranks:
        saves.append(rank.save(keys("r", 3), blocks=tables, slot=0))
        assert rank.lookup(keys("r", 3)) == 0  # so its save has its entries by now
    saver.parts[0].compute("r", tables, 0, 48, 48)
    succeed(*saves)
    loader.assert_loads("r", 3)


def test_a_hit_ends_where_there_is_a_state_and_a_whole_window(pair):
    saver, loader = pair(Shape(HYBRID))
    (rank,), tables = saver.ranks, saver.parts[0].tables(96)
    rank.write("r", tables, 0, 96)
    window = [block if n != 2 else None for n, block in enumerate(tables["window"])]
    succeed(rank.save(keys("r", 6), blocks={"full": tables["full"], "window": window}))
    assert loader.hits("r", 6) == [0]
    for count, hit in ((2, 2), (4, 2), (5, 5)):  # a window that ends with key 4 starts in block 2
        rank.write("r", tables, 0, 16 * count)
        last = keys("r", count)[-1:]
        succeed(rank.save(last, blocks={"state": tables["state"]}, first_block=count - 1))
        assert loader.hits("r", 6) == [hit]
    assert loader.hits("r", 4) == [2]
    fail("evicted", *loader.load("r", 4), naming="key 2 of these 4")
    loader.parts[0].assert_holds()
    loader.assert_loads("r", 5)
    loader.assert_loads("r", 2)


def test_a_table_may_have_a_state_for_several_keys(pair):
    saver, loader = pair(Shape([recurrent()]))
    for block, tokens in ((4, 16), (9, 48)):
        saver.ranks[0].write("r", {"state": [block]}, 0, tokens)
    succeed(saver.ranks[0].save(keys("r", 4), blocks=[4, None, 9, None]))
    assert [loader.hits("r", count) for count in range(1, 5)] == [[1], [1], [3], [3]]
    loader.assert_loads("r", 1)
    loader.assert_loads("r", 3)


def test_a_load_in_mid_request_leaves_the_earlier_blocks_of_its_window_alone(pair):
    saver, loader = pair(Shape(HYBRID))
    saver.save("r", 5)
    tables = loader.parts[0].tables(80)
    rest = {group: table if group == "state" else table[4:] for group, table in tables.items()}
    succeed(loader.ranks[0].load(keys("r", 5)[4:], blocks=rest, first_block=4))
    loader.parts[0].assert_holds("r", have=64, tokens=80)


def test_with_a_slot_the_state_goes_when_a_step_ends_at_it(pair):
    saver, loader = pair(Shape(HYBRID))
    (rank,), tables = saver.ranks, saver.parts[0].tables(64)
    save = rank.save(keys("r", 4), blocks=tables, slot=0)
    rank.compute("r", tables, 0, 40, 64)
    assert not save.wait(SETTLE)
    rank.compute("r", tables, 40, 64, 64)
    succeed(save)
    loader.assert_loads("r", 4)

    overrun = rank.save(keys("other", 4), blocks=tables, slot=0)
    with rank.step([(0, 0, 65)]):
        pass
    fail("cancelled", overrun, naming="went past its state")
    assert loader.hits("other", 4) == [0]


def test_a_send_waits_for_the_load_of_any_of_its_groups(pair, engines):
    shape = Shape([kv(), recurrent()])
    saver, loader = pair(shape)
    saver.save("r", 3)
    decode, (rank,), tables = engines.decode(shape), loader.ranks, loader.parts[0].tables(48)
    own = tables | {"full": loader.parts[0].tables(48, seed=1)["full"]}  # only the state is loaded
    assert set(own["full"]).isdisjoint(tables["full"])
    rank.write("r", own | {"state": [255 - tables["state"][0]]}, 0, 48)
    with rank.step([(9, 0, 1)]):  # its shut gate keeps the load waiting
        load = rank.load(keys("r", 3), blocks=tables)
        transfers = [rank.send("r", blocks=own, tokens=48), *decode.fetch("r", loader.parts[0], 48)]
        assert not transfers[1].wait(SETTLE)
    succeed(load, *transfers)
    decode.assert_holds("r", tokens=48)


def test_a_pool_too_small_for_a_prompt_keeps_the_same_beginning_of_each_group(cluster, cleanup):
    daemon, layers = cluster.daemon(pool={"host_bytes": 8 * 4096}), [kv(), kv(window=24)]
    saver = PooledEngine(cleanup, [daemon], "m", Saving(layers), name="saver")
    tables = saver.parts[0].tables(112)
    saver.ranks[0].write("r", tables, 0, 112)
    fail("pool_full", saver.ranks[0].save(keys("r"), blocks=tables), naming="first 4 of 7")
    PooledEngine(cleanup, [daemon], "m", Loading(layers)).assert_loads("r", 4)


def test_wrong_tables_are_refused(pair):
    (rank,) = pair(Shape(HYBRID, block_size={"full": 32, "window": 16}))[0].ranks
    good = {"full": [0, 1], "window": [2, 3, 4, 5], "state": [6]}
    for call, wrong, message in [
        (rank.save, {"window": [2, 3]}, "2 blocks for each key in group 'window'"),
        (rank.save, {"full": [0, None]}, "list of block ids"),
        (rank.save, {"state": [6, 7, 8]}, "or only the last key's state"),
        (rank.save, {"window": [2, None, 2, 3]}, "stands twice"),
        (rank.load, {"window": [2, 3, None, 5]}, "entry 2 .* is None"),
        (rank.load, {"state": [6, None]}, "entry 1 .* is None"),
        (rank.load, {"other": []}, "a dict with the groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(keys("r", 2), blocks=good | wrong)
    rank._transfers.connection.version = 4
    for call in (rank.save, rank.load):
        with pytest.raises(ValueError, match=r"without a window or a state.*upgrade it"):
            call(keys("r", 2), blocks=good)
