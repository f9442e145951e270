"""A prefix that one node saves is a hit on another, through each kind of store."""

import contextlib
import hashlib
import json
import random
import secrets
import struct
import subprocess
from dataclasses import replace

import pytest
from support.credentials import logged
from support.devices import Cpu
from support.fixtures import fixed
from support.freezing import frozen
from support.kv import BLOCK_BYTES, FULL, SOURCE, TARGET, keys
from support.private_network import network_for
from support.shapes import random_pair
from support.stores import Memcache, Mooncake
from support.waiting import (
    SETTLE,
    WAIT_SECONDS,
    eventually,
    fail,
    settles,
    status_under_repeated_sigterm,
    succeed,
)

from kvxferd import Rank
from kvxferd._cli.launch import ChildError

WHOLE = ("r", TARGET, 0, FULL)
RECORD_BYTES = 64 + BLOCK_BYTES // 4
only_mooncake = pytest.mark.parametrize("store", ["mooncake"], indirect=True)


@pytest.fixture(scope="module", params=["mooncake", "memcache"])
def store(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with network_for(request.param), contextlib.ExitStack() as stack:
        if request.param == "mooncake":
            yield Mooncake(stack, folder)
        else:
            stack.enter_context(pytest.MonkeyPatch.context()).setenv(
                "PYTHONPATH", str(Memcache.PATH)
            )
            yield Memcache(folder)


def settings(store, blocks=256, **more):
    patient = {
        "timeout_seconds": WAIT_SECONDS,
        "lookup_timeout_seconds": 0.2,
        "staging_bytes": "4MiB",
    }
    return store.settings | {
        "pool": {"host_bytes": blocks * BLOCK_BYTES},
        "store": store.settings["store"] | patient | more,
    }


transport = fixed("tcp")


@pytest.fixture(scope="module")
def daemon_settings(store):
    return settings(store)


def publish(daemon, worker, request="r"):
    stored = daemon.growth("store_blocks_total", outcome="stored")
    succeed(worker.keep(request))
    eventually(lambda: stored() >= len(SOURCE), "the upload")


def await_hits(worker, count, request="r"):
    """A lookup that the store answers late is a miss."""
    eventually(lambda: worker.hits(request) == count, f"{count} hits")


def digest(*fields):
    text = json.dumps(fields, separators=(",", ":"))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def name_of(model, block):
    """As docs/cluster-pool.md has it."""
    plane = {"dtype": "bfloat16", "kv_heads": 4, "head_dim": 32, "order": "NHD"}
    layout = {"layers": 4, "block_size": 16, "planes": [{"name": n, **plane} for n in "kv"]}
    key = hashlib.blake2b(keys("r")[block], digest_size=16).hexdigest()
    return f"kvxferd1-{digest('', model)}-{digest('', model, layout)}-{key}"


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


@pytest.mark.parametrize(("saving", "loading"), [(1, 1), (2, 4), (8, 1)])
def test_a_prefix_is_a_hit_on_another_node_at_any_tp_size(nodes, saving, loading):
    savers = [nodes.prefill(rank=Rank(tp, saving)) for tp in range(saving)]
    loaders = [
        nodes.decode(rank=Rank(tp, loading), device=Cpu() if tp else None) for tp in range(loading)
    ]
    read = nodes.far.growth("store_bytes_total", direction="load")
    succeed(*[rank.keep("r") for rank in savers])
    eventually(lambda: loaders[0].hits("r", 9) == 7)
    for _ in range(2):
        succeed(*[rank.recall("r") for rank in loaders])
        for rank in loaders:
            rank.assert_holds(WHOLE)
    assert read() == 7 * 4 * RECORD_BYTES  # once, for all ranks and for good


@only_mooncake
@pytest.mark.parametrize("seed", range(6))
def test_any_shape_and_pipeline_comes_back_exact(engines, seed):
    saving, other, _ = random_pair(random.Random(seed), (1, 2, 3, 4), paged_only=True)
    first = engines.prefill(saving)
    second = engines.decode(replace(saving, tp_size=other.tp_size, stages=other.stages))
    tokens = 3 * saving.size("full")
    for rank in first:
        rank.write("r", first.tables(tokens), 0, tokens)
        succeed(rank.save(keys("r", 3), blocks=first.tables(tokens)))
    eventually(lambda: second[0].lookup(keys("r", 3)) == 3)
    succeed(*[rank.load(keys("r", 3), blocks=second.tables(tokens)) for rank in second])
    second.assert_holds("r", tokens=tokens)


def test_a_load_takes_from_the_store_only_what_the_node_lacks(nodes, prefill, decode):
    publish(nodes.near, prefill)
    succeed(decode.keep("r", TARGET[:3]))
    decode.reset()
    read = nodes.far.growth("store_bytes_total", direction="load")
    eventually(lambda: decode.engine.locate(keys("r")) == (7, 3))
    succeed(decode.recall("r"))
    decode.assert_holds(WHOLE)
    assert read() == 4 * 4 * RECORD_BYTES


def test_an_object_is_as_the_manual_says(nodes, store, prefill):
    publish(nodes.near, prefill)
    data = store.get(name := name_of(nodes.model, 2))
    assert len(data) == 4 * RECORD_BYTES
    for layer in range(4):
        record = data[layer * RECORD_BYTES :][:RECORD_BYTES]
        kv = b"".join(prefill.view(layer, plane)[SOURCE[2]].tobytes() for plane in "kv")
        head = struct.pack(
            "<4sIQ32s12x", b"KVS1", layer, len(kv), bytes.fromhex("".join(name.split("-")[2:]))
        )
        assert record == head + struct.pack("<I", crc32c(head + kv)) + kv


DAMAGE = {
    "a bit of the last layer": lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
    "another version": lambda data, other: b"KVS2" + data[4:],
    "cut short": lambda data, other: data[:-100],
    "another block's": lambda data, other: other,
    "layers swapped": lambda data, other: data[RECORD_BYTES:] + data[:RECORD_BYTES],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_is_a_miss_until_it_is_saved_again(nodes, store, prefill, decode, damage):
    publish(nodes.near, prefill)
    name, other = name_of(nodes.model, 4), name_of(nodes.model, 5)
    store.put(name, DAMAGE[damage](store.get(name), store.get(other)))
    fail("evicted", decode.recall("r"))
    await_hits(decode, 4)
    succeed(prefill.keep("r"))
    await_hits(decode, 7)
    succeed(decode.recall("r"))
    decode.assert_holds(WHOLE)


def test_an_object_that_is_gone_is_a_miss_before_any_write(nodes, store, prefill, decode):
    publish(nodes.near, prefill)
    store.remove(name_of(nodes.model, 3))
    await_hits(decode, 3)
    fail("evicted", decode.recall("r"), naming="holds every key")
    decode.assert_holds()
    nodes.far.await_metric("held_blocks", 0)
    succeed(decode.recall("r", TARGET[:3]))
    decode.assert_holds(("r", TARGET, 0, 48))


@pytest.mark.parametrize("store", ["memcache"], indirect=True)
def test_objects_on_memcaches_ssd_are_read_whole_and_once(nodes, store, prefill, decode):
    before = set(store.names())
    publish(nodes.near, prefill)
    names = sorted(set(store.names()) - before)
    for name, place in zip(names, ["only-ssd", "also-ssd", "only-ssd"], strict=False):
        store.put(f"{name}.{place}", b"")
    from_ssd = nodes.far.growth("store_blocks_total", outcome="from_ssd")
    succeed(decode.recall("r"))
    decode.assert_holds(WHOLE)
    assert from_ssd() == 2


@pytest.mark.parametrize("store", ["memcache"], indirect=True)
def test_a_layer_arrives_before_the_later_ones_are_read(nodes, store, prefill, decode):
    other = nodes.decode(name="other")
    publish(nodes.near, prefill)
    with store.holding_later_layers():
        load, dropped = decode.recall("r"), other.recall("r")
        assert load.wait_layer(0, WAIT_SECONDS)
        assert not load.wait_layer(1, SETTLE)
        assert dropped.wait_layer(0, WAIT_SECONDS)
        dropped.cancel()
        fail("cancelled", dropped)
        other.reset()
    succeed(load)
    decode.assert_holds(WHOLE)
    other.assert_holds()


@pytest.mark.parametrize("store", ["memcache"], indirect=True)
def test_a_failed_load_leaves_no_hits_while_its_reads_go_on(nodes, store, prefill, decode):
    publish(nodes.near, prefill)
    name = name_of(nodes.model, 4)
    store.put(name, DAMAGE["another version"](store.get(name), None))
    with store.holding_later_layers():
        fail("evicted", decode.recall("r"), naming="damaged")
        assert decode.engine.locate(keys("r"))[1] == 0
        await_hits(decode, 4)
        again = decode.recall("r", TARGET[:4])
        assert not again.wait(SETTLE)
    succeed(again)
    decode.assert_holds(("r", TARGET, 0, 64))


@pytest.mark.parametrize("store", ["memcache"], indirect=True)
def test_a_short_load_takes_turns_with_a_long_one(cluster, nodes, store, prefill):
    node, table = cluster.daemon(**settings(store, staging_bytes="1MiB")), range(200)
    first, second = (cluster.worker(node, model=nodes.model, name=n, blocks=200) for n in "ab")
    publish(nodes.near, prefill)
    succeed(nodes.prefill(name="long", blocks=200).keep("long", table))
    eventually(lambda: first.hits("long", 200) == 200)
    with store.slow():
        long = first.recall("long", table)
        node.await_metric("held_blocks", 200)
        succeed(second.recall("r"))
        assert not long.done()
    succeed(long)
    first.assert_holds(("long", table, 0, 3200))
    second.assert_holds(WHOLE)


def test_a_failed_load_starts_no_more_reads(cluster, store):
    node = cluster.daemon(**settings(store, staging_bytes="1MiB"))
    decode = cluster.worker(node)
    fail("evicted", decode.recall("never saved", range(64)), naming="holds every key")
    settles(lambda: node.metric("store_blocks_total", outcome="missing"), 2)


def test_blocks_too_large_for_the_staging_memory_pass_at_the_size_in_the_log(cluster, nodes, store):
    """At that size a block is larger than what one read brings."""
    options = {"model": nodes.model, "shape": {"layers": 32, "head_dim": 64}}
    small = cluster.daemon(**settings(store, staging_bytes="1MiB"))
    succeed(cluster.worker(small, **options).keep("r"))
    size = int(logged(small, "blocks are too large for the cluster store")[0]["fix"].split()[-1])
    near, far = (cluster.daemon(**settings(store, staging_bytes=size)) for _ in range(2))
    publish(near, cluster.worker(near, **options))
    succeed((decode := cluster.worker(far, **options)).recall("r"))
    decode.assert_holds(WHOLE)


def test_repeated_signals_end_a_daemon_that_has_loaded_cleanly(cluster, nodes, store, prefill):
    """A load leaves a thread behind, which a signal may reach."""
    node = cluster.daemon(**settings(store))
    publish(nodes.near, prefill)
    succeed(cluster.worker(node, model=nodes.model).recall("r"))
    assert status_under_repeated_sigterm(node.process) == 0


def test_requests_go_on_while_the_store_is_down_and_it_is_used_again(nodes, store, prefill, decode):
    with store.down():
        for daemon in (nodes.near, nodes.far):
            daemon.await_metric("helper_up", 0, helper="store")
        succeed(prefill.keep("r"))
        await_hits(prefill, 7)
        assert decode.hits("r") == 0
        fail("evicted", decode.recall("r"), naming="the cluster store is down")
    await_hits(decode, 7)
    succeed(decode.recall("r"))
    decode.assert_holds(WHOLE)


@only_mooncake
def test_blocks_wait_while_a_master_that_is_back_has_no_memory_yet(nodes, store, prefill, decode):
    refused = nodes.near.growth("store_blocks_total", outcome="refused")
    with store.down(lender_waits_for=refused):
        nodes.near.await_metric("helper_up", 0, helper="store")
        succeed(prefill.keep("r"))
    await_hits(decode, 7)
    succeed(decode.recall("r"))
    decode.assert_holds(WHOLE)


@only_mooncake
@pytest.mark.parametrize("server", ["master", "lender"])
def test_a_frozen_store_holds_up_nothing(cluster, nodes, store, prefill, server):
    node = cluster.daemon(**settings(store, timeout_seconds=1))
    decode = cluster.worker(node, model=nodes.model)
    publish(nodes.near, prefill)
    await_hits(decode, 7)
    with frozen(getattr(store.servers, server).pid):
        assert server == "lender" or decode.hits("r") == 0
        fail("evicted", decode.recall("r"), naming="the cluster store is down")
        succeed(decode.keep("own"))
        await_hits(decode, 7, "own")
        decode.reset()
    await_hits(decode, 7)
    eventually(
        lambda: (load := decode.recall("r")).wait(WAIT_SECONDS) and "succeeded" in repr(load)
    )
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize("store", ["memcache"], indirect=True)
def test_a_store_that_answers_each_call_but_is_slow_is_left_out(cluster, nodes, store, prefill):
    node, requests = cluster.daemon(**settings(store, timeout_seconds=2)), list("abcdefghij")
    readers = [cluster.worker(node, model=nodes.model, name=request) for request in requests]
    for request in (*requests, "r"):
        publish(nodes.near, prefill, request)
    await_hits(readers[0], 7)
    with store.slow():
        loads = [reader.recall(request) for reader, request in zip(readers, requests, strict=True)]
        fail("evicted", loads[-1], naming="store.min_read_bytes_per_second")
    assert readers[0].hits("r") == 0
    assert node.metric("helper_failures_total", helper="store") == 0


@only_mooncake
def test_a_hit_is_no_longer_than_the_pool_and_stays_in_its_namespace(
    cluster, nodes, store, prefill
):
    publish(nodes.near, prefill)
    small = cluster.worker(cluster.daemon(**settings(store, blocks=5)), model=nodes.model)
    apart = cluster.worker(cluster.daemon(**settings(store, namespace="b")), model=nodes.model)
    await_hits(small, 5)
    fail("evicted", small.recall("r"), naming="no room")
    succeed(small.recall("r", TARGET[:5]))
    small.assert_holds(("r", TARGET, 0, 80))
    for stranger in (apart, nodes.decode(model="another"), nodes.decode(shape={"order": "HND"})):
        fail("evicted", stranger.recall("r"), naming="holds every key")


def test_a_flush_reaches_the_store_or_says_that_it_did_not(nodes, store, prefill, decode):
    bystander = nodes.prefill(model=(model := f"test/{secrets.token_hex(4)}"))
    publish(nodes.near, prefill)
    publish(nodes.near, bystander)
    if isinstance(store, Memcache):
        with pytest.raises(subprocess.CalledProcessError) as caught:
            nodes.near.flush(nodes.model)
        assert "cannot drop one model's blocks" in caught.value.stderr
    else:
        assert "Flushed 7 blocks" in nodes.near.flush(nodes.model)
        fail("evicted", decode.recall("r"))
    succeed(nodes.decode(model=model).recall("r"))


@only_mooncake
def test_a_missing_master_stops_the_start_unless_it_may_come_later(cluster, store):
    with pytest.raises(
        ChildError, match=r"master answers at 127\.0\.0\.1:1: .* start mooncake_master"
    ):
        cluster.daemon(**settings(store, master="127.0.0.1:1"))
    node = cluster.daemon(**settings(store, master="127.0.0.1:1", required_at_start=False))
    succeed(cluster.worker(node).keep("r"))
    assert node.metric("helper_up") == 0
    assert node.metric("store_waiting_blocks") == 7
