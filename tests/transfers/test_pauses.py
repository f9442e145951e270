"""A process that pauses for 0.9 of its timeout costs no request, and a longer silence only those
that waited for it. Cases share one pause, to keep the tests short."""

import contextlib
import secrets
import time

import pytest
from support.credentials import guarded, logged, new_files
from support.faults import start_halfway
from support.freezing import frozen
from support.kv import BLOCKS, SOURCE, TARGET, TOKENS, Worker
from support.private_network import network_for, private_network, second_host
from support.staged import HALF, TINY_RING, Numpy, StagedWorker
from support.waiting import LIMIT, SETTLE, WAIT_SECONDS, await_heard, fail, succeed

from benchmarks.namespaces import run
from kvxferd._cli.child import Child

HEARTBEAT = 3  # the default
LARGE = {"shape": {"kv_heads": 8, "head_dim": 128}}  # 16 MiB, more than the sockets take
ALL = list(range(BLOCKS))
ALL_TOKENS = 16 * BLOCKS
EXCHANGED = [
    ("in", TARGET, 0, TOKENS),
    ("out", range(20, 27), 0, TOKENS),
    ("done", range(30, 37), 0, TOKENS),
]


@contextlib.contextmanager
def paused(seconds, *pids):
    """The body runs during the pause."""
    with contextlib.ExitStack() as stack:
        over_at = time.monotonic() + seconds
        for pid in pids:
            stack.enter_context(frozen(pid))
        yield
        time.sleep(max(over_at - time.monotonic(), 0))


class Route:
    """A request in each phase from one daemon to another, each between ranks of its own."""

    def __init__(self, cluster, source, receiver):
        def ranks(**options):
            model = f"test/{secrets.token_hex(4)}"
            return [cluster.worker(node, model=model, **options) for node in (source, receiver)]

        self._waiting, self._dialling, self._streaming = ranks(), ranks(), ranks(**LARGE)
        self._alias = source.address.replace("127.0.0.1", "localhost")  # takes a link of its own
        prefill, decode = self._waiting
        self._transfers = [
            prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0),
            decode.fetch("r", prefill),
            self._dialling[0].offer("r"),
        ]
        prefill, decode = self._streaming
        prefill.write("r", ALL, 0, ALL_TOKENS)
        self._transfers += [
            prefill.send("r", blocks=ALL, tokens=ALL_TOKENS, slot=0, written=16),
            decode.fetch("r", prefill, ALL, ALL_TOKENS),
        ]
        await_heard(prefill, decode)

    def dial_and_stream(self):
        self._transfers.append(self._dialling[1].fetch("r", self._alias))
        with self._streaming[0].step([(0, 16, ALL_TOKENS - 16)]):
            pass

    def finish(self):
        self._waiting[0].compute("r", SOURCE)
        succeed(*self._transfers)
        for _, decode in (self._waiting, self._dialling):
            decode.assert_holds(("r", TARGET, 0, TOKENS))
        self._streaming[1].assert_holds(("r", ALL, 0, ALL_TOKENS))


def both_ways(cluster, daemon, peers):
    return [Route(cluster, *way) for peer in peers for way in ((daemon, peer), (peer, daemon))]


def pause_amid(routes, daemon, peers):
    """The peers stop for a moment first, so that the daemon's own dials and streams are caught."""
    with contextlib.ExitStack() as moment:
        for peer in peers:
            moment.enter_context(peer.frozen())
        for route in routes:
            route.dial_and_stream()
        time.sleep(SETTLE)
        with paused(0.9 * HEARTBEAT, daemon.process.pid):
            moment.close()
    for route in routes:
        route.finish()


def test_a_daemon_pauses_at_the_default_config_in_every_phase_on_every_link(cluster):
    files = new_files("tls")
    daemon = guarded(cluster, files, allow_unauthenticated_peers=True)
    peers = [cluster.daemon(transport=name) for name in ("shm", "tcp")]
    peers.append(guarded(cluster, files, transport="tcp"))
    pause_amid(both_ways(cluster, daemon, peers), daemon, peers)


@pytest.fixture
def mooncake():
    with network_for("mooncake"):
        yield


def test_a_daemon_with_mooncake_pauses_and_then_its_helpers(mooncake, cluster):
    daemon, peer = (cluster.daemon(transport="mooncake") for _ in range(2))
    routes = both_ways(cluster, daemon, [peer])
    with paused(0.9 * HEARTBEAT, daemon.helper("Engine"), daemon.helper("Reader")):
        for route in routes:  # each depends on one of the two
            route.dial_and_stream()
    for route in routes:
        route.finish()
    routes = both_ways(cluster, daemon, [peer])
    pause_amid(routes, daemon, [peer])
    assert daemon.metric("helper_failures_total") == peer.metric("helper_failures_total") == 0


