"""What the users and engines of one node can reach, and what a daemon leaves on disk."""

import base64
import grp
import json
import os
import signal
import socket
import stat
import struct
import subprocess
import sys

import pytest
import sysv_ipc
from support.cluster import refused_start
from support.credentials import guarded, logged, new_files
from support.kv import BLOCKS, SOURCE, TARGET, TOKENS, keys
from support.waiting import WAIT_SECONDS, fail, succeed
from support.wire import RANK_DESC, hear, say

from kvxferd import _native
from kvxferd._core.address import Address
from kvxferd._daemon.config.file import ConfigError, load_config
from kvxferd._memory import sealed_memfd


def test_the_socket_gets_its_mode_and_group(cluster):
    mine = {os.getegid(), *os.getgroups()}
    groups = [group for group in grp.getgrall() if os.geteuid() == 0 or group.gr_gid in mine]
    group = max(groups, key=lambda group: group.gr_gid != os.getegid())
    for settings, expected in [
        ({}, (0o660, os.getegid())),
        ({"socket_mode": "0600", "socket_group": group.gr_name}, (0o600, group.gr_gid)),
        ({"socket_mode": 666, "socket_group": group.gr_gid}, (0o666, group.gr_gid)),
    ]:
        status = os.stat(cluster.daemon(**settings).socket)
        assert (stat.S_IMODE(status.st_mode), status.st_gid) == expected
    assert "no group no-such-group" in refused_start(cluster.folder, socket_group="no-such-group")


@pytest.mark.parametrize("mode", ["rw-rw----", "0680", "4660", str(0o660)])
def test_a_mode_is_octal(tmp_path, mode):
    (tmp_path / "x.yaml").write_text(f"socket_mode: {mode}")
    with pytest.raises(ConfigError, match="give an octal mode such as 0660"):
        load_config(tmp_path / "x.yaml")


class Neighbour:
    """An engine that speaks to the daemon without our client's checks. It has 8 blocks."""

    def __init__(self, daemon, cleanup):
        self.socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.settimeout(WAIT_SECONDS)
        self.socket.connect(daemon.socket)
        who = {"model": RANK_DESC["model"], "name": "neighbour", "rank": RANK_DESC["rank"]}
        attach = {"versions": [3], "signals": "client", "queue_key": None, **who}
        self.ask([_native.CONTROL_TABLE_BYTES], type="attach", **attach)
        sizes = [4 * 4096, _native.DEVICE_PROGRESS_BYTES]
        assert self.ask(sizes, type="map", party=RANK_DESC | who, blocks=8) == {"type": "mapped"}

    def ask(self, sizes, **message):
        """Also checks that the answer brings no descriptor."""
        fds, body = [sealed_memfd("test", size) for size in sizes], json.dumps(message).encode()
        socket.send_fds(self.socket, [struct.pack("<I", len(body)) + body], fds)
        for fd in fds:
            os.close(fd)
        answer, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 4)
        assert descriptors == []
        return json.loads(answer[4:])


def test_an_engines_handles_steps_and_blocks_mean_only_its_own(cluster, cleanup):
    daemon = cluster.daemon(transport="tcp")
    prefill, decode = cluster.worker(daemon), cluster.worker(daemon, name="decode")
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", daemon)
    daemon.await_metric("open_transfers", 2)

    neighbour, numbers = (
        Neighbour(daemon, cleanup),
        [out._state.handle, into._state.handle, *range(1, 20)],
    )
    say(neighbour.socket, type="stepbegin", step=1, reaches=[[n, TOKENS] for n in numbers])
    say(neighbour.socket, type="stepend", step=1)
    for handle in numbers:
        say(neighbour.socket, type="extend", handle=handle, blocks=[1])
        say(neighbour.socket, type="restart", handle=handle, ticket=99)
        failure = {"reason": "cancelled", "detail": ""}
        say(neighbour.socket, type="cancel", handle=handle, failure=failure)
    assert neighbour.ask([0], type="ping") == {"type": "pong"}

    call = {"handle": 1, "cell": 0, "request": "x", "tokens": 2, "tag": None, "timeout": None}
    say(neighbour.socket, type="send", blocks=[BLOCKS - 1], written=2, **call)
    assert hear(neighbour.socket)["type"] == "refused"
    neighbour = Neighbour(daemon, cleanup)
    say(neighbour.socket, type="receive", blocks=[8], have=0, sources=[daemon.address], **call)
    assert hear(neighbour.socket)["type"] == "refused"

    decode.assert_holds()
    prefill.compute("r", SOURCE)
    succeed(out, into)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_another_models_engine_gets_neither_requests_nor_prefixes(cluster):
    daemon = cluster.daemon(pool={"host_bytes": "1MiB"})
    prefill, other = cluster.worker(daemon), cluster.worker(daemon, model="test/other")
    succeed(prefill.keep("r"))
    out = prefill.offer("r")
    fail("timeout", other.fetch("r", daemon, timeout=0.2))
    fail("evicted", other.recall("r"))
    assert (other.hits("r"), prefill.hits("r")) == (0, len(SOURCE))
    other.assert_holds()
    succeed(cluster.worker(daemon, name="decode").fetch("r", daemon), out)


