"""The keys of FastDeploy's schemes that go through libc's ftok, against libc itself."""

import ctypes

import pytest
import sysv_ipc

from kvxferd import Rank
from kvxferd._daemon.config.keys import QueueConfig
from kvxferd._daemon.ranks.queue_keys import queue_key


def ftok(path, id):
    return ctypes.CDLL(None).ftok(bytes(path), id)


def keys(path, **config):
    """Of two DP ranks with two TP ranks each."""
    ranks = [Rank(tp=tp, tp_size=2, dp=dp, dp_size=2) for dp in (0, 1) for tp in (0, 1)]
    return [queue_key(QueueConfig(path=str(path), **config), rank, None) for rank in ranks]


@pytest.mark.parametrize(
    ("devices", "ids"),
    [
        ((), [1024, 2025, 3026, 4027]),
        ((4, 5, 7, 6), [5024, 6025, 8026, 7027]),
        ((2, 3), [3024, 4025, 3026, 4027]),
    ],
)
def test_a_key_from_the_device_and_the_rank(tmp_path, devices, ids):
    assert keys(tmp_path, scheme="ftok_device", devices=devices) == [ftok(tmp_path, i) for i in ids]


def test_a_key_from_a_shifted_id(tmp_path):
    ids = [8001 * 16, 8001 * 32, 8003 * 64, 8003 * 128]
    found = keys(tmp_path, scheme="ftok_shift", base_ids=(8001, 8003))
    assert found == [ftok(tmp_path, id) for id in ids]


def test_the_daemon_makes_the_queue_that_its_config_selects(cluster, cleanup):
    queue = {"path": str(cluster.folder), "scheme": "ftok_device", "devices": [4, 5]}
    cluster.worker(cluster.daemon(queue=queue), signals="external", rank=Rank(tp=1, tp_size=2))
    cleanup.callback(sysv_ipc.MessageQueue(ftok(cluster.folder, 6025)).remove)
