"""Mooncake Store as fleets run it: several masters, and SSDs. These run only when named."""

import contextlib
import re
import shutil
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import new_cluster, refused_start
from support.freezing import frozen
from support.kv import FULL, TARGET
from support.private_network import OVER_TCP, network_for
from support.stores import Mooncake
from support.waiting import eventually, succeed

from benchmarks.mooncake_servers import StoreServers
from kvxferd._cli.launch import die_with_parent
from kvxferd._cli.operator.flush import run_flush
from prefix.test_cluster_pool import await_hits, publish, settings

pytestmark = pytest.mark.timeout(300)

ETCD = "127.0.0.1:2379"  # ports are free: each test has a network of its own


@pytest.fixture
def cluster():
    with network_for("mooncake"), new_cluster() as cluster:
        yield cluster


class Servers(StoreServers):
    """The test starts each."""

    def start(self):
        pass

    def master_at(self, port, *options):
        ports = f"--rpc_port={port}", f"--metrics_port={port + 1}"
        return self._run("mooncake_master", port + 1, *ports, *options)

    def lend(self, master, *options):
        where = "--port=7000", "--host=127.0.0.1", f"--master_server_address={master}"
        kind = "--metadata_server=P2PHANDSHAKE", "--protocol=tcp"
        size = f"--global_segment_size={self._size}"
        self._run("mooncake_client", 7000, *where, *kind, size, *options)


class Store:
    def __init__(self, master):
        self.settings = {"mooncake": OVER_TCP, "store": {"kind": "mooncake", "master": master}}


def patiently(condition, what):
    """An election waits for a lease to run out."""
    for _ in range(3):
        with contextlib.suppress(AssertionError):
            return eventually(condition, what)
    return eventually(condition, what)


def listens(port):
    return b"LISTEN" in subprocess.check_output(["ss", "-tl", f"sport = :{port}"])


def test_the_pool_follows_a_fail_over_to_another_master(cluster, cleanup, tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("this needs etcd: apt-get install etcd-server")
    command = ["etcd", f"--data-dir={tmp_path}/etcd", "--logger=zap", "--log-level=error"]
    etcd = cleanup.enter_context(subprocess.Popen(command, preexec_fn=die_with_parent))
    cleanup.callback(etcd.kill)
    eventually(lambda: listens(2379))
    servers = cleanup.enter_context(Servers(tmp_path, 64 << 20))
    electing = "--enable_ha=true", f"--etcd_endpoints={ETCD}", "--rpc_address=127.0.0.1"
    leader = servers.master_at(5000, *electing)
    patiently(lambda: listens(5000), "the first election")
    servers.master_at(6000, *electing)
    servers.lend(f"etcd://{ETCD}")
    store = Store(f"etcd://127.0.0.1:1;{ETCD}")  # one of etcd's members is down
    near, far = (cluster.daemon(**settings(store, timeout_seconds=2)) for _ in "ab")
    saver, loader = cluster.worker(near), cluster.worker(far)
    publish(near, saver, "before")
    await_hits(loader, 7, "before")

    leader.kill()
    near.await_metric("helper_up", 0, helper="store")
    succeed(saver.keep("r"))
    assert (saver.hits("r"), loader.hits("r")) == (7, 0)
    patiently(lambda: loader.hits("r") == 7, "a hit through the new leader")
    succeed(loader.recall("r"))
    loader.assert_holds(("r", TARGET, 0, FULL))
    assert listens(6000)
    near.flush("test/model")
    assert cluster.worker(near, name="later").hits("r") == 0


def test_a_missing_etcd_is_named(cluster):
    error = refused_start(cluster.folder, **settings(Store(f"etcd://{ETCD}")))
    assert f"no etcd answers at etcd://{ETCD}" in error


def master_metric(name):
    with urllib.request.urlopen("http://127.0.0.1:5001/metrics") as page:
        return float(re.search(rf"^{name} (\S+)", page.read().decode(), re.M)[1])


def test_objects_that_have_gone_to_an_ssd_are_loaded_from_there(cluster, cleanup, tmp_path):
    (ssd := tmp_path / "ssd").mkdir()
    offloading = {
        "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH": str(ssd),
        "MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR": "file_per_key_storage_backend",
        "MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS": "1",
        "MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES": str(64 << 20),
    }
    servers = cleanup.enter_context(Servers(tmp_path, 16 << 20, offloading))
    evicting = "--eviction_high_watermark_ratio=0.3", "--default_kv_lease_ttl=500"
    servers.master_at(5000, "--enable_offload=true", *evicting)
    servers.lend("127.0.0.1:5000", "--enable_offload=true")
    near, far = (cluster.daemon(**settings(Store("127.0.0.1:5000"))) for _ in "ab")
    saver, loader = (cluster.worker(daemon, blocks=200) for daemon in (near, far))
    succeed(saver.keep("r", table := range(200)))
    near.await_metric("store_blocks_total", 200, outcome="stored")
    eventually(lambda: master_metric("master_allocated_bytes") < 5 << 20, "the store's eviction")
    eventually(lambda: loader.hits("r", 200) == 200)
    succeed(loader.recall("r", table))
    loader.assert_holds(("r", table, 0, 3200))
    assert 0 < far.metric("store_blocks_total", outcome="from_ssd") < 200
    assert far.metric("store_bytes_total", direction="load") <= 1.1 * near.metric(
        "store_bytes_total"
    )
    assert far.metric("helper_failures_total") == 0


def test_a_flush_waits_for_a_master_that_is_slower_than_any_other_call_may_be(
    cluster, cleanup, tmp_path, capsys
):
    store = Mooncake(cleanup, tmp_path)
    daemon = cluster.daemon(**settings(store, timeout_seconds=2))
    publish(daemon, worker := cluster.worker(daemon))
    with ThreadPoolExecutor() as threads, frozen(store.servers.master.pid):
        flush = threads.submit(run_flush, daemon.socket, "test/model")
        time.sleep(6)  # in which the daemon says once that it goes on
        assert not flush.done()
    flush.result()
    assert "Flushed 7 blocks" in capsys.readouterr().out
    daemon.await_metric("helper_up", 1, helper="store")
    assert worker.hits("r") == 0
