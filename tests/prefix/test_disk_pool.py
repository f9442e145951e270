"""The disk tier: what it holds, for how long, and in which files."""

import hashlib
import json
import os
import stat
import struct
import subprocess

import pytest
from support.devices import Cpu
from support.kv import BLOCK_BYTES, FULL, SOURCE, TARGET, arrived, keys
from support.pooled import await_written, restart, with_disk
from support.stores import Memcache
from support.waiting import SETTLE, WAIT_SECONDS, eventually, fail, succeed

from kvxferd import Rank
from kvxferd._cli.operator import status
from prefix.test_cluster_pool import RECORD_BYTES, crc32c

WHOLE = ("r", TARGET, 0, FULL)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "pool"


@pytest.fixture
def daemon(cluster, folder):
    return cluster.daemon(**with_disk(folder))


def keep(daemon, worker, *requests):
    for request in requests:
        succeed(worker.keep(request))
        await_written(daemon)


def assert_recalls(worker, request):
    worker.reset()
    assert worker.hits(request) == 7
    succeed(worker.recall(request))
    worker.assert_holds((request, TARGET, 0, FULL))


def taken(folder):
    return sum(max(s.st_size, 512 * s.st_blocks) for s in map(os.stat, folder.iterdir()))


def test_it_holds_far_more_than_memory_and_says_where_hits_are(cluster, daemon, capsys):
    worker, requests = cluster.worker(daemon), list("abcdefghijklmnopqrst")
    keep(daemon, worker, *requests)
    assert worker.lookup_tiers(keys("a", 9)) == {"host": 0, "disk": 7, "store": 0}
    assert worker.lookup_tiers(keys("r")) == {"host": 2, "disk": 5, "store": 0}
    assert worker.locate(keys("t")) == (7, 7)
    for tier, count in (("host", 9), ("disk", 12), ("store", 0)):
        assert daemon.metric("pool_hit_blocks_total", tier=tier) == count
    assert daemon.metric("disk_held_blocks") == daemon.metric("disk_blocks_total") == 140
    status.run_status(daemon.socket, as_json=False, watch=False)
    page = capsys.readouterr().out
    assert "Hits by tier, in blocks: 9 host, 12 disk, 0 store; 2 missed" in page
    assert ", 140 blocks, in " in page
    for request in requests:
        assert_recalls(worker, request)


def test_blocks_outlast_a_kill_and_load_once_for_all_ranks_of_any_size(cluster, daemon):
    succeed(*[cluster.worker(daemon, rank=Rank(tp, 2)).keep("r") for tp in range(2)])
    await_written(daemon)
    cluster.close_workers()
    restart(daemon)
    ranks = [cluster.worker(daemon, Cpu() if tp else None, rank=Rank(tp, 4)) for tp in range(4)]
    assert ranks[0].locate(keys("r")) == (7, 0)
    succeed(*[rank.recall("r") for rank in ranks])
    for rank in ranks:
        rank.assert_holds(WHOLE)
    assert daemon.metric("disk_bytes_total", direction="load") == 7 * 4 * RECORD_BYTES


def test_a_drain_writes_what_is_waiting(cluster, folder):
    daemon = cluster.daemon(drain_timeout_seconds=WAIT_SECONDS, **with_disk(folder, 64))
    succeed(cluster.worker(daemon).keep("r", range(64)))
    daemon.stop()
    restart(daemon)
    assert daemon.metric("disk_held_blocks") == 64


def test_a_load_from_the_disk_waits_for_the_gate(cluster, folder):
    gate = {"deadline_seconds": 600, "prefetch_layers": 0}
    daemon = cluster.daemon(gate=gate, **with_disk(folder, 7))
    keep(daemon, worker := cluster.worker(daemon), "r", "other")
    worker.reset()
    with worker.step([(0, 0, 1)]) as step:
        load = worker.recall("r")
        daemon.await_metric("disk_bytes_total", 7 * 4 * RECORD_BYTES, direction="load")
        assert arrived(load) == []
        step.attention_start(0)
        eventually(lambda: arrived(load) == [0])
        assert not load.wait_layer(1, 0)
    succeed(load)
    worker.assert_holds(WHOLE)


