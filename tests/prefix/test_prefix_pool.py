"""What the prefix pool holds, for whom, and for how long."""

import contextlib

import pytest
from support.devices import Cpu
from support.fixtures import fixed
from support.kv import BLOCK_BYTES, FULL, SOURCE, TARGET, keys
from support.waiting import eventually, fail, succeed

import kvxferd
from kvxferd import Rank
from kvxferd._cli.launch import ChildError, LocalDaemon
from kvxferd._client import prefix

LOOKUP_SECONDS = prefix._LOOKUP_SECONDS  # as it is without `patient_lookups`
WHOLE = ("r", TARGET, 0, FULL)
IDLE = [(9, 0, 1)]  # a step whose shut gate keeps copies waiting
ROOM = 10  # blocks
transport = fixed("tcp")
daemon_settings = fixed(
    {
        "pool": {"host_bytes": ROOM * BLOCK_BYTES},
        "gate": {"deadline_seconds": 600},
        "staging": {"ring_bytes": "1MiB"},
    }
)


@contextlib.contextmanager
def silent(daemon):
    with daemon.frozen(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix, "_LOOKUP_SECONDS", LOOKUP_SECONDS)
        yield


def assert_recalls(worker, request, table=TARGET):
    worker.reset()
    succeed(worker.recall(request, table))
    worker.assert_holds((request, table, 0, 16 * len(table)))


def test_a_prefix_outlives_its_engine_and_serves_other_dp_ranks(nodes):
    first = nodes.prefill(rank=Rank(dp=0, dp_size=2))
    succeed(first.keep("r"))
    first.close()
    for dp in range(2):
        rank = nodes.prefill(rank=Rank(dp=dp, dp_size=2), blocks=32)
        assert rank.hits("r", 9) == 7
        assert rank.lookup([*keys("r", 2), b"another way", keys("r")[3]]) == 2
        assert rank.locate(keys("r", 9)) == (7, 7)
        assert_recalls(rank, "r")


def test_a_load_may_start_in_mid_request(prefill):
    succeed(prefill.keep("r"))
    prefill.reset()
    succeed(prefill.load(keys("r")[2:5], blocks=TARGET[2:5], first_block=2))
    prefill.assert_holds(("r", TARGET, 32, 80))


@pytest.mark.parametrize(
    "other",
    [{"model": "test/other"}, {"shape": {"dtype": "float16"}}, {"shape": {"block_size": 8}}],
    ids=["model", "dtype", "block size"],
)
def test_keys_are_scoped_by_model_and_layout(nodes, prefill, other):
    succeed(prefill.keep("r", SOURCE[:2]))
    stranger = nodes.prefill(name="stranger", **other)
    assert stranger.hits("r") == 0
    fail("evicted", stranger.recall("r", TARGET[:2]))
    stranger.assert_holds()
    succeed(stranger.save(keys("r", 2), blocks=[0, 1]))
    assert_recalls(prefill, "r", TARGET[:2])


def test_a_scheduler_looks_up_with_the_layout_last_attached(nodes):
    with kvxferd.connect(nodes.near.socket, model=nodes.model, rank=None) as scheduler:
        assert scheduler.lookup(keys("r")) == 0
        rank = nodes.prefill()
        succeed(rank.keep("r"))
        rank.close()
        assert scheduler.lookup(keys("r")) == 7
        nodes.prefill(name="other", shape={"head_dim": 8})
        assert scheduler.lookup(keys("r")) == 7
        nodes.prefill(shape={"head_dim": 8})
        assert scheduler.lookup(keys("r")) == 0
        with pytest.raises(RuntimeError, match="only call lookup"):
            scheduler.load(keys("r"), blocks=TARGET)


@pytest.mark.parametrize("order", ["NHD", "HND"])
@pytest.mark.parametrize(
    ("saved", "loaded"), [((1, 1), (4, 1)), ((2, 2), (1, 1)), ((4, 1), (2, 2)), ((2, 1), (8, 1))]
)
def test_a_hit_needs_every_rank_and_loads_at_any_size(nodes, order, saved, loaded):
    def ranks(name, tp_size, pp_size):
        return [
            nodes.prefill(
                name=name,
                rank=Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size),
                shape={"order": order},
                device=Cpu() if tp % 2 else None,
            )
            for tp in range(tp_size)
            for pp in range(pp_size)
        ]

    loaders = ranks("loader", *loaded)
    for saver in ranks("saver", *saved):
        assert saver.hits("r") == 0
        fail("evicted", loaders[0].recall("r"))
        succeed(saver.keep("r"))
    for loader in loaders:
        assert loader.hits("r") == 7
        assert_recalls(loader, "r")


