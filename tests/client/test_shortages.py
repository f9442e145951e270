"""An attach that runs out of descriptors, threads or memory at any point leaves nothing behind."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.kv import SHAPE
from support.large import LAYOUT
from support.staged import HALF
from support.waiting import eventually, succeed

import kvxferd
from kvxferd._cli.child import Child


def holdings(pid):
    """Descriptors, shared memories and native threads."""
    proc = Path(f"/proc/{pid}")
    try:
        names = [file.read_text() for file in proc.glob("task/*/comm")]
    except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
        return None
    return (
        len(os.listdir(proc / "fd")),
        (proc / "maps").read_text().count("memfd:kvxferd-"),
        sorted(name for name in names if name.startswith("kvxferd-")),
    )


def attach(daemon, staged, blocks=4):
    """Returns the refusal, if there is one."""
    try:
        with kvxferd.connect(daemon.socket, model="m", rank=kvxferd.Rank(dp_size=2)) as engine:
            if staged:
                register(engine)
            else:
                engine.allocate(LAYOUT, blocks)
    except kvxferd.DaemonError as error:
        return str(error)
    return None


def register(engine):
    planes = np.zeros((4, 2, 4, 16, 4, 32), np.float16)
    layout = kvxferd.Layout.attention(**SHAPE, **HALF)
    engine.register(layout, [{"k": k, "v": v} for k, v in planes])


def idle_daemon(cluster):
    daemon = cluster.daemon(staging={"ring_bytes": "64KiB", "shared_bytes": "1MiB"})
    daemon.threads("kvxferd-unmap")
    daemon.threads("kvxferd-data", 2)
    return daemon, holdings(daemon.process.pid)


def assert_serves(cluster, daemon):
    succeed(cluster.worker(daemon).offer("r"), cluster.worker(daemon, name="d").fetch("r", daemon))
    cluster.close_workers()


@pytest.fixture(scope="module")
def preloaded(tmp_path_factory):
    library = tmp_path_factory.mktemp("threads") / "short_of_threads.so"
    source = Path(__file__).parents[1] / "support/short_of_threads.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library), "THREADS_LEFT": str(library.with_name("left"))}


@pytest.fixture
def threads_left(preloaded):
    """No limit of the kernel's binds root, so a library makes pthread_create fail."""
    yield (file := Path(preloaded["THREADS_LEFT"]))
    file.unlink(missing_ok=True)


@pytest.mark.parametrize("staged", [False, True])
def test_a_daemon_out_of_descriptors(cluster, staged):
    daemon, before = idle_daemon(cluster)
    pid, refusals = daemon.process.pid, []
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    free = sorted(set(range(1000)) - {int(fd) for fd in os.listdir(daemon.proc("fd"))})
    for last in free[:9]:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (last + 1, limits[1]))
        if refusal := attach(daemon, staged):
            assert f"its limit is {last + 1}" in refusal
        refusals.append(refusal)
        eventually(lambda: holdings(pid) == before)
    assert refusals[0]
    assert not refusals[-1]
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert_serves(cluster, daemon)


def test_a_reload_without_a_thread_keeps_the_config(cluster, preloaded, threads_left, monkeypatch):
    for name, value in preloaded.items():
        monkeypatch.setenv(name, value)
    daemon = cluster.daemon()
    threads_left.write_text("0")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: any(line["message"] == "kept the running config" for line in daemon.log()))
    threads_left.unlink()
    assert_serves(cluster, daemon)


def test_a_daemon_out_of_threads(cluster, preloaded, threads_left, monkeypatch):
    for name, value in preloaded.items():
        monkeypatch.setenv(name, value)
    daemon, before = idle_daemon(cluster)
    for left, thread in enumerate(["kvxferd-queue", "kvxferd-rank", None, None]):
        threads_left.write_text(str(left))
        refusal = attach(daemon, staged=True)
        assert f"cannot start the thread {thread}" in refusal if thread else not refusal
        eventually(lambda: holdings(daemon.process.pid) == before)
    threads_left.unlink()
    assert_serves(cluster, daemon)


def test_a_daemon_out_of_address_space(cluster):
    daemon, before = idle_daemon(cluster)
    pid = daemon.process.pid
    used = int(daemon.proc("statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.prlimit(pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (used + (48 << 20), limits[1]))
    assert "Cannot allocate memory" in attach(daemon, staged=False, blocks=64)
    eventually(lambda: holdings(pid) == before)
    resource.prlimit(pid, resource.RLIMIT_AS, limits)
    assert_serves(cluster, daemon)


class Registering:
    def __init__(self, socket):
        self._engine = kvxferd.connect(socket, model="m")

    def register(self):
        try:
            register(self._engine)
        except OSError as error:
            return str(error)
        return None


def test_an_engine_out_of_threads_keeps_no_device_copier_and_can_register_later(
    cluster, preloaded, threads_left, cleanup
):
    daemon = cluster.daemon(staging={"ring_bytes": "64KiB"})
    engine = cleanup.enter_context(Child(f"{__name__}:Registering", daemon.socket, env=preloaded))
    engine.result()
    before = holdings(engine.process.pid)
    for left, thread in enumerate(["kvxferd-gather", "kvxferd-scatter"]):
        threads_left.write_text(str(left))
        assert f"cannot start the thread {thread}" in engine.call("register")
        eventually(lambda: holdings(engine.process.pid) == before)
    threads_left.unlink()
    assert engine.call("register") is None