def test_it_stays_within_its_size_and_keeps_what_is_used(cluster, folder):
    daemon = cluster.daemon(**with_disk(folder, 7, disk_blocks=64))
    keep(daemon, worker := cluster.worker(daemon), "used", "unused")
    for request in range(20):
        keep(daemon, worker, str(request))
        assert worker.hits("used") == 7
        assert taken(folder) == daemon.metric("disk_used_bytes") <= 64 * BLOCK_BYTES
    assert worker.hits("unused") == worker.hits("0") == 0
    assert daemon.metric("disk_held_blocks") > 40
    assert_recalls(worker, "used")

    daemon._config["pool"]["disk_bytes"] = 20 * BLOCK_BYTES
    cluster.close_workers()
    restart(daemon)
    assert 0 < taken(folder) <= 20 * BLOCK_BYTES
    assert_recalls(cluster.worker(daemon), "19")


def test_a_save_brings_back_a_beginning_that_only_memory_has(cluster, daemon, folder):
    worker = cluster.worker(daemon)
    succeed(worker.keep("r", SOURCE[:4]))
    await_written(daemon)
    for file in folder.iterdir():
        file.unlink()
    os.kill(daemon.helper("DiskStore"), 9)
    daemon.await_metric("disk_held_blocks", 0)
    worker.write("r", SOURCE, 0, FULL)
    assert worker.hits("r") == 4
    succeed(worker.save(keys("r")[4:], blocks=SOURCE[4:], first_block=4))
    daemon.await_metric("disk_held_blocks", 7)


def test_calls_of_many_slices_pass_through_memory_and_the_disk(cluster, folder):
    daemon, count = cluster.daemon(**with_disk(folder, 700, 1400)), 5000
    tiny = {"blocks": count, "shape": {"layers": 2, "kv_heads": 1, "head_dim": 1, "block_size": 2}}
    worker = cluster.worker(daemon, **tiny)
    succeed(worker.keep("r", range(100)), worker.keep("r", range(count)))
    await_written(daemon)
    cluster.close_workers()
    restart(daemon)
    workers = [cluster.worker(daemon, name=name, **tiny) for name in "abc"]
    assert workers[0].hits("r", count + 1) == count
    loads = [worker.recall("r", range(count)[::-1]) for worker in workers]
    loads[0].cancel()
    succeed(*loads[1:])
    for worker in workers[1:]:
        worker.assert_holds(("r", range(count)[::-1], 0, 2 * count))
    succeed(workers[1].keep("other", range(count)))  # so nothing is still held


def test_a_flush_removes_one_models_files_for_good(cluster, daemon, folder):
    worker, other = cluster.worker(daemon), cluster.worker(daemon, model="other")
    keep(daemon, other, "r")
    others = set(folder.iterdir())
    keep(daemon, worker, "a", "b", "c")
    assert "Removed 21 of its blocks from the disk tier" in daemon.flush("test/model")
    assert (set(folder.iterdir()), worker.hits("a"), worker.hits("c")) == (others, 0, 0)
    keep(daemon, worker, "new")
    cluster.close_workers()
    restart(daemon)
    assert daemon.metric("disk_held_blocks") == 14
    assert_recalls(cluster.worker(daemon), "new")
    assert_recalls(cluster.worker(daemon, model="other"), "r")


