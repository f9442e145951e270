"""No log or file holds up the daemon's event loop, and none of its tasks or threads dies unseen."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import yaml
from support.cluster import Daemon
from support.credentials import logged
from support.waiting import WAIT_SECONDS, eventually, fail, succeed

from kvxferd._cli.launch import die_with_parent

# Each of these failures logs 3 KB, so they overflow a pipe and the daemon's own 8 MiB.
FLOOD = 3000


class Piped(Daemon):
    """Its stderr is a pipe that is read up to the `ready` line, and then only on request."""

    blocking = True

    def start(self):
        self._config_path.write_text(yaml.safe_dump(self._config))
        command = [sys.executable, "-m", "kvxferd", "serve", "--config", self._config_path]
        reading, writing = os.pipe()
        os.set_blocking(writing, self.blocking)
        options = {"cwd": self._config_path.parent, "preexec_fn": die_with_parent}
        self.process = subprocess.Popen(command, stderr=writing, **options)
        os.close(writing)
        self.pipe = os.fdopen(reading)
        ready = next(line for line in map(json.loads, self.pipe) if line["message"] == "ready")
        self.address, self.metrics_address = ready["listen"], ready["metrics"]


@pytest.fixture
def piped(cluster, cleanup, request, monkeypatch):
    monkeypatch.setattr(Piped, "blocking", getattr(request, "param", True))
    daemon = cleanup.enter_context(Piped(cluster.folder, "piped"))
    cleanup.callback(daemon.pipe.close)
    return daemon


def fail_loudly(cluster, daemon, count):
    rank = cluster.worker(daemon)
    call = {"blocks": [0], "tokens": 1, "timeout": 0.001}
    fail("timeout", *[rank.send(f"{n}" + "\x01" * 500, **call) for n in range(count)])
    daemon.await_metric("transfers_total", count, reason="timeout")
    return rank


def serves(cluster, daemon, rank):
    succeed(rank.offer("r"), cluster.worker(daemon, name="decode").fetch("r", daemon))
    return daemon.get("/healthz")[0] == 200


@pytest.mark.parametrize("piped", [True, False], ids=["blocking", "O_NONBLOCK"], indirect=True)
def test_lines_that_nobody_reads_are_dropped_and_counted(cluster, piped):
    rank = fail_loudly(cluster, piped, FLOOD)
    dropped = piped.metric("log_dropped_lines_total")
    assert 0 < dropped < FLOOD
    assert serves(cluster, piped, rank)
    dropped, failures = piped.metric("log_dropped_lines_total"), 0
    for line in map(json.loads, piped.pipe):
        failures += line["message"] == "send failed"
        if "lines" in line:
            break
    assert (line["message"], line["lines"]) == (
        "dropped log lines that stderr did not take",
        dropped,
    )
    assert FLOOD - dropped <= failures < FLOOD


def test_it_exits_although_nobody_reads(cluster, piped):
    fail_loudly(cluster, piped, 100)
    piped.process.terminate()
    assert piped.process.wait(WAIT_SECONDS) == 0


def test_a_reader_that_is_behind_gets_every_line_before_the_exit(cluster, piped):
    fail_loudly(cluster, piped, 300)
    piped.process.terminate()
    said = [json.loads(line)["message"] for line in piped.pipe]
    assert (said.count("send failed"), said[-1]) == (300, "stopped")


def test_it_outlives_its_reader(cluster, piped):
    piped.pipe.close()
    rank = fail_loudly(cluster, piped, 10)
    assert serves(cluster, piped, rank)
    eventually(lambda: piped.metric("log_dropped_lines_total") >= 10)
    piped.process.terminate()
    assert piped.process.wait(WAIT_SECONDS) == 0


@contextlib.contextmanager
def patched(cluster, monkeypatch, code):
    """Daemons that start inside run this code first."""
    (cluster.folder / "sitecustomize.py").write_text(code)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(cluster.folder), os.pathsep)
        yield


# As on a volume that hangs: while the file `hang` exists, no file of the daemon's opens.
HANGING_VOLUME = """
import os, sys, time

def hang(event, arguments):
    if event == "open" and any(end in str(arguments[0]) for end in (".yaml", "secret", ".queues")):
        while os.path.exists("hang"):
            os.makedirs("hung", exist_ok=True)
            time.sleep(0.01)

sys.addaudithook(hang)
"""


@pytest.mark.parametrize("file", ["config", "credentials", "queues"])
def test_a_file_that_hangs_holds_up_neither_transfers_nor_the_exit(cluster, monkeypatch, file):
    (cluster.folder / "secret").touch(0o600)
    (cluster.folder / "secret").write_text("a" * 32)
    with patched(cluster, monkeypatch, HANGING_VOLUME):
        daemon = cluster.daemon(auth={"secret_file": "secret"} if file == "credentials" else {})
    (cluster.folder / "hang").touch()
    if file == "config":
        daemon.process.send_signal(signal.SIGHUP)
    if file != "queues":
        eventually((cluster.folder / "hung").exists)
    assert serves(cluster, daemon, cluster.worker(daemon))
    daemon.process.terminate()
    assert daemon.process.wait(WAIT_SECONDS) == 0


def test_a_signal_during_a_slow_reload_is_not_lost(cluster, monkeypatch):
    with patched(cluster, monkeypatch, HANGING_VOLUME):
        daemon = cluster.daemon()
    (cluster.folder / "hang").touch()
    daemon.process.send_signal(signal.SIGHUP)
    eventually((cluster.folder / "hung").exists)
    daemon.process.send_signal(signal.SIGHUP)
    (cluster.folder / "hang").unlink()
    logged(daemon, "reloaded the config", times=2)


@pytest.mark.parametrize(
    ("module", "victim"),
    [
        ("runtime.watchdog", "Watchdog._check"),
        ("clients.connections", "ClientPort.adopt"),
        ("config.source", "ConfigSource.load_again"),
        ("peers.auth.credentials", "Credentials.tick"),
    ],
)
def test_a_fault_in_a_task_or_thread_ends_the_daemon(cluster, cleanup, monkeypatch, module, victim):
    code = f"""
import os
import kvxferd._daemon.{module} as module
sound = module.{victim}
module.{victim} = lambda *a, **k: 1 / 0 if os.path.exists("fault") else sound(*a, **k)
"""
    (cluster.folder / "secret").touch(0o600)
    (cluster.folder / "secret").write_text("a" * 32)
    with patched(cluster, monkeypatch, code):
        daemon = cleanup.enter_context(Daemon(cluster.folder, "d", auth={"secret_file": "secret"}))
    (cluster.folder / "fault").touch()
    daemon.process.send_signal(signal.SIGHUP)
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect_ex(daemon.socket)
        assert daemon.process.wait(WAIT_SECONDS) == 1
    assert "ZeroDivisionError" in daemon.log_path.read_text()
