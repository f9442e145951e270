"""A disk that fails gives misses, one line in the log and a metric. Nothing else goes wrong."""

import contextlib
import errno
import fcntl
import os
import shutil
import subprocess

import pytest
from support.cluster import refused_start
from support.freezing import frozen
from support.kv import TARGET, keys
from support.pooled import await_written, restart, with_disk
from support.waiting import awaits, eventually, fail, succeed

from kvxferd._helpers.disk_store import DiskStore
from prefix.test_disk_pool import assert_recalls, keep


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "pool"


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 1 MiB. Ask for it before the cluster."""
    (point := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "test", point]).returncode:
        pytest.skip("a file system of its own needs root")
    yield point
    subprocess.run(["umount", "--lazy", point], check=True)


def stored(cluster, folder, **more):
    """A daemon whose disk has "r", and whose memory has only "other"."""
    daemon = cluster.daemon(**with_disk(folder, 7, **more))
    keep(daemon, worker := cluster.worker(daemon), "r", "other")
    worker.reset()
    return daemon, worker


def assert_told(daemon, cause):
    assert daemon.metric("disk_errors_total", cause=cause) > 0
    (line,) = [line for line in daemon.log() if line["level"] == "warning"]
    assert "disk tier" in line["message"]


def first_file(folder, suffix):
    return next(folder.glob(f"*-1{suffix}"))


def flip(path, at):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), at)


DAMAGE = {
    "a bit of the first layer": lambda path: flip(path, 100),
    "a bit of the last layer": lambda path: flip(path, 220_000),
    "a record's header": lambda path: flip(path, 4),
    "cut short": lambda path: os.truncate(path, 50_000),
    "another prompt's": lambda path: shutil.copy(str(path).replace("-1.", "-2."), path),
    "removed": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_blocks_are_misses_until_they_are_saved_again(cluster, folder, damage):
    daemon, worker = stored(cluster, folder)
    DAMAGE[damage](first_file(folder, ".blocks"))
    fail("evicted", worker.recall("r"))
    assert worker.locate(keys("r")) == (0, 0)
    assert_told(daemon, "missing" if damage == "removed" else "damaged")
    assert_recalls(worker, "other")
    keep(daemon, worker, "r")
    cluster.close_workers()
    restart(daemon)
    assert_recalls(cluster.worker(daemon), "r")


TORN = {
    "half of a key": (".keys", lambda path: os.truncate(path, 5 * 32 + 9), 5),
    "a bit of a key": (".keys", lambda path: flip(path, 3 * 32 + 1), 3),
    "a bit of a place": (".keys", lambda path: flip(path, 2 * 32 + 16), 2),
    "noise": (".keys", lambda path: path.write_bytes(os.urandom(5000)), 0),
    "keys ahead of their blocks": (".blocks", lambda path: os.truncate(path, 9000), 0),
    "keys without blocks": (".blocks", os.unlink, 0),
}


@pytest.mark.parametrize("damage", TORN)
def test_a_daemon_starts_on_torn_files_and_serves_the_rest(cluster, folder, damage):
    daemon, _ = stored(cluster, folder)
    cluster.close_workers()
    suffix, tear, hits = TORN[damage]
    tear(first_file(folder, suffix))
    restart(daemon)
    worker = cluster.worker(daemon)
    assert worker.hits("r") == hits
    succeed(worker.recall("r", TARGET[:hits]))
    worker.assert_holds(*[("r", TARGET, 0, 16 * hits)] * bool(hits))
    assert_recalls(worker, "other")
    assert_told(daemon, "damaged")


def test_a_full_disk_keeps_the_newest_blocks(small_disk, cluster):
    daemon, worker = stored(cluster, small_disk)
    keep(daemon, worker, *"abcdefg")
    assert worker.hits("r") == 0
    assert_recalls(worker, "e")
    assert_told(daemon, "full")


def test_a_disk_that_others_have_filled_is_used_when_it_has_room_again(small_disk, cluster):
    (theirs := small_disk / "theirs").write_bytes(bytes(1 << 20))
    daemon, worker = stored(cluster, small_disk)
    assert (worker.hits("r"), worker.hits("other")) == (0, 7)
    assert_told(daemon, "full")
    assert (list(small_disk.iterdir()), daemon.metric("disk_used_bytes")) == ([theirs], 0)
    theirs.unlink()
    keep(daemon, worker, "r", "other")
    assert_recalls(worker, "r")


def test_a_read_only_disk_serves_what_it_has_and_a_failed_flush_still_hides_it(small_disk, cluster):
    daemon, _ = stored(cluster, small_disk)
    cluster.close_workers()
    daemon.kill()
    remount = ["mount", "-o", "remount,ro", small_disk]
    eventually(lambda: subprocess.run(remount).returncode == 0)
    restart(daemon)
    keep(daemon, worker := cluster.worker(daemon), "a", "b")
    assert worker.hits("a") == 0
    assert_recalls(worker, "r")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        daemon.flush("test/model")
    assert "Read-only file system); flush again" in caught.value.stderr
    assert_told(daemon, "read_only")
    os.kill(daemon.helper("DiskStore"), 9)
    eventually(lambda: sum("tier's keys" in line["message"] for line in daemon.log()) == 2)
    assert worker.hits("r") == 0
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    daemon.flush("test/model")
    assert not list(small_disk.iterdir())


def test_a_full_tier_on_a_read_only_disk_loses_nothing(small_disk, cluster):
    daemon, _ = stored(cluster, small_disk, disk_blocks=18)
    cluster.close_workers()
    daemon.kill()
    eventually(lambda: subprocess.run(["mount", "-o", "remount,ro", small_disk]).returncode == 0)
    restart(daemon)
    keep(daemon, worker := cluster.worker(daemon), "a")
    assert daemon.metric("disk_blocks_total", outcome="evicted") == 0
    for request in "r", "other":
        assert_recalls(worker, request)
    assert_told(daemon, "read_only")


def test_a_file_that_cannot_be_removed_does_not_stop_evictions(small_disk, cluster):
    daemon, worker = stored(cluster, small_disk, disk_blocks=18)
    busy = first_file(small_disk, ".keys")
    subprocess.run(["mount", "--bind", busy, busy], check=True)
    keep(daemon, worker, "a")
    assert daemon.metric("disk_blocks_total", outcome="evicted") > 0
    assert busy.exists()
    assert_told(daemon, "other")


def test_a_folder_that_vanishes_is_made_again(cluster, folder):
    daemon, worker = stored(cluster, folder)
    shutil.rmtree(folder)
    daemon.await_metric("disk_held_blocks", 0)
    assert (worker.hits("r"), worker.hits("other")) == (0, 7)
    assert_told(daemon, "missing")
    keep(daemon, worker, "r", "a")
    assert_recalls(worker, "r")


def test_a_daemon_starts_without_its_disk_and_takes_it_when_it_comes(cluster, folder):
    folder.write_text("in the way")
    daemon = cluster.daemon(**with_disk(folder, 7))
    succeed((worker := cluster.worker(daemon)).keep("r"))
    fail("evicted", worker.recall("other"), naming=f"the disk tier is down: cannot open {folder}")
    assert daemon.metric("helper_up", helper="disk") == 0
    assert_told(daemon, "other")
    folder.unlink()
    daemon.await_metric("disk_held_blocks", 7)


def test_a_disk_that_hangs_holds_up_no_save_lookup_or_exit(cluster, folder):
    daemon, worker = stored(cluster, folder, disk_timeout_seconds=2)
    with contextlib.suppress(ProcessLookupError), frozen(daemon.helper("DiskStore")):
        load = worker.recall("r")
        awaits(daemon, ("load", "disk", 0))
        fail("evicted", load, naming="slower than pool.disk_min_read_bytes_per_second")
        assert worker.hits("r") == 0
        for request in "abc":  # each needs all the room
            succeed(worker.keep(request))
            assert_recalls(worker, request)
        assert_told(daemon, "slow")
        daemon.stop()
    assert daemon.process.returncode == 0


def test_blocks_that_are_evicted_while_they_wait_are_left_out(cluster, folder):
    daemon, worker = stored(cluster, folder)
    with frozen(daemon.helper("DiskStore")):
        for request in "abc":
            succeed(worker.keep(request))
    await_written(daemon)
    assert worker.hits("a") + worker.hits("b") <= 7  # one may have been on its way
    assert daemon.metric("disk_blocks_total", outcome="dropped") >= 7
    keep(daemon, worker, "d")
    assert_recalls(worker, "c")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_folder_in_use_or_of_a_newer_format_is_refused_by_name(cluster, folder):
    daemon, _ = stored(cluster, folder)
    before, tiny = contents(folder), with_disk(folder, disk_blocks=2)
    assert f"another daemon uses {folder}" in refused_start(cluster.folder, **tiny)
    assert contents(folder) == before
    daemon.stop()
    (folder / (newer := f"kvxferd2-{'0' * 32}-anything")).write_bytes(b"")
    assert f"{folder} has files of format 2" in refused_start(cluster.folder, **tiny)
    assert contents(folder) == before | {newer: b""}


def test_a_damaged_inode_hides_no_other_file(tmp_path, monkeypatch):
    damaged, sound = (f"kvxferd1-{'0' * 32}-{'0' * 32}-{serial}" for serial in (1, 2))
    for stem in damaged, sound:
        (tmp_path / f"{stem}.keys").write_bytes(b"keys")

    def stat(name, *, real=os.stat, **options):
        if name == f"{damaged}.keys":
            raise OSError(errno.EIO, name)
        return real(name, **options)

    with open(os.memfd_create("staging", os.MFD_ALLOW_SEALING), "wb") as memory:
        memory.truncate(4096)
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        store = DiskStore(os.dup(memory.fileno()), str(tmp_path))
    assert store.open() is None
    monkeypatch.setattr(os, "stat", stat)
    assert (store.list_files(), store.listed(0)) == ((1, 2), [(sound, 0, 4)])


def test_files_that_are_not_ours_are_never_removed(cluster, folder, tmp_path):
    daemon, _ = stored(cluster, folder, disk_blocks=20)
    cluster.close_workers()
    stem = next(folder.iterdir()).stem.rpartition("-")[0]
    (outside := tmp_path / "outside").write_text("precious")
    strangers = [folder / name for name in ("notes.blocks", f"{stem}-7.keys.bak", f"{stem}-8.txt")]
    for path in strangers:
        path.write_text("precious")
    strangers.append(link := folder / f"{stem}-90.blocks")
    link.symlink_to(outside)
    if os.geteuid() == 0:
        strangers.append(planted := folder / f"{stem}-91.keys")
        planted.write_text("precious")
        os.chown(planted, 12345, 12345)
    restart(daemon)
    keep(daemon, cluster.worker(daemon), *"abcd")
    daemon.flush("test/model")
    assert contents(folder) == {path.name: b"precious" for path in strangers}


@pytest.mark.parametrize(
    ("pool", "advice"),
    [
        ({"host_bytes": "1MiB", "disk_path": "pool"}, "also needs pool.disk_bytes"),
        ({"host_bytes": "1MiB", "disk_bytes": "1GiB"}, "also needs pool.disk_path"),
        ({"disk_path": "pool", "disk_bytes": "1GiB"}, "set pool.host_bytes"),
    ],
)
def test_half_a_config_is_refused(tmp_path, pool, advice):
    assert advice in refused_start(tmp_path, pool=pool)
