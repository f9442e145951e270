"""Links that break or damage bytes are resumed; peers that are gone are told from those."""

import random
import resource
import time

import pytest
import sysv_ipc
from support.credentials import guarded, logged, new_files
from support.devices import Cpu
from support.faults import own_queue_keys, start_halfway
from support.fixtures import fixed
from support.kv import SOURCE, TARGET, TOKENS
from support.staged import HALF, TINY_RING
from support.waiting import (
    LIMIT,
    SETTLE,
    WAIT_SECONDS,
    await_heard,
    awaits,
    eventually,
    fail,
    settles,
    succeed,
)

from kvxferd import Rank

WHOLE = ("r", TARGET, 0, TOKENS)
LAYER_BYTES = TOKENS * 512
transport = fixed("tcp")
daemon_settings = fixed(TINY_RING)


@pytest.fixture
def proxy(nodes, proxy_to, prefill, decode):
    """With its link established."""
    proxy = proxy_to(nodes.near)
    succeed(prefill.offer("warm"), decode.fetch("warm", proxy))
    decode.reset()
    return proxy


def lose(proxy, *streams):
    """What these streams carry from now until the cut never arrives."""
    proxy.swallowing = set(streams)

    def cut():
        time.sleep(SETTLE)
        proxy.swallowing = set()
        proxy.cut()

    return cut


def test_only_what_is_missing_is_sent_again(nodes, prefill, decode, proxy):
    sent = nodes.near.growth("bytes_total", direction="send")
    resumed = nodes.far.growth("link_resumptions_total")
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", proxy)
    prefill.write("r", SOURCE)
    with prefill.step([(0, 0, TOKENS)]) as step:
        for layer in (0, 2):
            step.layer_written(layer)
            assert into.wait_layer(layer, WAIT_SECONDS)
        proxy.data_connections_open.clear()
        step.layer_written(1)
        eventually(lambda: sent() == 3 * LAYER_BYTES)
        proxy.cut()
        proxy.data_connections_open.set()
        assert into.wait_layer(1, WAIT_SECONDS)
    succeed(into, out)
    decode.assert_holds(WHOLE)
    assert (sent(), resumed()) == (5 * LAYER_BYTES, 1)


def test_a_want_an_acknowledgement_and_a_failure_each_outlive_a_break(
    nodes, prefill, decode, proxy
):
    cut = lose(proxy, "to_source")
    out, into = prefill.offer("r"), decode.fetch("r", proxy)
    cut()
    succeed(into, out)
    decode.assert_holds(WHOLE)

    for id, stream in (("acknowledged", "to_source"), ("cancelled", "from_source")):
        out = prefill.send(id, blocks=SOURCE, tokens=TOKENS, slot=0)
        into = decode.fetch(id, proxy)
        awaits(nodes.near, ("send", "engine", 0))
        cut = lose(proxy, stream)
        prefill.compute(id, SOURCE) if id == "acknowledged" else out.cancel()
        cut()
        succeed(into, out) if id == "acknowledged" else fail("cancelled", into, out)


def test_a_restart_that_the_receiver_never_saw_starts_everything_again(prefill, decode, proxy):
    out, into, step = start_halfway(prefill, decode, proxy)
    cut = lose(proxy, "data")
    out.restart()
    step.__exit__(None, None, None)
    out.extend(TARGET)
    prefill.compute("r", TARGET)
    cut()
    succeed(into, out)
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize(
    ("stream", "offset"),
    [("data", 18), ("data", 50), ("data", 5000)]
    + [(stream, offset) for stream in ("to_source", "from_source") for offset in (1, 5, 9, 25)],
)
def test_a_flipped_bit_is_fetched_again(nodes, prefill, decode, proxy, stream, offset):
    resumed = nodes.far.growth("link_resumptions_total")
    time.sleep(SETTLE)
    proxy.flip(offset, stream)
    succeed(prefill.offer("r"), decode.fetch("r", proxy))
    decode.assert_holds(WHOLE)
    eventually(lambda: resumed() >= 1)


def test_a_link_that_damages_every_frame_is_given_up(prefill, decode, proxy):
    proxy.flip(100, always=True)
    fail("checksum", prefill.offer("r"), decode.fetch("r", proxy))
    decode.assert_holds()