def test_it_lies_between_memory_and_the_store(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Memcache.PATH))
    store = Memcache(tmp_path)
    patient = {"timeout_seconds": WAIT_SECONDS, "lookup_timeout_seconds": 0.2}
    settings = {"store": store.settings["store"] | patient | {"staging_bytes": "4MiB"}}
    near, far = (cluster.daemon(**with_disk(tmp_path / name, 7), **settings) for name in "ab")
    saver, loader = cluster.worker(near), cluster.worker(far)
    succeed(saver.keep("r"))
    near.await_metric("store_blocks_total", 7, outcome="stored")
    succeed(loader.keep("r", SOURCE[:4]))
    await_written(far)
    succeed(loader.keep("other", range(5)))
    eventually(lambda: loader.lookup_tiers(keys("r")) == {"host": 2, "disk": 2, "store": 3})
    loader.reset()
    succeed(loader.recall("r"))
    loader.assert_holds(WHOLE)
    for tier, blocks in (("disk", 2), ("store", 3)):
        assert far.metric(f"{tier}_bytes_total", direction="load") == blocks * 4 * RECORD_BYTES
    await_written(far)
    with store.down():
        succeed(loader.keep("other"))
        assert_recalls(loader, "r")
        with pytest.raises(subprocess.CalledProcessError):
            far.flush("test/model")
        fail("evicted", loader.recall("r"))


def digest(*fields):
    text = json.dumps(fields, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def files_of_format_1(worker, request, table):
    """As docs/disk-pool.md has them. Later releases must read these."""
    plane = {"dtype": "bfloat16", "kv_heads": 4, "head_dim": 32, "order": "NHD"}
    layout = {"layers": 4, "block_size": 16, "planes": [{"name": n, **plane} for n in "kv"]}
    model, its = digest("", "test/model"), digest("", "test/model", layout)
    names = [hashlib.blake2b(key, digest_size=16).digest() for key in keys(request, len(table))]
    blocks = rows = b""
    for layer in range(4):
        for name, block in zip(names, table, strict=True):
            kv = b"".join(worker.view(layer, plane)[block].tobytes() for plane in "kv")
            head = struct.pack("<4sIQ16s16s12x", b"KVS1", layer, len(kv), its, name)
            blocks += head + struct.pack("<I", crc32c(head + kv)) + kv
    blocks += bytes(-len(blocks) % 4096)
    for position, name in enumerate(names):
        row = struct.pack("<16sIIHH", name, 0, len(blocks) // 4096, len(names), position)
        rows += row + struct.pack("<I", crc32c(its + row))
    stem = f"kvxferd1-{model.hex()}-{its.hex()}-1"
    return {f"{stem}.blocks": blocks, f"{stem}.keys": rows}


def test_the_files_are_private_and_as_the_manual_says(cluster, daemon, folder, tmp_path):
    succeed((worker := cluster.worker(daemon)).keep("r", SOURCE[:2]))
    await_written(daemon)
    expected = files_of_format_1(worker, "r", SOURCE[:2])
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == expected
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    (by_hand := tmp_path / "by hand").mkdir()
    for name, data in expected.items():
        (by_hand / name).write_bytes(data)
    reader = cluster.worker(cluster.daemon(**with_disk(by_hand)))
    eventually(lambda: reader.hits("r") == 2)
    succeed(reader.recall("r", TARGET[:2]))
    reader.assert_holds(("r", TARGET, 0, 32))


def test_a_watcher_hears_where_its_blocks_are(cluster, folder):
    daemon = cluster.daemon(**with_disk(folder, 7))
    worker, held = cluster.worker(daemon), set()

    def holds(host, disk):
        wanted = {(t, k) for t, n in (("host", host), ("disk", disk)) for k in keys("r", n)}

        def follows():
            for change in worker.pool_changes(SETTLE):
                places = {(change.tier, key) for key in change.keys}
                assert change.group == "full"
                assert places.isdisjoint(held) if change.held else places <= held
                held.symmetric_difference_update(places)
            return held == wanted

        eventually(follows, f"{host} in memory and {disk} on the disk")

    succeed(worker.keep("r", SOURCE[:2]))
    await_written(daemon)
    worker.watch(keys("r"))
    holds(2, 2)
    succeed(worker.keep("r"))
    holds(7, 7)
    succeed(worker.keep("other", range(4)))
    holds(3, 7)
    succeed(worker.recall("r"))
    holds(7, 7)
    restart(daemon)
    holds(0, 0)
    daemon.await_metric("ranks", 1)
    eventually(lambda: worker.hits("r") == 7)
    worker.watch(keys("r"))
    holds(0, 7)
    succeed(worker.recall("r"))
    holds(7, 7)
    daemon.flush("test/model")
    holds(0, 0)
