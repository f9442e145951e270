"""What is special to the Mooncake transport. The other transports' tests run on it too."""

import contextlib
import mmap
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from support.credentials import logged
from support.freezing import frozen
from support.kv import SOURCE, TARGET, TOKENS
from support.private_network import OVER_TCP, network_for, second_host
from support.stores import STAND_INS
from support.waiting import SETTLE, eventually, fail, succeed

from kvxferd._cli.launch import ChildError
from kvxferd._helpers import mooncake_setup
from kvxferd._helpers.process import VendorError

WHOLE = ("r", TARGET, 0, TOKENS)
OVER_RDMA = {**OVER_TCP, "protocol": "rdma", "host": "127.0.0.1"}
no_rdma = pytest.mark.skipif(
    any(Path("/sys/class/infiniband").glob("*")), reason="hardware: this machine has RDMA devices"
)


@pytest.fixture(scope="module", autouse=True)
def transport():
    with network_for("mooncake"):
        yield "mooncake"


def outbox(daemon):
    (fd,) = {
        os.readlink(fd): fd
        for fd in daemon.proc("fd").iterdir()
        if "outbox" in os.path.realpath(fd)
    }.values()
    with fd.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def choice(daemon):
    (line,) = logged(daemon, "connected to a source")
    return line["transport"], line["because"]


def test_mooncake_carries_the_kv_and_the_data_connections_only_descriptors(
    nodes, prefill, decode, proxy_to
):
    proxy = proxy_to(nodes.near)
    moved = [
        daemon.growth("bytes_total", transport="mooncake") for daemon in (nodes.near, nodes.far)
    ]
    succeed(prefill.offer("r"), decode.fetch("r", proxy))
    decode.assert_holds(WHOLE)
    assert [growth() for growth in moved] == [TOKENS * 2048] * 2
    assert proxy.data_connection_bytes.startswith(b"KVM1")
    assert len(proxy.data_connection_bytes) <= 8 * 128  # for 56 blocks
    assert "/mooncake/" not in nodes.far.proc("maps").read_text()


def test_a_frame_that_is_damaged_in_staging_is_fetched_again(nodes, prefill, decode):
    sent = nodes.near.growth("bytes_total", direction="send")
    resumed = nodes.far.growth("link_resumptions_total")
    with frozen(nodes.far.helper("Reader")), outbox(nodes.near) as memory:
        transfers = prefill.offer("r"), decode.fetch("r", prefill)
        eventually(lambda: sent() >= TOKENS * 2048)
        memory[:] = bytes(len(memory))
    succeed(*transfers)
    decode.assert_holds(WHOLE)
    assert resumed() >= 1


def test_a_read_that_lands_after_its_cancel_touches_no_block(nodes, prefill, decode):
    own = nodes.decode(name="own")
    succeed(prefill.offer("warm"), decode.fetch("warm", prefill))
    sent = nodes.near.growth("bytes_total", direction="send")
    with frozen(nodes.near.helper("Engine")):
        out, into = prefill.offer("late"), decode.fetch("late", prefill)
        eventually(sent)
        into.cancel()
        fail("cancelled", into, out)
        succeed(own.offer("r"), decode.fetch("r", own))  # another source is not held up
    time.sleep(SETTLE)
    succeed(prefill.offer("next"), decode.fetch("next", prefill, SOURCE[3:5], 32))
    decode.assert_holds(WHOLE, ("next", SOURCE[3:5], 0, 32))


def test_a_killed_helper_is_replaced_and_a_killed_daemon_leaves_none(cluster):
    near, far, prefill, decode = cluster.pair(transport="mooncake", heartbeat_timeout_seconds=30)
    succeed(prefill.offer("warm"), decode.fetch("warm", prefill))
    os.kill(near.helper("Engine"), signal.SIGKILL)
    near.await_metric("helper_failures_total", 1, helper="server")
    near.await_metric("helper_up", 1, helper="server")
    with frozen(reader := far.helper("Reader")):
        sent = near.growth("bytes_total")
        transfers = prefill.offer("r"), decode.fetch("r", prefill)
        eventually(sent)
        os.kill(reader, signal.SIGKILL)
    succeed(*transfers)
    decode.assert_holds(WHOLE)
    helpers = [Path(f"/proc/{far.helper(kind)}/maps") for kind in ("Engine", "Reader")]
    far.kill()
    eventually(lambda: not any(map(_has_content, helpers)))


