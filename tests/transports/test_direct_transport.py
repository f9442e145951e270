"""What is special to the direct path, through real NIXL and real Mooncake over TCP."""

import contextlib
import ctypes
import logging
import os
import random
import sys
import time
from pathlib import Path

import msgspec
import pytest
from support.cluster import MAPPED, refused_start
from support.credentials import logged
from support.freezing import frozen
from support.kv import SOURCE, TARGET, TOKENS
from support.private_network import DIRECT, DIRECT_IN_LONG_SUITES, network_for
from support.waiting import LIMIT, WAIT_SECONDS, awaits, eventually, fail, succeed

from kvxferd import Rank
from kvxferd._cli.child import Child
from kvxferd._cli.operator import status
from kvxferd._client.direct import nixl
from kvxferd._core.protocol.direct import objection

WHOLE = ("r", TARGET, 0, TOKENS)
BYTES = TOKENS * 2048
LARGE = {"blocks": 128, "shape": {"kv_heads": 8, "head_dim": 128, "layers": 2}}
TINY = {"ring_bytes": "64KiB"}
HALF = {"shape": {"dtype": "float16"}}
PATIENT = {"heartbeat_timeout_seconds": 2 * WAIT_SECONDS, "stall_timeout_seconds": 2 * WAIT_SECONDS}
only_nixl = pytest.mark.parametrize("transport", ["direct-nixl"], indirect=True)


@pytest.fixture(scope="module", params=DIRECT_IN_LONG_SUITES)
def transport(request):
    with network_for(request.param):
        yield request.param


@pytest.fixture
def apart(cleanup):
    """A rank in a process of its own."""

    def start(daemon, model="test/model", dp_size=1):
        child = cleanup.enter_context(
            Child("support.pausing:Pausing", daemon.socket, model, dp_size)
        )
        child.result()
        return child

    return start


def received(daemon):
    """A function that gives the bytes that have come since now: directly, and staged."""
    growths = [
        daemon.growth("bytes_total", direction="receive", transport=t) for t in ("direct", "tcp")
    ]
    return lambda: tuple(growth() for growth in growths)


def offer_of(worker):
    return worker.engine._session.cache.direct._path.offer


def test_status_and_the_metrics_show_the_path(nodes, prefill, decode, transport):
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    details = status.fetch_overview(nodes.far.socket).details
    assert [rank.direct for rank in details.ranks] == [DIRECT[transport]]
    assert [peer.transport for peer in details.peers] == ["direct"]
    assert [nodes.far.metric("direct_routes", state=state) for state in ("on", "off")] == [1, 0]
    prefill.close()
    nodes.far.await_metric("direct_routes", 0)


def test_the_daemons_load_no_library_and_map_no_slot(nodes, prefill, decode):
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    for daemon in (nodes.near, nodes.far):
        maps = daemon.proc("maps").read_text()
        assert "kvxferd-direct" in maps
        assert not [name for name in ("nixl", "mooncake/", "torch") if name in maps]


@pytest.mark.parametrize(
    ("sizes", "theirs"),
    [((2, 1), {}), ((1, 4), {}), ((1, 1), {"order": "HND", "block_size": 32})],
    ids=["2 to 1", "1 to 4", "another order"],
)
def test_it_reshards(nodes, sizes, theirs):
    senders = [nodes.prefill(rank=Rank(tp, sizes[0])) for tp in range(sizes[0])]
    receivers = [nodes.decode(rank=Rank(tp, sizes[1]), shape=theirs) for tp in range(sizes[1])]
    came = received(nodes.far)
    succeed(*(s.offer("r") for s in senders), *(r.fetch("r", nodes.near) for r in receivers))
    for receiver in receivers:
        receiver.assert_holds(WHOLE)
    assert came() == (BYTES, 0)


def test_a_frame_with_more_runs_than_one_command_holds(nodes):
    """The sender's blocks are contiguous, and the receiver's have one token each, in any order."""
    shape, tokens = {"kv_heads": 1, "head_dim": 8, "layers": 1}, 4096
    prefill = nodes.prefill(shape=shape, blocks=256)
    decode = nodes.decode(shape=shape | {"block_size": 1}, blocks=tokens)
    table, came = random.Random(0).sample(range(tokens), tokens), received(nodes.far)
    succeed(prefill.offer("r", range(256), tokens), decode.fetch("r", prefill, table, tokens))
    decode.assert_holds(("r", table, 0, tokens))
    assert came() == (tokens * 32, 0)


