"""What is special to shared memory."""

import pytest
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import SETTLE, WAIT_SECONDS, eventually, fail, succeed

WHOLE = ("r", TARGET, 0, TOKENS)


@pytest.mark.parametrize(
    ("source", "receiver", "chosen"),
    [
        ("auto", "auto", "shm"),
        ("tcp", "auto", "tcp"),
        ("auto", "tcp", "tcp"),
        ("shm", "auto", "shm"),
    ],
)
def test_auto_takes_shared_memory_on_one_host(cluster, source, receiver, chosen):
    near, far = cluster.daemon(transport=source), cluster.daemon(transport=receiver)
    succeed(cluster.worker(near).offer("r"), cluster.worker(far).fetch("r", near))
    for daemon in (near, far):
        assert daemon.metric("bytes_total", transport=chosen) == daemon.metric("bytes_total") > 0


@pytest.mark.parametrize(("source", "receiver"), [("tcp", "shm"), ("shm", "tcp")])
def test_a_transport_asked_for_by_name_never_falls_back(cluster, source, receiver):
    near, far = cluster.daemon(transport=source), cluster.daemon(transport=receiver)
    into, out = cluster.worker(far).fetch("r", near), cluster.worker(near).offer("r")
    fail("mismatch", into, out, naming="transport is shm")


def test_a_peer_on_the_same_host_maps_the_pool_read_only(cluster):
    _, far, prefill, decode = cluster.pair()
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    maps = [line for line in far.proc("maps").read_text().splitlines() if "kvxferd-pool" in line]
    assert sorted(line.split()[1] for line in maps) == ["r--s", "rw-s"]


def test_a_restart_fences_a_reader_that_is_still_to_come(cluster):
    """The frames, which point into the sender's pool, are read only after it was overwritten."""
    near, far, prefill, decode = cluster.pair(transport="shm", heartbeat_timeout_seconds=30)
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, 0, TOKENS)]) as step:
        step.layer_written(0)
        assert into.wait_layer(0, WAIT_SECONDS)
        with far.frozen():
            for layer in range(1, 4):
                step.layer_written(layer)
            near.await_metric("bytes_total", TOKENS * 2048, direction="send")
            out.restart()
            prefill.write("another request", SOURCE)
    eventually(lambda: far.metric("stale_frames_total") > 0)
    assert not into.wait(SETTLE)
    decode.assert_holds()
    out.extend(SOURCE)
    prefill.compute("r", SOURCE)
    succeed(into, out)
    decode.assert_holds(WHOLE)