def test_a_frozen_server_is_replaced(cluster):
    near, _, prefill, decode = cluster.pair(transport="mooncake", stall_timeout_seconds=2)
    with frozen(near.helper("Engine")):
        near.await_metric("helper_failures_total", 1, helper="server")
        near.await_metric("helper_up", 1, helper="server")
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(WHOLE)


def test_a_hosts_own_name_must_not_mean_loopback(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")  # as Debian resolves it
    with pytest.raises(VendorError, match=r"no other host can dial; set mooncake\.host"):
        mooncake_setup.numeric(socket.gethostname())


def _has_content(path):
    with contextlib.suppress(OSError):
        return path.read_text()


def test_a_source_whose_mooncake_cannot_be_reached_is_named(cluster, nodes, decode):
    near = cluster.daemon(transport="mooncake", mooncake={**OVER_TCP, "host": "::1"})
    prefill = cluster.worker(near, model=nodes.model)
    prefill.offer("r")
    fail("peer_lost", decode.fetch("r", prefill), naming="mooncake.host")
    decode.assert_holds()


@pytest.mark.parametrize("other", ["tcp", "auto"])
def test_it_never_falls_back_when_either_side_names_it(cluster, nodes, prefill, other):
    plain = cluster.worker(cluster.daemon(transport=other), model=nodes.model)
    fail("mismatch", plain.fetch("a", prefill), prefill.offer("a"), naming="transport is mooncake")
    fail("mismatch", prefill.fetch("b", plain), plain.offer("b"), naming="transport is mooncake")


@no_rdma
def test_auto_prefers_it_where_both_ends_have_an_rdma_device(cluster, monkeypatch):
    bare = cluster.daemon(mooncake=OVER_RDMA)
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS / "rdma"))
    first = cluster.daemon(mooncake={**OVER_RDMA, "devices": ["mlx5_0"]})
    with pytest.raises(ChildError, match=r"no RDMA device mlx5_7; .* choose from mlx5_0"):
        cluster.daemon(transport="mooncake", mooncake={**OVER_RDMA, "devices": ["mlx5_7"]})
    with second_host() as ip:
        listen = {"listen": f"{ip}:0", "allow_unauthenticated_peers": True}
        prefill = cluster.worker(cluster.daemon(mooncake={**OVER_RDMA, "host": None}, **listen))
    for daemon in (first, bare):
        decode = cluster.worker(daemon)
        succeed(prefill.offer("r"), decode.fetch("r", prefill))
        decode.assert_holds(WHOLE)
    assert choice(first) == ("mooncake", "both daemons have it over rdma")
    assert choice(bare)[0] == "tcp"
    assert "Mooncake is off here: there is no RDMA device" in choice(bare)[1]


@no_rdma
def test_a_missing_device_stops_the_start(cluster):
    with pytest.raises(ChildError, match=r"no RDMA device; .* or set mooncake\.protocol: tcp"):
        cluster.daemon(transport="mooncake", mooncake=OVER_RDMA)


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("ModuleNotFoundError()", "pip install 'mooncake-transfer-engine-non-cuda>="),
        ("ImportError('libibverbs.so.1')", "libibverbs.so.1; .* apt-get install libibverbs1"),
    ],
)
def test_a_missing_library_stops_the_start(cluster, tmp_path, monkeypatch, error, fix):
    (tmp_path / "mooncake.py").write_text(f"raise {error}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ChildError, match=fix):
        cluster.daemon(transport="mooncake")