def test_rings_of_unequal_sizes(cluster, nodes, prefill, transport):
    small = cluster.daemon(transport=transport, direct=TINY)
    other, came = cluster.worker(small, model=nodes.model), received(small)
    succeed(prefill.offer("r"), other.fetch("r", prefill))
    succeed(other.offer("back", range(20, 27)), prefill.fetch("back", other, range(20, 27)))
    other.assert_holds(WHOLE, ("back", range(20, 27), 0, TOKENS))
    prefill.assert_holds(("r", SOURCE, 0, TOKENS), ("back", range(20, 27), 0, TOKENS))
    assert came() == (BYTES, 0)


@pytest.mark.parametrize("side", ["sending", "receiving"])
def test_a_mapped_cache_is_staged_and_both_logs_say_why(nodes, side):
    prefill = nodes.prefill(device=MAPPED if side == "sending" else None)
    decode = nodes.decode(device=MAPPED if side == "receiving" else None)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    why = f"the {side} rank has no direct path: its cache is mapped"
    logged(nodes.near, "a rank's sends are staged", why)
    logged(nodes.far, "a rank's receives are staged", why)


@pytest.mark.parametrize("theirs", ["tcp", "the other library"])
def test_a_peer_without_the_library_is_served_staged(cluster, nodes, prefill, transport, theirs):
    (other,) = set(DIRECT.values()) - {DIRECT[transport]}
    settings = {} if theirs == "tcp" else {"direct": {"library": other, "allow_open_ports": True}}
    daemon = cluster.daemon(transport="tcp", **settings)
    peer, came = cluster.worker(daemon, MAPPED, model=nodes.model), received(daemon)
    succeed(prefill.offer("r"), peer.fetch("r", prefill))
    peer.assert_holds(WHOLE)
    assert came() == (0, BYTES)
    succeed(peer.offer("back"), prefill.fetch("back", peer))
    why = f"direct.library is not {DIRECT[transport]}"
    logged(nodes.near, "transfers with a peer are staged", why, times=2)


@contextlib.contextmanager
def _hidden(module):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        yield


@contextlib.contextmanager
def _patched(subject, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subject, name, value)
        yield


@contextlib.contextmanager
def _without_a_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", "mlx5_99:1")
        yield


@pytest.mark.parametrize(
    ("transport", "trouble", "said"),
    [
        ("direct-nixl", lambda: _hidden("nixl._api"), "pip install 'nixl>=1.5,<2'"),
        ("direct-mooncake", lambda: _hidden("mooncake.engine"), "pip install 'mooncake-"),
        (
            "direct-nixl",
            lambda: _patched(nixl.importlib.metadata, "version", lambda _: "0.7.1"),
            "NIXL 0.7.1 is not supported; pip install",
        ),
        ("direct-nixl", _without_a_device, "check UCX_TLS and UCX_NET_DEVICES"),
    ],
    ids=["no NIXL", "no Mooncake", "an old NIXL", "no such device"],
    indirect=["transport"],
)
def test_a_library_that_cannot_start_gives_one_message_and_staging(
    nodes, decode, caplog, trouble, said
):
    with trouble(), caplog.at_level(logging.WARNING, "kvxferd"):
        prefill = nodes.prefill()
    came = received(nodes.far)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(WHOLE)
    assert came() == (0, BYTES)
    assert [said in record.message for record in caplog.records] == [True]
    logged(nodes.far, "a rank's receives are staged", said.split("'")[0])
    assert nodes.near.metric("fallback_ranks", feature="direct") == 1