def test_an_engine_cannot_have_anothers_signal_queue(cluster):
    daemon = cluster.daemon()
    cluster.worker(daemon)
    key = int(logged(daemon, "rank attached")[0]["queue_key"], 16)
    assert sysv_ipc.MessageQueue(key).mode & 0o777 == 0o600
    with pytest.raises(ValueError, match="collides"):
        cluster.worker(daemon, name="other", signals="external", queue_key=key)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_is_lent_no_pool(cluster, cleanup):
    daemon, hello = cluster.daemon(), {"type": "hello", "versions": [3], "checksums": True}
    remote = cleanup.enter_context(socket.create_connection(Address.parse(daemon.address)))
    say(remote, **hello)
    name, local = hear(remote)["local_socket"], cleanup.enter_context(socket.socket(socket.AF_UNIX))
    os.seteuid(65534)
    try:
        local.connect(f"\0kvxferd-peer-{name}")
    finally:
        os.seteuid(0)
    say(local, **hello)
    assert "different users" in hear(local)["detail"]


def test_no_file_holds_kv_or_what_would_fetch_it(cluster, tmp_path):
    files, tag, log = new_files("secret"), os.urandom(24), {"format": "json", "level": "debug"}
    pool = {"host_bytes": "1MiB"}
    daemon = guarded(cluster, files, transport="tcp", data_threads=1, log=log, pool=pool)
    prefill, decode = cluster.worker(daemon), cluster.worker(daemon, name="decode")
    command = [sys.executable, "-m", "kvxferd", "trace", "--socket", daemon.socket, "--seconds=60"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, umask=0o022) as tracing:
        tracing.stderr.readline()
        succeed(prefill.offer("r", tag=tag), decode.fetch("r", daemon, tag=tag), prefill.keep("r"))
        succeed(decode.recall("r"))
        fail("mismatch", prefill.offer("r", tag=tag), decode.fetch("r", daemon, tag=b"other"))
        tracing.send_signal(signal.SIGINT)

    traces = sorted(tmp_path.iterdir())
    assert [stat.S_IMODE(path.stat().st_mode) for path in traces] == [0o600] * 2
    assert b'"send 0"' in traces[0].read_bytes()
    written = b"".join(path.read_bytes() for path in (*traces, daemon.log_path))
    written += daemon.get("/metrics")[1].encode()
    kv = [prefill.view(*plane)[SOURCE[0]].tobytes() for plane in prefill.planes()]
    for private in (*kv, tag, keys("r")[0], files["secret_file"]):
        start = private[:12]
        for form in (
            start,
            start.hex().encode(),
            base64.b64encode(start),
            repr(start)[2:-1].encode(),
        ):
            assert form not in written

    opened = {os.readlink(fd) for fd in daemon.proc("fd").iterdir() if fd.exists()}
    on_disk = {path for path in opened if os.path.isfile(path)}
    assert on_disk == {str(daemon.log_path), f"{daemon.socket}.lock"}
    shared = [row for row in map(str.split, daemon.proc("maps").open()) if row[1] == "rw-s"]
    assert shared
    assert all(row[5].startswith("/memfd:") for row in shared)
