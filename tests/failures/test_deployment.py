"""Reported failures of overload and deployment."""

import contextlib
import json
import os
import random
import socket
import struct
import time

import pytest
from support.cases import WHOLE, only_mapped, only_staged, only_tcp
from support.cluster import refused_start
from support.kv import TOKENS
from support.staged import TINY_RING
from support.waiting import WAIT_SECONDS, succeed
from support.wire import RANK_DESC, framed, hear, hear_news, read, say

from kvxferd import Rank
from kvxferd._core.address import Address


def dial(daemon):
    return socket.create_connection(Address.parse(daemon.address), WAIT_SECONDS)


def sockets_of(daemon):
    found = set()
    for fd in daemon.proc("fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(fd))
    return {name for name in found if name.startswith("socket:")}


def test_4096_scattered_blocks_pass_small_queues_after_an_idle_time(case):
    """https://github.com/kvcache-ai/Mooncake/issues/4209"""
    case.near = case.far = case.start(heartbeat_timeout_seconds=0.5, **TINY_RING)
    size = {"blocks": 4200, "shape": {"head_dim": 2}}
    prefill, decode = case.rank(case.near, **size), case.rank(case.far, name="decode", **size)
    succeed(prefill.offer("first"), decode.fetch("first", prefill))
    source, target = (random.Random(seed).sample(range(4200), 4096) for seed in (1, 2))
    prefill.write("r", source, 0, tokens := 4096 * 16)
    time.sleep(0.6)
    out = prefill.send("r", blocks=source, tokens=tokens)
    succeed(decode.fetch("r", prefill, target, tokens), out)


@only_staged
def test_requests_that_together_or_alone_exceed_the_staging_ring_stream_through(case):
    """https://github.com/LMCache/LMCache/issues/1030"""
    prefill, decode = case.ranks()
    tables = {f"r{slot}": range(7 * slot, 7 * slot + 7) for slot in range(3)}
    transfers = [decode.fetch(id, prefill, table) for id, table in tables.items()]
    for slot, (id, table) in enumerate(tables.items()):
        transfers.append(prefill.send(id, blocks=table, tokens=TOKENS, slot=slot))
    with prefill.step([(slot, 0, TOKENS) for slot in range(3)]) as step:
        for layer in range(4):
            for id, table in tables.items():
                prefill.write(id, table, layers=[layer])
            step.layer_written(layer)
    nine = range(40, 49), 9 * 16
    succeed(prefill.offer("nine", *nine), decode.fetch("nine", prefill, *nine), *transfers)


@only_tcp
@only_mapped
def test_30000_transfers_open_no_more_connections_than_the_first(case):
    """https://github.com/sgl-project/sglang/pull/31208"""
    prefill, decode = case.ranks(blocks=500, shape={"head_dim": 1})
    succeed(prefill.offer("first", [0], 16), decode.fetch("first", prefill, [0], 16))
    dialled = lambda: case.far.log_path.read_text().count("connected to a source")  # noqa: E731
    before, opened = dialled(), sockets_of(case.far)
    for block in range(500):
        prefill.write(f"r{block}", [block], 0, 16)
    for _ in range(60):
        outs = [prefill.send(f"r{block}", blocks=[block], tokens=16) for block in range(500)]
        succeed(*[decode.fetch(f"r{block}", prefill, [block], 16) for block in range(500)], *outs)
        assert sockets_of(case.far) <= opened
    assert dialled() == before


@only_tcp
@only_mapped
def test_a_taken_port_or_socket_is_named_and_its_owner_serves_eight_ranks(cluster, case):
    """https://github.com/vllm-project/vllm/issues/25059"""
    daemon, folder = case.near, cluster.folder
    said = refused_start(folder, listen=daemon.address)
    assert f"port {Address.parse(daemon.address).port} is taken" in said
    assert "`listen`" in said
    assert "`metrics.listen`" in refused_start(folder, metrics={"listen": daemon.address})
    assert not (folder / "x.sock").exists()
    assert f"socket {daemon.socket} is taken" in refused_start(folder, socket=daemon.socket)
    senders, receivers = zip(*[case.ranks(rank=Rank(tp, 8)) for tp in range(8)], strict=True)
    assert {rank.address for rank in senders} == {daemon.address}
    succeed(*[rank.offer("r") for rank in senders], *[r.fetch("r", daemon) for r in receivers])


@only_tcp
@only_mapped
@pytest.mark.parametrize("listen", ["[::1]:0", "localhost:0"])
def test_ipv6_literals_and_host_names_are_dialled(case, listen):
    """https://github.com/kvcache-ai/Mooncake/issues/470"""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    case.near = case.start(listen=listen)
    prefill, decode = case.ranks()
    source = listen.replace(":0", f":{Address.parse(case.near.address).port}")
    succeed(prefill.offer("r"), decode.fetch("r", source))


@only_tcp
@only_mapped
def test_receivers_dial_the_advertised_address_which_is_no_wildcard(cluster, case, proxy_to):
    """https://github.com/vllm-project/vllm/pull/53018"""
    forwarder = proxy_to(case.near)
    case.near = case.start(advertise=forwarder.address)
    forwarder._target = Address.parse(case.near.address)
    prefill, decode = case.ranks()
    assert prefill.address == forwarder.address
    succeed(prefill.offer("r"), decode.fetch("r", prefill.address))
    assert forwarder.data_connection_bytes
    said = refused_start(cluster.folder, advertise="0.0.0.0:7440")
    assert "advertise: 0.0.0.0:7440 cannot be dialled" in said


def test_a_pool_beyond_the_free_memory_stops_the_start_with_both_sizes(cluster, unshared, tmp_path):
    """https://github.com/vllm-project/vllm/pull/50358"""
    (meminfo := tmp_path / "meminfo").write_text("MemAvailable: 65536 kB\n")
    (shm := tmp_path / "shm").mkdir()
    setup = f"mount --bind {meminfo} /proc/meminfo && mount --bind {shm} /dev/shm"
    with unshared("--mount", setup=setup):
        said = refused_start(cluster.folder, pool={"host_bytes": "128MiB"})
    assert f"needs {128 << 20} bytes of memory, and {64 << 20} are available" in said
    assert (os.listdir(cluster.folder), os.listdir(shm)) == (["x.yaml"], [])


def test_a_small_dev_shm_does_not_limit_the_pool(cluster, unshared):
    with unshared("--mount", setup="mount -t tmpfs -o size=64m tmpfs /dev/shm"):
        daemon = cluster.daemon(pool={"host_bytes": "128MiB"})
    assert daemon.metric("pool_capacity_bytes") == 128 << 20


@only_tcp
@only_mapped
def test_nonsense_closes_only_its_own_connection(case, cleanup):
    """https://orca.security/resources/blog/sglang-llm-framework-rce-vulnerabilities/"""
    prefill, decode = case.ranks()
    out = prefill.offer("r")
    sized = lambda body: struct.pack("<I", len(body)) + body  # noqa: E731
    hello = sized(b'{"type": "hello", "versions": [3], "checksums": true}')
    want = {"type": "want", "transfer": 1, "request": "x", "have": 0, "tokens": 1, "tag": None}
    nonsense = [
        truncated := hello[:-1],
        b"GET / HTTP/1.1\r\n\r\n",
        struct.pack("<I", 2**32 - 1),
        sized(b"\xff\xfe"),
        sized(b'{"type": "ping", "x": ' + b"[" * 30000),
        sized(b'{"type": "join", "token": "unknown"}'),
        sized(b'{"type": "ack", "transfer": 1}'),
        hello + framed(True, **json.loads(hello[4:])),
        hello + framed(True, **want, party={**RANK_DESC, "layer_count": 9}),
        hello + 2 * framed(True, **want, party=RANK_DESC),
    ]
    for data in nonsense:
        local = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        local.settimeout(WAIT_SECONDS)
        local.connect(case.near.socket)
        for sock in (cleanup.enter_context(dial(case.near)), local):
            sock.sendall(data)
            if data is truncated:
                sock.shutdown(socket.SHUT_WR)
            assert len(read(sock, 10000)) < 10000  # it returns, so the daemon has closed
    succeed(decode.fetch("r", prefill), out)
    decode.assert_holds(WHOLE)


@only_tcp
@only_mapped
def test_10000_request_and_model_names_make_no_new_series(case):
    """https://github.com/smg-project/smg/pull/2093"""
    prefill, decode = case.ranks()
    series = lambda: {(s.name, tuple(s.labels.items())) for s in case.near.samples()}  # noqa: E731
    before, failure = series(), {"reason": "cancelled", "detail": ""}
    with dial(case.near) as control, dial(case.near) as data_connection:
        say(control, type="hello", versions=[3], checksums=True)
        say(data_connection, type="join", token=hear(control)["token"])
        for number in range(1, 10_001):
            names = {
                "request": f"request {number}",
                "party": {**RANK_DESC, "model": f"model {number}"},
            }
            say(control, True, type="want", transfer=number, have=0, tokens=1, tag=None, **names)
            say(control, True, type="fail", transfer=number, failure=failure)
        say(control, True, type="ping")
        assert hear_news(control) == {"type": "pong"}
    for index in range(20):
        case.rank(case.near, model=f"engine {index}").offer(f"request of {index}").cancel()
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    assert series() == before