@pytest.mark.parametrize("order", ["NHD", "HND"])
def test_one_rank_is_enough_for_a_replicated_head(nodes, order):
    shape = {"kv_heads": 2, "order": order}
    loader = nodes.prefill(name="loader", shape=shape)
    for tp in (1, 0, 2):
        assert loader.hits("r") == 0
        succeed(nodes.prefill(rank=Rank(tp=tp, tp_size=4), shape=shape).keep("r"))
    assert_recalls(loader, "r")


def test_keys_that_are_held_or_being_saved_are_skipped(nodes, prefill):
    other, saved = (
        nodes.prefill(name="other"),
        nodes.near.growth("pool_bytes_total", direction="save"),
    )
    succeed(prefill.keep("r", SOURCE[:2]))
    with prefill.step(IDLE):
        pending = prefill.keep("r", SOURCE[:4])
        assert prefill.hits("r") == 2
        other.write("r", SOURCE, 64, FULL)
        succeed(other.save(keys("r"), blocks=SOURCE))
        assert other.hits("r") == 2
    succeed(pending)
    assert saved() == 7 * BLOCK_BYTES
    assert_recalls(other, "r")


def test_the_oldest_prefix_loses_its_tail_first(prefill):
    succeed(prefill.keep("a", range(4)), prefill.keep("b", range(4, 8)))
    assert prefill.hits("a") == 4
    succeed(prefill.keep("c", range(5)))
    assert [prefill.hits(request) for request in "bca"] == [1, 5, 4]
    assert_recalls(prefill, "c", range(5))
    succeed(prefill.keep("d", range(3)))
    assert [prefill.hits(request) for request in "abcd"] == [2, 0, 5, 3]
    assert_recalls(prefill, "a", range(2))


@pytest.mark.parametrize("slot", [None, 0])
def test_tails_go_first_also_when_they_were_saved_later(nodes, prefill, slot):
    stranger = nodes.prefill(model=f"{nodes.model}/other")  # whose prompt has the same keys
    succeed(stranger.keep("r", [0, 1]))
    assert stranger.hits("r") == 2
    prefill.write("r", SOURCE, 0, FULL)
    for first in (0, 2, 4):
        chunk = slice(first, first + 2)
        save = prefill.save(keys("r")[chunk], blocks=SOURCE[chunk], first_block=first, slot=slot)
        prefill.compute("r", SOURCE, 16 * first, 32)
        succeed(save)
    succeed(prefill.keep("other", range(40, 47)))
    assert prefill.hits("r") == 3
    assert_recalls(prefill, "r", TARGET[:3])


def test_a_key_evicted_after_its_lookup_fails_the_load_before_any_write(prefill):
    succeed(prefill.keep("r"))
    assert prefill.hits("r") == 7
    succeed(prefill.keep("other", range(4)))
    prefill.reset()
    fail("evicted", prefill.recall("r"), naming="key 6 of these 7")
    prefill.assert_holds()


def test_a_block_being_read_is_never_evicted(nodes, prefill):
    succeed(prefill.keep("r"))
    reader = nodes.prefill(name="reader")
    with reader.step(IDLE):
        load = reader.recall("r")
        nodes.near.await_metric("open_transfers", 1, direction="load")
        fail("pool_full", prefill.keep("other"), naming="first 3 of 7")
        assert not load.done()
    succeed(load)
    reader.assert_holds(WHOLE)
    assert prefill.hits("other") == 3
    assert_recalls(prefill, "other", TARGET[:3])


def test_a_request_larger_than_the_pool_keeps_its_beginning(prefill):
    save = prefill.save(keys("r", 12), blocks=range(12), slot=0)
    prefill.compute("r", range(12), 0, 12 * 16)
    fail("pool_full", save, naming="first 10 of 12")
    assert prefill.hits("r", 12) == ROOM
    assert_recalls(prefill, "r", range(20, 20 + ROOM))


def test_blocks_of_different_sizes_share_the_pool(nodes, prefill):
    """Every other small block goes, so each large one lies in several holes."""
    small = nodes.prefill(name="small", shape={"head_dim": 6})
    succeed(*[small.keep(f"small {block}", [block]) for block in range(40)])
    assert sum(small.hits(f"small {block}") for block in range(0, 40, 2)) == 20
    succeed(prefill.keep("r", range(4)))
    assert_recalls(prefill, "r", range(4))
    for block in range(0, 40, 2):
        assert_recalls(small, f"small {block}", [0])


