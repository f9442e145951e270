"""Processes that die or freeze, and links that break or damage bytes."""

import os
import signal
import socket
import time

import pytest
from support.faults import start_halfway
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import LIMIT, SETTLE, awaits, fail, succeed

WHOLE = ("r", TARGET, 0, TOKENS)


def test_a_killed_receiving_engine_releases_the_sender_despite_its_forked_child(cluster, doomed):
    near, far = cluster.daemon(), cluster.daemon()
    prefill, engine = cluster.worker(near), doomed(far)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    engine.call("receive", "r", near.address)
    child = engine.call("fork")
    try:
        engine.process.kill()
        fail("engine_lost", out)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_forked_child_that_closes_leaves_its_parents_transfers_alone(cluster, doomed):
    near, far = cluster.daemon(), cluster.daemon()
    engine = doomed(far)
    engine.call("receive", "r", near.address)
    engine.call("close_in_a_child")
    succeed(cluster.worker(near).offer("r"))


@pytest.mark.parametrize("victim", ["near", "far"])
def test_a_frozen_daemon_is_given_up_on_by_its_engine_and_its_peer(cluster, transport, victim):
    near, far, prefill, decode = cluster.pair(transport=transport, stall_timeout_seconds=LIMIT)
    out, into, step = start_halfway(prefill, decode)
    daemon, mine, theirs = (near, out, into) if victim == "near" else (far, into, out)
    daemon.await_metric("bytes_total", TOKENS * 512)  # so it does not stop within a write
    with daemon.frozen():
        prefill.write("open", SOURCE)
        step.__exit__(None, None, None)
        fail("daemon_lost", mine, naming="not answered")
        fail("stalled", theirs)
        decode.reset()
    daemon.await_metric("open_transfers", 0)
    time.sleep(SETTLE)
    decode.assert_holds()
    succeed(prefill.offer("r"), decode.fetch("r", prefill))


def test_no_call_waits_for_a_frozen_daemon(cluster):
    near = cluster.daemon()
    prefill = cluster.worker(near, blocks=2048, shape={"kv_heads": 1, "head_dim": 1, "layers": 64})
    table = list(range(2048))
    with near.frozen():  # enough to fill the socket and the signal queue many times over
        outs = [prefill.send(f"r{i}", blocks=table, tokens=99, slot=i) for i in range(300)]
        with prefill.step([(i, 0, 99) for i in range(300)]) as step:
            for layer in range(64):
                step.layer_written(layer)
        fail("timeout", prefill.offer("hard limit", timeout=0.1))
        outs[0].cancel()
        assert outs[0].done()
    decode = cluster.worker(cluster.daemon(), shape=prefill.shape)
    succeed(decode.fetch("r299", prefill, tokens=99), outs[299])


def test_a_peer_that_stops_reading_delays_only_itself(cluster, transport):
    options = {"blocks": 256, "shape": {"kv_heads": 8, "head_dim": 128}}
    settings = {"transport": transport, "data_threads": 1, "heartbeat_timeout_seconds": 30}
    near, stuck, prefill, victim = cluster.pair(options, **settings)
    healthy = cluster.worker(cluster.daemon(transport=transport), **options)
    succeed(prefill.offer("warm"), victim.fetch("warm", prefill))
    table = list(range(256))
    out = prefill.send("big", blocks=table, tokens=4096, slot=0)
    into = victim.fetch("big", prefill, table, 4096)
    awaits(near, ("send", "engine", 0))
    with stuck.frozen():
        prefill.compute("big", table, 0, 4096)
        for round in range(20):
            small = prefill.send(f"r{round}", blocks=table, tokens=TOKENS)
            succeed(healthy.fetch(f"r{round}", prefill), small)
        assert not out.done()
    succeed(into, out)
    victim.assert_holds(("big", table, 0, 4096))


def test_a_source_that_is_not_there_is_named(cluster):
    decode = cluster.worker(cluster.daemon(stall_timeout_seconds=LIMIT))
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        for sock, cause in ((closed, "refused"), (mute, "no answer")):
            address = f"127.0.0.1:{sock.getsockname()[1]}"
            into = decode.fetch("r", address)
            fail("unreachable", into, naming=address)
            fail("unreachable", into, naming=cause)
