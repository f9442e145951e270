"""The unit, and the daemon's side of systemd's notifications on a real socket."""

import contextlib
import ctypes
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time

import pytest
from support.credentials import Volume, new_files
from support.kv import TARGET, TOKENS
from support.waiting import WAIT_SECONDS, eventually, succeed
from support.wrapper import python_behind

from deploy.programs import ROOT, run
from deploy.unit import SETTINGS, UNIT, allowed_calls
from kvxferd._cli.operator.status import fetch_overview

WATCHDOG_SECONDS = 0.4


def test_systemd_finds_nothing_wrong_with_the_unit_and_little_exposed(tmp_path):
    unit, program = tmp_path / "kvxferd.service", SETTINGS["ExecStart"].split()[0]
    unit.write_text(UNIT.replace(program, sys.executable))
    verified = run("systemd-analyze", "verify", unit)
    assert verified.stdout + verified.stderr == ""
    report = run("systemd-analyze", "security", "--offline=true", unit).stdout
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 2.5
    assert {SETTINGS[key] for key in ("PrivateIPC", "RemoveIPC", "DynamicUser")} == {"no"}


@pytest.fixture(scope="module")
def sandbox():
    allowed = allowed_calls(), SETTINGS["RestrictAddressFamilies"].split()
    return [sys.executable, str(ROOT / "tests/deploy/sandbox.py"), *map(",".join, allowed)]


@pytest.mark.parametrize("deed", ["mmap.mmap(-1, 4096, prot=7)", "socket.socket(socket.AF_PACKET)"])
def test_the_sandbox_kills_for_what_the_unit_forbids(sandbox, deed, tmp_path):
    command = [*sandbox, sys.executable, "-Sc", f"import mmap, socket; {deed}"]
    assert subprocess.run(command, cwd=tmp_path).returncode == -signal.SIGSYS


@pytest.mark.parametrize("method", ["none", "tls"])
def test_the_daemon_needs_nothing_that_the_unit_forbids(cluster, tmp_path, sandbox, method):
    affinity = {"numa_node": 0} if os.path.exists("/sys/devices/system/node/node0") else {}
    settings = {"socket_group": str(os.getgid()), "pool": {"host_bytes": "4MiB"}}
    if method == "tls":
        settings |= {"auth": Volume(cluster.folder, new_files(method)).auth, "transport": "tcp"}
    with python_behind(tmp_path, *sandbox):
        near, _, prefill, decode = cluster.pair(affinity=affinity, **settings)
    assert "Seccomp:\t2" in near.proc("status").read_text()
    succeed(prefill.offer("r"), decode.fetch("r", prefill), prefill.keep("kept", [40]))
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def daemon_with(cluster, variables):
    """Its launcher keeps our own environment from it."""
    with python_behind(cluster.folder, "env", *map("=".join, variables.items())):
        return cluster.daemon()


class Manager:
    """systemd's end of the socket. It takes datagrams from the main process only."""

    def __init__(self, cluster, stack, name, **variables):
        self._socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(name.replace("@", "\0"))
        self._socket.settimeout(WAIT_SECONDS)
        period = str(int(WATCHDOG_SECONDS * 1e6))
        variables = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": period, **variables}
        self.daemon = daemon_with(cluster, variables)

    def hear(self):
        data, ((_, _, sender),), _, _ = self._socket.recvmsg(4096, 64)
        assert int.from_bytes(sender[:4], sys.byteorder) == self.daemon.process.pid
        return dict(line.split("=", 1) for line in data.decode().splitlines())

    def next_state(self):
        while "WATCHDOG" in (said := self.hear()):
            pass
        return said

    def fed(self):
        """How often since the last call."""
        count = 0
        self._socket.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                count += "WATCHDOG" in self.hear()
        self._socket.settimeout(WAIT_SECONDS)
        return count


@pytest.fixture
def manager(cluster, cleanup):
    return Manager(cluster, cleanup, str(cluster.folder / "notify"))


def test_it_tells_of_its_start_each_reload_and_its_stop(manager):
    daemon = manager.daemon
    assert manager.hear() == {"READY": "1", "STATUS": "serving"}
    assert daemon.get("/readyz")[0] == 200
    assert manager.hear() == {"WATCHDOG": "1"}
    for text, status in ((None, "serving"), ("lisen: 1", "did you mean listen?")):
        if text:
            (daemon.log_path.with_suffix(".yaml")).write_text(text)
        manager.fed()
        before = time.monotonic_ns() // 1000
        daemon.process.send_signal(signal.SIGHUP)
        reloading, ready = manager.next_state(), manager.next_state()
        assert reloading["RELOADING"] == ready["READY"] == "1"
        assert before <= int(reloading["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
        assert status in ready["STATUS"]
    daemon.process.terminate()
    assert manager.next_state()["STOPPING"] == "1"


def test_an_abstract_socket_works_and_another_processs_watchdog_is_left_alone(cluster, cleanup):
    manager = Manager(cluster, cleanup, f"@{secrets.token_hex(8)}", WATCHDOG_PID="1")
    assert manager.hear()["READY"] == "1"
    time.sleep(WATCHDOG_SECONDS)
    assert manager.fed() == 0


def test_a_socket_that_is_gone_is_logged_once_and_stops_nothing(cluster):
    variables = {"NOTIFY_SOCKET": str(cluster.folder / "absent"), "WATCHDOG_USEC": "1000"}
    daemon = daemon_with(cluster, variables)
    succeed(cluster.worker(daemon).offer("r"), cluster.worker(daemon, name="b").fetch("r", daemon))
    assert daemon.log_path.read_text().count("cannot notify") == 1


@contextlib.contextmanager
def stopped_thread(daemon, name):
    seize, interrupt, go_on, detach, any_child = 0x4206, 0x4207, 7, 17, 0x40000000
    thread = daemon.threads(name)[0]
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(seize, thread, None, None):
        pytest.skip("this kernel refuses ptrace")
    try:
        while True:
            ptrace(interrupt, thread, None, None)
            os.waitpid(thread, any_child)
            # Outside a system call it may hold a lock, which would stop the event loop too.
            if not daemon.proc(f"task/{thread}/syscall").read_text().startswith("-1"):
                break
            ptrace(go_on, thread, None, None)
        yield
    finally:
        ptrace(detach, thread, None, None)


def test_a_stopped_thread_stops_the_watchdog_until_it_runs_again(cluster, manager):
    daemon = manager.daemon
    cluster.worker(daemon)
    eventually(manager.fed)
    with stopped_thread(daemon, "kvxferd-data"):
        with stopped_thread(daemon, "kvxferd-rank"):
            daemon.await_metric("wedged_threads", 2)
        daemon.await_metric("wedged_threads", 1)
        manager.fed()
        assert daemon.get("/healthz")[0] == daemon.get("/readyz")[0] == 503
        assert fetch_overview(daemon.socket).details.state == "wedged"
        time.sleep(WATCHDOG_SECONDS)
        assert manager.fed() == 0
    eventually(manager.fed)
    assert daemon.get("/healthz")[0] == 200