def test_a_descriptor_is_checked_before_the_library_sees_it(prefill, decode):
    theirs, ours = offer_of(prefill), offer_of(decode)
    assert objection(theirs, ours) is None
    peer = theirs.peer
    wrong = [peer[: len(peer) // 2], peer + b"|", b"", b"example.invalid:80", b"127.0.0.1:0"]
    if ours.library == "nixl":  # a length that leaves the bytes, and a foreign agent
        wrong += [
            peer.replace(b"Conns\x08\0", b"Conns\x08\1"),
            peer.replace(b"kvxferd", b"another"),
        ]
    for peer in wrong:
        assert "malformed" in objection(msgspec.structs.replace(theirs, peer=peer), ours)
    other = msgspec.structs.replace(theirs, checksum="other")
    assert "checksum is other" in objection(other, ours)


@only_nixl
def test_nixls_keys_may_have_any_length(prefill):
    """Their record has no tag, so its length's first byte can look like one."""
    offer = offer_of(prefill)
    whole = len(offer.peer)
    last = (
        at
        for at in range(whole)
        if int.from_bytes(offer.peer[at : at + 8], "little") == whole - at - 9
    )
    start = offer.peer[: next(last)]
    for size in range(33, 1100):
        peer = start + size.to_bytes(8, "little") + bytes(size) + b"|"
        assert objection(msgspec.structs.replace(offer, peer=peer), offer) is None


def test_a_slot_that_changes_before_it_is_read_never_reaches_a_block(cluster, transport, apart):
    """The receiver is stopped while the frames are packed and then overwritten."""
    near, far = (cluster.daemon(transport=transport, **PATIENT) for _ in range(2))
    prefill, decode = cluster.worker(near, **HALF), apart(far)
    decode.call("open", "fetch", ["r", near.address], {})
    out, sent = (
        prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0),
        near.growth("bytes_total"),
    )
    far.await_metric("direct_routes", 1, state="on")
    came, offer = received(far), offer_of(prefill)
    with frozen(decode.process.pid):
        prefill.compute("r", SOURCE)
        eventually(lambda: sent() == BYTES)
        ctypes.memset(offer.address, 0x5A, offer.slots * offer.slot_bytes)
    decode.call("finish", WHOLE)
    succeed(out)
    logged(far, "a rank's receives are staged", "a frame failed its checksum")
    assert sum(came()) == BYTES
    far.await_metric("direct_routes", 1, state="on")


@contextlib.contextmanager
def in_mid_read(cluster, transport, apart, **settings):
    """The frames are described, and their engine is stopped, so that the reads cannot end."""
    near, far = (cluster.daemon(transport=transport, **settings) for _ in range(2))
    prefill, decode = apart(near), cluster.worker(far, **HALF)
    prefill.call("open", "offer", ["warm"], {})
    succeed(decode.fetch("warm", near))
    decode.reset()
    into, sent = decode.fetch("r", near), near.growth("bytes_total")
    awaits(far, ("receive", "sender", 0))
    with contextlib.ExitStack() as pause:
        with far.frozen():
            prefill.call("open", "offer", ["r"], {})
            eventually(lambda: sent() == BYTES)
            pause.enter_context(frozen(prefill.process.pid))
        awaits(far, ("receive", "staging", 0))
        yield far, prefill, decode, into, pause


def test_a_cancel_waits_for_no_read_and_the_late_read_reaches_no_block(cluster, transport, apart):
    with in_mid_read(cluster, transport, apart, **PATIENT) as (far, prefill, decode, into, pause):
        into.cancel()
        fail("cancelled", into)
        pause.close()
        prefill.call("open", "offer", ["next"], {})
        table = range(20, 27)
        succeed(decode.fetch("next", cluster.daemons[0], table))  # it is read after the late one
        decode.assert_holds(("next", table, 0, TOKENS))
        assert far.metric("bytes_total", transport="tcp") == 0


def test_a_read_that_takes_too_long_is_made_up_for_and_the_route_returns(cluster, transport, apart):
    with in_mid_read(cluster, transport, apart) as (far, prefill, decode, into, pause):
        logged(far, "a rank's receives are staged", "a read")
        assert not into.done()
        pause.close()
        succeed(into)
        far.await_metric("direct_routes", 1, state="on")
        came, table = received(far), range(20, 27)
        prefill.call("open", "offer", ["next"], {})
        succeed(decode.fetch("next", cluster.daemons[0], table))
        decode.assert_holds(WHOLE, ("next", table, 0, TOKENS))
        assert came() == (BYTES, 0)


def test_a_source_that_is_killed_in_mid_read_fails_its_transfer_and_no_later_one(
    cluster, transport, apart
):
    with in_mid_read(cluster, transport, apart, **PATIENT) as (far, prefill, decode, into, _):
        prefill.process.kill()
        fail("engine_lost", into)
        came, again = received(far), cluster.worker(cluster.daemons[0], **HALF)
        succeed(again.offer("next"), decode.fetch("next", again))
        decode.assert_holds(("next", TARGET, 0, TOKENS))
        assert came() == (BYTES, 0)


def test_receipts_that_do_not_come_are_a_stall(cluster, transport, proxy_to):
    """The request has more frames than a route may have out."""
    near, _, prefill, decode = cluster.pair(LARGE, transport=transport, stall_timeout_seconds=LIMIT)
    proxy, table = proxy_to(near), list(range(prefill.cache.blocks))
    succeed(prefill.offer("warm"), decode.fetch("warm", proxy))
    proxy.data_connections_open.clear()
    out, into = (
        prefill.offer("r", table, 16 * len(table)),
        decode.fetch("r", proxy, table, 16 * len(table)),
    )
    fail("stalled", out, into, naming="did not move")
    proxy.data_connections_open.set()


def test_a_receiving_rank_that_is_stopped_for_long_keeps_its_link(cluster, transport, apart):
    near, far = (
        cluster.daemon(transport=transport, stall_timeout_seconds=LIMIT, direct=TINY)
        for _ in range(2)
    )
    prefill, decode = cluster.worker(near, **HALF), apart(far)
    decode.call("open", "fetch", ["r", near.address], {"timeout": WAIT_SECONDS})
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    far.await_metric("direct_routes", 1, state="on")
    with frozen(decode.process.pid):
        prefill.compute("r", SOURCE)
        logged(far, "a rank's receives are staged", "did not take a frame in time")
        assert not out.wait(1.5 * LIMIT)
    decode.call("finish", WHOLE)
    succeed(out)


def test_a_stopped_receiving_rank_holds_up_no_other_on_its_link(nodes, apart):
    prefill = nodes.prefill(**HALF)
    stopped = apart(nodes.far, nodes.model, 2)
    other = nodes.decode(rank=Rank(dp=1, dp_size=2), **HALF)
    names = [f"r{i}" for i in range(8)]  # more frames than the sender has slots
    for index, name in enumerate(names):
        stopped.call(
            "open", "fetch", [name, nodes.near.address, [*range(7 * index, 7 * index + 7)]], {}
        )
    outs = [
        prefill.send(name, blocks=SOURCE, tokens=TOKENS, slot=i) for i, name in enumerate(names)
    ]
    nodes.far.await_metric("direct_routes", 1, state="on")
    with frozen(stopped.process.pid):
        prefill.write("same", SOURCE)
        with prefill.step([(slot, 0, TOKENS) for slot in range(8)]) as step:
            for layer in prefill.layers:
                step.layer_written(layer)
                time.sleep(0.01)
        came = received(nodes.far)
        succeed(prefill.offer("r", range(40, 47)), other.fetch("r", prefill))
        assert came() == (BYTES, 0)
    other.assert_holds(WHOLE)
    stopped.call("finish", *(("same", [*range(7 * i, 7 * i + 7)], 0, TOKENS) for i in range(8)))
    succeed(*outs)


@pytest.mark.parametrize("victim", [0, 1], ids=["near", "far"])
def test_the_path_returns_with_a_restarted_daemon(cluster, transport, victim):
    near, far, prefill, decode = cluster.pair(transport=transport)
    succeed(prefill.offer("before"), decode.fetch("before", prefill))
    cluster.daemons[victim].kill()
    cluster.daemons[victim].start()
    logged(cluster.daemons[victim], "a rank has the direct path")
    cluster.daemons[1 - victim].await_metric("peers", 0)
    came = received(far)
    succeed(prefill.offer("r"), decode.fetch("r", near))
    decode.assert_holds(WHOLE)
    assert came() == (BYTES, 0)


def test_the_library_stops_when_the_next_daemon_has_no_direct_path(cluster, transport):
    def listening():
        """How many of this process's sockets do."""
        rows = [line.split() for line in Path("/proc/thread-self/net/tcp").read_text().splitlines()]
        sockets = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
        return sum(
            Path(os.path.realpath(fd)).name in sockets for fd in Path("/proc/self/fd").iterdir()
        )

    daemon = cluster.daemon(transport=transport)
    before = listening()
    cluster.worker(daemon)
    assert listening() > before
    daemon.stop()
    del daemon._config["direct"]
    daemon.start()
    eventually(lambda: listening() == before, "the end of the library's ports")


@only_nixl
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"direct": {"library": "nixl"}}, "set direct.allow_open_ports: true"),
        ({"direct": {"library": "nxil"}}, "did you mean nixl?"),
        ({"transport": "shm"}, "set transport: auto or tcp"),
        (
            {"auth": dict.fromkeys(["tls_cert_file", "tls_key_file", "tls_ca_file"], "x")},
            "not encrypt",
        ),
    ],
)
def test_a_config_that_cannot_work_is_refused(tmp_path, transport, settings, said):
    direct = {"direct": {"library": "nixl", "allow_open_ports": True}}
    assert said in refused_start(tmp_path, **direct | settings)
