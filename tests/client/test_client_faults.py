"""Faults inside the engine's process: its thread, its limits, a fork, and a daemon that is late."""

import gc
import os
import resource
import signal
import threading
import time
import tracemalloc
from concurrent import futures

import pytest
from support.kv import SOURCE, TARGET, TOKENS, keys
from support.waiting import SETTLE, WAIT_SECONDS, eventually, fail, succeed

import kvxferd
from kvxferd import _native
from kvxferd._client import prefix
from kvxferd._client.session import Session

WHOLE = ("r", TARGET, 0, TOKENS)
LOOKUP_SECONDS = prefix._LOOKUP_SECONDS  # as it is without `patient_lookups`
LAYOUT = kvxferd.Layout.attention(layers=1, kv_heads=1, head_dim=1)


@pytest.fixture(scope="module")
def transport():
    return "tcp"


@pytest.fixture(scope="module")
def daemon_settings():
    return {"pool": {"host_bytes": 8 << 20}}


def raise_once(monkeypatch, owner, name, error, when=lambda *_: True):
    real, raised = getattr(owner, name), threading.Event()

    def call(*arguments):
        if not raised.is_set() and when(*arguments):
            raised.set()
            raise error
        return real(*arguments)

    monkeypatch.setattr(owner, name, call)
    return raised


def await_attached(rank):
    eventually(lambda: not rank.send("probe", blocks=[], tokens=0, timeout=SETTLE).wait(0.05))


@pytest.mark.parametrize("method", ["on_message", "on_tick"])
def test_after_an_exception_in_its_thread_it_fails_what_is_open_and_attaches_again(
    prefill, decode, monkeypatch, caplog, method
):
    waiting, session = prefill.offer("waiting"), prefill.engine._session
    raise_once(monkeypatch, Session, method, MemoryError("no room"), lambda s, _: s is session)
    prefill.lookup(keys("any"))
    fail("daemon_lost", waiting, naming="MemoryError: no room")
    await_attached(prefill)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(WHOLE)
    assert "no room" in caplog.text


def test_it_keeps_trying_when_attaching_again_cannot_start_a_thread(cluster, queue, monkeypatch):
    near, _, _, decode = cluster.pair()
    prefill = cluster.worker(near, name="keyed", signals="external", queue_key=queue.key)
    raised = raise_once(monkeypatch, _native, "QueueGuard", RuntimeError("can't start new thread"))
    near.kill()
    near.start()
    assert raised.wait(WAIT_SECONDS)
    await_attached(prefill)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))


def test_a_connect_that_cannot_start_its_thread_leaves_nothing_behind(nodes, monkeypatch):
    gc.collect()
    before = set(os.listdir("/proc/self/fd"))
    raise_once(monkeypatch, threading.Thread, "start", RuntimeError("can't start new thread"))
    with pytest.raises(RuntimeError, match="new thread") as kept:
        kvxferd.connect(nodes.near.socket, model=nodes.model)
    nodes.near.await_metric("ranks", 0)
    opened = {f"/proc/self/fd/{fd}" for fd in set(os.listdir("/proc/self/fd")) - before}
    assert not [path for path in opened if os.path.exists(path)], kept


def test_an_allocate_that_runs_out_of_descriptors_can_be_repeated(nodes, monkeypatch):
    with kvxferd.connect(nodes.near.socket, model=nodes.model) as engine:
        raise_once(monkeypatch, os, "dup", OSError(24, "Too many open files"))
        with pytest.raises(OSError, match="open files"):
            engine.allocate(LAYOUT, 4)
        engine.allocate(LAYOUT, 4)
        into = engine.receive("r", source=engine.address, blocks=[0], tokens=1, have=1)
        succeed(into)


def test_a_daemon_out_of_descriptors_names_the_limit_and_the_fix(cluster):
    daemon = cluster.daemon()
    pid, taken = daemon.process.pid, {int(fd) for fd in os.listdir(daemon.proc("fd"))}
    limit = min(set(range(1000)) - taken) + 1  # room for the connection alone
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, before[1]))
    with pytest.raises(kvxferd.DaemonError, match=f"its limit is {limit}; raise .* LimitNOFILE"):
        kvxferd.connect(daemon.socket, model="m")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, before)
    cluster.worker(daemon)
    eventually(lambda: f"its limit is {limit}" in daemon.log_path.read_text())