def test_bytes_that_never_cross_intact_fail_only_their_own_request(nodes, proxy_to):
    shape, proxy = {"head_dim": 1024}, proxy_to(nodes.near)
    prefill, decode = nodes.prefill(shape=shape), nodes.decode(shape=shape)
    bystander = decode.fetch("later", proxy, [20], 16)
    out = prefill.offer("r")
    proxy.spoiled = prefill.view(0, "k")[SOURCE[0], 0, 0, :8].tobytes()
    fail("checksum", decode.fetch("r", proxy), out)
    succeed(prefill.offer("later", [20], 16), bystander)


@pytest.mark.parametrize(("stream", "offset"), [("to_source", 32), ("from_source", 32)])
def test_a_damaged_version_in_a_greeting_is_no_refusal(nodes, proxy_to, stream, offset):
    """The bit turns the 3 of the version into a 2."""
    prefill, decode, proxy = nodes.prefill(), nodes.decode(), proxy_to(nodes.near)
    proxy.flip(offset, stream)
    out, into, step = start_halfway(prefill, decode, proxy)
    settles(lambda: proxy.connections, 1 + 4)
    proxy.cut()
    step.__exit__(None, None, None)
    succeed(out, into)


def test_a_break_at_the_limit_of_descriptors_costs_only_the_link(cluster, proxy_to):
    near, far, prefill, decode = cluster.pair(transport="tcp", heartbeat_timeout_seconds=LIMIT)
    _, into, _ = start_halfway(prefill, decode, proxy := proxy_to(near))
    limits = resource.prlimit(far.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(far.process.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
    proxy.cut()
    fail("peer_lost", into, naming="its limit is 0; raise that")
    fail("unreachable", decode.fetch("new", proxy), naming="its limit is 0; raise that")
    resource.prlimit(far.process.pid, resource.RLIMIT_NOFILE, limits)
    succeed(prefill.offer("r"), decode.fetch("r", proxy))


def test_a_source_at_the_limit_of_descriptors_names_it(cluster):
    near, _, prefill, decode = cluster.pair(transport="shm")
    for _ in range(3):  # each takes turns of the source's loop, in which the data connections join
        await_heard(prefill, decode)
    out, limits = prefill.offer("r"), resource.prlimit(near.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(near.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    fail("peer_lost", decode.fetch("r", prefill), out, naming="its limit is 3; raise that")
    into = decode.fetch("next", prefill)
    logged(near, "cannot accept a connection", naming="its limit is 3; raise that")
    resource.prlimit(near.process.pid, resource.RLIMIT_NOFILE, limits)
    succeed(prefill.offer("next"), into)


@pytest.mark.parametrize("seed", range(4))
def test_parts_of_staged_and_mapped_ranks_survive_many_breaks(nodes, proxy_to, seed):
    rng, proxy, shape = random.Random(seed), proxy_to(nodes.near), {**HALF, "head_dim": 256}
    device = lambda: rng.choice([None, Cpu()])  # noqa: E731
    senders = [nodes.prefill(rank=Rank(tp, 2), device=device(), shape=shape) for tp in range(2)]
    decode = nodes.decode(device=device(), shape={**shape, "order": "HND"})
    succeed(*[rank.offer("warm") for rank in senders], decode.fetch("warm", proxy))
    outs = [rank.offer("r") for rank in senders]
    resumed = nodes.far.growth("link_resumptions_total")
    proxy.flip(rng.randrange(530_000, 600_000), always=True)
    succeed(decode.fetch("r", proxy), *outs)
    decode.assert_holds(WHOLE)
    assert resumed() >= 1


@pytest.mark.parametrize(
    ("stream", "offset", "seconds"),
    [("to_source", 1, 0), ("to_source", 100, 0), ("from_source", 60, 0), ("from_source", 6, 0.5)],
    ids=["a length", "the token in hello", "the token in welcome", "several tries"],
)
def test_a_damaged_try_to_resume_is_repeated(cluster, proxy_to, stream, offset, seconds):
    near, _, prefill, decode = cluster.pair(transport="tcp", heartbeat_timeout_seconds=8)
    proxy = proxy_to(near)
    out, into, step = start_halfway(prefill, decode, proxy)
    time.sleep(1)  # for the last `heard`, which would take the damage
    proxy.flip(offset, stream, always=seconds > 0)
    proxy.cut()
    if seconds:
        time.sleep(seconds)
        proxy.flip(-1)
    step.__exit__(None, None, None)
    succeed(into, out)


@pytest.mark.parametrize("method", ["none", "secret", "tls"])
def test_a_first_connection_that_breaks_is_dialled_again(cluster, proxy_to, method):
    files = {} if method == "none" else new_files(method)
    near, far = (guarded(cluster, files, transport="tcp") for _ in range(2))
    prefill, decode, proxy = cluster.worker(near), cluster.worker(far), proxy_to(near)
    cut = lose(proxy, "to_source")
    out, into = prefill.offer("r"), decode.fetch("r", proxy)
    eventually(lambda: proxy.connections)
    cut()
    succeed(into, out)


def test_a_source_that_is_down_behind_a_proxy_is_no_failure_to_authenticate(cluster, proxy_to):
    files = new_files("tls")
    near, far = (guarded(cluster, files) for _ in range(2))
    near.kill()
    fail("unreachable", cluster.worker(far).fetch("r", proxy_to(near)))


def test_a_restarted_source_is_told_from_the_old_one(cluster, proxy_to):
    near, _, prefill, decode = cluster.pair(transport="tcp", heartbeat_timeout_seconds=30)
    proxy = proxy_to(near)
    _, into, _ = start_halfway(prefill, decode, proxy)
    near.kill()
    near.start()
    fail("peer_lost", into, naming="has restarted")
    eventually(lambda: prefill._transfers.connection.up)
    succeed(prefill.offer("r"), decode.fetch("r", proxy))


def test_a_link_that_does_not_come_back_is_given_up_on_both_sides(cluster, proxy_to):
    near, _, prefill, decode = cluster.pair(transport="tcp", heartbeat_timeout_seconds=LIMIT)
    proxy = proxy_to(near)
    out, into, _ = start_halfway(prefill, decode, proxy)
    proxy.swallowing = {"to_source"}
    proxy.cut()
    fail("peer_lost", out, into)


@pytest.mark.parametrize("method", ["none", "tls"])
def test_a_receiver_that_is_killed_with_a_message_unread_is_not_waited_for(cluster, method):
    """Its kernel resets the control connection, as a firewall might."""
    files = {} if method == "none" else new_files(method)
    limits = {
        "heartbeat_timeout_seconds": 2 * WAIT_SECONDS,
        "stall_timeout_seconds": 2 * WAIT_SECONDS,
    }
    near, far = (guarded(cluster, files, transport="tcp", **limits) for _ in range(2))
    prefill, decode = cluster.worker(near), cluster.worker(far)
    decode.fetch("unread", prefill, range(40, 47))
    out, _, step = start_halfway(prefill, decode)
    with far.frozen():
        step.layer_written(1)
        prefill.send("unread", blocks=SOURCE, tokens=TOKENS, slot=1).cancel()
        near.await_metric("open_transfers", 1)
        far.kill()
    fail("peer_lost", out)


@pytest.mark.parametrize("fault", ["all are reset", "control is closed", "presence is closed"])
def test_a_paused_receiver_whose_connections_end_is_not_taken_for_dead(
    nodes, prefill, decode, proxy, fault
):
    out, into, step = start_halfway(prefill, decode, proxy)
    with nodes.far.frozen():
        proxy.cut() if fault == "all are reset" else proxy.hang_up(0 if "control" in fault else 3)
        assert not out.wait(2 * SETTLE)
    step.__exit__(None, None, None)
    succeed(out, into)


def test_killing_a_daemon_and_its_engine_together_leaks_no_queue(cluster, doomed):
    daemon = cluster.daemon()
    for _ in range(3):
        engine = doomed(daemon)
        key = own_queue_keys(daemon)[-1]
        with daemon.frozen():
            engine.process.kill()
            engine.process.wait()
            daemon.process.kill()
        daemon.kill()
        sysv_ipc.MessageQueue(key)
        daemon.start()
        with pytest.raises(sysv_ipc.ExistentialError):
            sysv_ipc.MessageQueue(key)