def test_a_flush_forgets_one_model_and_voids_its_saves_but_loads_finish(nodes, prefill):
    other = nodes.prefill(model=f"{nodes.model}/other")
    succeed(prefill.keep("r", SOURCE[:4]), other.keep("r", [0, 1]))
    prefill.reset()
    with prefill.step(IDLE):
        load, save = prefill.recall("r", TARGET[:4]), prefill.keep("old weights", [40, 41])
        nodes.near.await_metric("open_transfers", 2)
        assert "Flushed 6 blocks" in nodes.near.flush(nodes.model)
        assert (prefill.hits("r"), other.hits("r")) == (0, 2)
        succeed(other.keep("filler", [2, 3]))
    succeed(load)
    eventually(save.done)
    prefill.assert_holds(("r", TARGET, 0, 64), ("old weights", [40, 41], 0, 32))
    assert prefill.hits("old weights") == 0
    assert_recalls(other, "filler", [0, 1])
    succeed(prefill.keep("r", range(ROOM)))  # all the room has come back


def test_the_pools_metrics_and_a_daemon_that_does_not_answer(cluster, daemon_settings):
    daemon = cluster.daemon(**daemon_settings)
    rank = cluster.worker(daemon)
    succeed(rank.keep("old"))
    succeed(rank.keep("r", range(5)))
    succeed(rank.recall("r", [40, 41]))
    assert rank.hits("r", 8) == 5
    daemon.await_metric("transfers_total", 1, direction="load", outcome="success")
    for name, labels, value in [
        ("pool_capacity_bytes", {}, ROOM * BLOCK_BYTES),
        ("pool_used_bytes", {}, ROOM * BLOCK_BYTES),
        ("pool_blocks", {}, ROOM),
        ("pool_evictions_total", {}, 2),
        ("pool_bytes_total", {"direction": "save"}, 12 * BLOCK_BYTES),
        ("pool_bytes_total", {"direction": "load"}, 2 * BLOCK_BYTES),
        ("pool_lookup_blocks_total", {"outcome": "hit"}, 5),
        ("pool_lookup_blocks_total", {"outcome": "miss"}, 3),
        ("transfers_total", {"direction": "save", "outcome": "success"}, 2),
        ("bytes_total", {}, 0),
    ]:
        assert daemon.metric(name, **labels) == value, (name, labels)

    with silent(daemon):
        assert [rank.hits("r") for _ in range(3)] == [0, 0, 0]
    eventually(lambda: rank.hits("old") == 5)
    with silent(daemon):
        load = rank.recall("r", range(5))
        assert rank.hits("r") == 0
        daemon.kill()
    fail("daemon_lost", load, rank.keep("r"))
    assert rank.hits("r") == 0
    daemon.start()
    eventually(lambda: rank._transfers.connection.up)
    succeed(rank.keep("r"))
    assert (rank.hits("r"), rank.hits("old")) == (7, 0)


def test_a_daemon_without_a_pool_says_so(cluster, prefill):
    rank = cluster.worker(cluster.daemon())
    assert (rank.has_prefix_pool, prefill.has_prefix_pool) == (False, True)
    fail("pool_full", rank.keep("r"), naming="pool.host_bytes is 0")
    fail("evicted", rank.recall("r"), naming="pool.host_bytes is 0")
    assert rank.hits("r") == 0


def test_a_pool_larger_than_memory_fails_at_start_with_both_sizes(cluster):
    with pytest.raises(ChildError, match=rf"pool.host_bytes.* {1 << 50} bytes.* \d+ are available"):
        LocalDaemon(cluster.folder, "greedy", pool={"host_bytes": "1024TiB"})
    assert not list(cluster.folder.glob("greedy.sock*"))


def test_wrong_arguments_are_refused_and_no_keys_are_no_work(prefill):
    for call in (prefill.save, prefill.load):
        for wrong, message in [
            ({"keys": b"ab"}, "list of bytes"),
            ({"keys": ["a", "b"]}, "a key must be"),
            ({"keys": [b"a", b""]}, "a key must be"),
            ({"keys": [b"a", b"a"]}, "key stands twice"),
            ({"blocks": [1]}, "one block for each key"),
            ({"blocks": [1, 1]}, "block stands twice"),
            ({"blocks": [1, 64]}, "64"),
            ({"first_block": -1}, "first_block"),
            ({"first_block": 1 << 27}, "first_block"),
            ({"timeout": "soon"}, "timeout"),
        ]:
            with pytest.raises(ValueError, match=message):
                call(**{"keys": [b"a", b"b"], "blocks": [1, 2], **wrong})
        empty = call([], blocks=[])
        succeed(empty)
        assert empty.wait_layer(3, 0)
    with pytest.raises(ValueError, match="list of bytes"):
        prefill.lookup(None)
    assert prefill.lookup([]) == 0