def test_under_the_default_deadline_lookups_hit_again_after_a_pause(nodes, prefill, monkeypatch):
    """A miss is always allowed, so it asks until it hits."""
    monkeypatch.setattr(prefix, "_LOOKUP_SECONDS", LOOKUP_SECONDS)
    succeed(prefill.keep("r"))
    eventually(lambda: prefill.hits("r") == len(SOURCE))
    with nodes.near.frozen():
        assert prefill.hits("r") == 0
    # The late answer is not taken for that of a later lookup.
    assert prefill.hits("absent") == 0
    eventually(lambda: prefill.hits("r") == len(SOURCE))


def status_of_child(work):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(WAIT_SECONDS)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_call_hangs_in_a_child_that_was_forked_while_the_client_was_busy(prefill, decode):
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)

    def in_the_child():
        out.cancel()
        out.withdraw()
        out.restart()
        assert not out.done()
        assert prefill.finished() == []
        assert prefill.lookup(keys("r")) == 0
        fail("daemon_lost", prefill.send("new", blocks=[0], tokens=1))
        with pytest.raises(RuntimeError, match="forked child"):
            out.wait()
        prefill.close()

    with prefill.engine._session.lock:  # as its thread does whenever it wakes
        assert status_of_child(in_the_child) == 0
    prefill.compute("r", SOURCE)
    succeed(decode.fetch("r", prefill), out)
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize("stale_socket", [False, True])
def test_connect_waits_for_a_daemon_that_starts_later(cluster, stale_socket):
    daemon = cluster.daemon()
    daemon.kill() if stale_socket else daemon.stop()
    with futures.ThreadPoolExecutor() as threads:
        worker = threads.submit(cluster.worker, daemon, wait_seconds=3 * WAIT_SECONDS)
        time.sleep(SETTLE)
        assert not worker.done()
        daemon.start()
        assert worker.result().address == daemon.address


def test_connect_says_how_long_it_waited(tmp_path):
    with pytest.raises(kvxferd.DaemonError, match=r"no kvxferd daemon .* \(waited 0.2 s\)"):
        kvxferd.connect(tmp_path / "none", model="m", wait_seconds=0.2)


def test_a_refusal_does_not_wait(nodes, prefill):
    with pytest.raises(ValueError, match="is taken"):
        kvxferd.connect(nodes.near.socket, model=nodes.model, wait_seconds=1000)


@pytest.mark.parametrize("kind", ["send", "save"])
def test_an_ended_transfer_that_nobody_collects_holds_next_to_nothing(nodes, kind):
    blocks, count = 2048, 100
    with kvxferd.connect(nodes.near.socket, model=nodes.model) as engine:
        engine.allocate(LAYOUT, 2 * blocks)
        names = keys("r", blocks)
        tracemalloc.start()
        for number in range(count):
            table = range(blocks, 2 * blocks)
            if kind == "send":
                transfer = engine.send(str(number), blocks=table, tokens=16 * blocks, slot=0)
            else:
                transfer = engine.save(names, blocks=table, slot=0)
            transfer.cancel()
        engine.lookup(names[:1])  # all is sent by its answer
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(engine.finished()) == count
    assert kept / count < 2048


@pytest.mark.parametrize(("first_block", "cancelled"), [(0, False), (100, True)])
def test_a_restart_of_a_long_ended_send_cancels_the_saves_that_may_be_its_own(
    nodes, first_block, cancelled
):
    with kvxferd.connect(nodes.near.socket, model=nodes.model) as engine:
        engine.allocate(LAYOUT, 300)
        out = engine.send("r", blocks=range(200), tokens=3200, slot=0)
        out.cancel()
        table = [100] if cancelled else [250]
        save = engine.save([b"key"], blocks=table, first_block=first_block, slot=0)
        out.restart()
        assert save.done() == cancelled
