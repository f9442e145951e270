"""Faults of a real daemon, its helper and its files, in the midst of verified saves and loads."""

import collections
import contextlib
import os
import random
import shutil
import signal
import time

import pytest
from support.kv import BLOCK_BYTES, FULL, TARGET
from support.pooled import await_written, restart, with_disk
from support.waiting import WAIT_SECONDS, eventually

import kvxferd

FAULTS = int(os.environ.get("KVXFERD_DISK_FAULTS", "12"))
SEED = int(os.environ.get("KVXFERD_DISK_SEED", random.randrange(1 << 32)))
DISK_BLOCKS = 160


class Run:
    def __init__(self, cluster, folder):
        self.folder, self.rng, self.saved = folder, random.Random(SEED), []
        self.tally = collections.Counter()
        self.daemon = cluster.daemon(**with_disk(folder, 16, DISK_BLOCKS))
        self.saver, self.loader = (cluster.worker(self.daemon, name=name) for name in "ab")

    def round(self, fault=None):
        """Returns whether both the save and the load have succeeded."""
        self.loader.reset()
        self.saved.append(f"r{len(self.saved)}")
        old = self.rng.choice(self.saved[-8:-2] or self.saved)
        transfers = self.saver.keep(self.saved[-1]), self.loader.recall(old)
        if fault:
            time.sleep(0.004 * self.rng.random() ** 2)
            self.tally[fault.__name__] += 1
            fault()
        saved, loaded = map(self.outcome, transfers)
        if loaded:
            self.loader.assert_holds((old, TARGET, 0, FULL))
        return saved and loaded

    def outcome(self, transfer):
        assert transfer.wait(WAIT_SECONDS), "it hangs"
        reason = "succeeded"
        try:
            transfer.result()
        except kvxferd.TransferError as error:
            reason = str(error.reason)
        assert reason in ("succeeded", "evicted", "pool_full", "daemon_lost")
        self.tally[reason] += 1
        return reason == "succeeded"

    def kill_daemon(self):
        assert not [line for line in self.daemon.log() if line["level"] == "error"]
        restart(self.daemon)

    def kill_helper(self):
        self._signal(self.daemon.helper("DiskStore"), signal.SIGKILL)

    def stop_helper(self):
        self._signal(pid := self.daemon.helper("DiskStore"), signal.SIGSTOP)
        time.sleep(0.2 * self.rng.random())
        self._signal(pid, signal.SIGCONT)

    def flip_bit(self):
        with contextlib.suppress(OSError, IndexError, ValueError), self._file().open("r+b") as file:
            at = self.rng.randrange(os.fstat(file.fileno()).st_size)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 4]), at)

    def cut_file(self):
        with contextlib.suppress(OSError, IndexError):
            os.truncate(path := self._file(), int(path.stat().st_size * self.rng.random()))

    def swap_files(self):
        with contextlib.suppress(OSError, IndexError):
            os.replace(self._file(), self._file())

    def remove_folder(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def _file(self):
        return self.rng.choice(sorted(self.folder.iterdir(), key=os.path.getmtime)[-16:])

    def _signal(self, pid, number):
        with contextlib.suppress(ProcessLookupError):
            pid and os.kill(pid, number)


@pytest.mark.timeout(120 + 3 * FAULTS)
def test_no_fault_of_the_disk_tier_gives_a_wrong_byte_or_outlasts_itself(cluster, tmp_path):
    print(f"seed {SEED}")
    run = Run(cluster, tmp_path / "pool")
    faults = [run.kill_daemon, run.kill_helper, run.stop_helper, run.flip_bit, run.cut_file]
    faults += [run.swap_files, run.flip_bit, run.remove_folder]
    for _ in range(FAULTS):
        run.round(run.rng.choice(faults))
        from_disk = run.daemon.growth("disk_bytes_total", direction="load")
        eventually(lambda grown=from_disk: run.round() and grown(), "a load from the disk")
    await_written(run.daemon)
    run.daemon.await_metric("held_blocks", 0)
    assert run.daemon.metric("disk_used_bytes") <= DISK_BLOCKS * BLOCK_BYTES
    print(dict(run.tally))