class Engine:
    """For a child process: a mapped and a staged rank, each of which sends and receives."""

    def __init__(self, socket):
        self._ranks = [
            Worker(socket, model="test/mapped", shape=HALF),
            StagedWorker(socket, Numpy(), model="test/staged", shape=HALF),
        ]
        for rank in self._ranks:
            rank.write("out", range(20, 27))
            rank.write("done", range(30, 37))

    def begin(self, source):
        self._transfers, self._steps = [], contextlib.ExitStack()
        for rank in self._ranks:
            self._transfers += [
                rank.fetch("in", source),
                rank.send("done", blocks=range(30, 37), tokens=TOKENS),
                rank.send("out", blocks=range(20, 27), tokens=TOKENS, slot=0),
            ]
            self._steps.enter_context(rank.step([(0, 0, TOKENS)])).layer_written(0)

    def finish(self):
        self._steps.close()
        succeed(*self._transfers)
        for rank in self._ranks:
            rank.assert_holds(*EXCHANGED)


def test_an_engine_pauses_while_it_computes_sends_and_receives(cluster, cleanup):
    seconds = 5
    limits = {"stall_timeout_seconds": seconds, "wait_timeout_seconds": seconds, **TINY_RING}
    daemon = cluster.daemon(**limits)
    engine = cleanup.enter_context(Child(f"{__name__}:Engine", daemon.socket))
    peer = cluster.daemon(transport="tcp", **limits)
    ranks = [cluster.worker(peer, model=f"test/{k}", shape=HALF) for k in ("mapped", "staged")]
    engine.result()
    engine.call("begin", peer.address)
    with paused(0.9 * seconds, engine.process.pid):
        transfers = [rank.offer("in", TARGET) for rank in ranks]
        for id, table, _, _ in EXCHANGED[1:]:
            transfers += [rank.fetch(id, daemon, table) for rank in ranks]
    engine.call("finish")
    succeed(*transfers)
    for rank in ranks:
        rank.assert_holds(*EXCHANGED)


def test_a_longer_pause_fails_only_the_requests_whose_kv_was_under_way(cluster):
    stall, heartbeat = 5, 1
    limits = {"stall_timeout_seconds": stall, "heartbeat_timeout_seconds": heartbeat}
    daemon = cluster.daemon(**limits)
    peers = [cluster.daemon(transport=name, **limits) for name in ("tcp", "shm")]
    waiting, streaming, begun = [], [], []
    for peer in peers:
        name = f"test/{peer.address}"
        ours, theirs = (cluster.worker(node, model=name) for node in (daemon, peer))
        for id, prefill, decode in (("there", ours, theirs), ("back", theirs, ours)):
            out = prefill.send(id, blocks=range(20, 27), tokens=TOKENS, slot=1)
            waiting.append((id, prefill, out, decode.fetch(id, prefill)))
        ours, theirs = (cluster.worker(n, model=f"{name}/large", **LARGE) for n in (daemon, peer))
        ours.fetch("large", theirs, ALL, ALL_TOKENS)
        succeed(theirs.offer("warm"), ours.fetch("warm", theirs))
        streaming.append(theirs)
        ours, theirs = (cluster.worker(node, model=f"{name}/begun") for node in (daemon, peer))
        begun.append(start_halfway(ours, theirs)[1])
    with paused(0.9 * stall, daemon.process.pid):
        outs = [rank.send("large", blocks=ALL, tokens=ALL_TOKENS) for rank in streaming]
        fail("stalled", *outs, *begun, naming=f"no answer for {heartbeat} s")
    for id, prefill, out, into in waiting:
        prefill.compute(id, range(20, 27), slot=1)
        succeed(out, into)
    for peer in peers:
        logged(peer, "a peer is silent")


def test_a_peer_that_stays_silent_is_given_up_after_the_stall_timeout(cluster):
    limits = {"stall_timeout_seconds": LIMIT, "heartbeat_timeout_seconds": LIMIT / 2}
    daemon = cluster.daemon()
    peers = [cluster.daemon(transport=name, **limits) for name in ("tcp", "shm")]
    transfers = []
    for peer in peers:
        ours, theirs = (cluster.worker(n, model=f"test/{peer.address}") for n in (daemon, peer))
        ours.fetch("back", theirs)
        transfers += [
            theirs.send("back", blocks=SOURCE, tokens=TOKENS, slot=0),
            theirs.fetch("there", ours),
        ]
        await_heard(theirs, ours)
        await_heard(ours, theirs)
    with daemon.frozen():
        fail("stalled", *transfers, naming=f"no answer for {LIMIT} s")
        for peer in peers:
            peer.await_metric("peers", 0)


def test_connections_that_go_silent_are_replaced(cluster, proxy_to):
    near, far, prefill, decode = cluster.pair(transport="tcp")
    out, into, step = start_halfway(prefill, decode, proxy := proxy_to(near))
    proxy.forget()
    step.__exit__(None, None, None)
    succeed(out, into)
    assert far.metric("link_resumptions_total") == 1


@pytest.fixture
def private():
    with private_network():
        yield


def test_a_vanished_host_is_not_waited_for_as_a_paused_daemon_is(private, cluster):
    far = cluster.daemon(heartbeat_timeout_seconds=1, stall_timeout_seconds=2 * WAIT_SECONDS)
    with second_host() as ip:
        near = cluster.daemon(listen=f"{ip}:0", allow_unauthenticated_peers=True)
    prefill, decode = cluster.worker(near), cluster.worker(far)
    into = decode.fetch("r", prefill)
    await_heard(prefill, decode)
    run(f"ip neighbour replace {ip} lladdr 02:00:00:00:00:01 dev eth0")
    fail("stalled", into, naming="its host does not answer")
