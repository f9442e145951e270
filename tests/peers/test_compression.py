"""When KV is compressed between two daemons. native/tests/test_codec.cpp tests the code itself."""

import itertools

import numpy as np
import pytest
from support.credentials import guarded, new_files
from support.devices import Cpu
from support.kv import BLOCKS, SOURCE, TARGET, TOKENS
from support.private_network import network_for, private_network
from support.reloading import reloader
from support.waiting import await_heard, succeed

import kvxferd
from benchmarks.namespaces import run

BF16 = {"compressible": True}
LARGE = {"shape": {"kv_heads": 8, "head_dim": 64}}  # 8 MiB in all blocks
ALL, ALL_TOKENS = list(range(BLOCKS)), 16 * BLOCKS
_numbers = itertools.count()


def gain(near, far, prefill, decode, tables=(SOURCE, TARGET), tokens=TOKENS, source=None):
    """Moves one request and checks it. Returns its KV's bytes divided by those that crossed."""
    id, sides = f"r{next(_numbers)}", ((near, "send"), (far, "receive"))
    names = "bytes_total", "wire_bytes_total"
    grown = [[node.growth(name, direction=way) for name in names] for node, way in sides]
    decode.reset()
    out = prefill.offer(id, tables[0], tokens)
    succeed(out, decode.fetch(id, source or prefill, tables[1], tokens))
    decode.assert_holds((id, tables[1], 0, tokens))
    sent, received = ([growth() for growth in side] for side in grown)
    assert source or sent == received
    return received[0] / received[1]


def test_the_settings_of_both_daemons_count_and_a_reload_reaches_an_open_link(cluster):
    nodes = near, far, prefill, decode = cluster.pair(BF16, transport="tcp", compression="never")
    reloads = reloader(near), reloader(far)
    for *modes, compresses in (
        ("never", "never", False),
        ("always", "never", False),
        ("always", "auto", True),
        ("never", "always", False),
        ("auto", "always", True),
        ("auto", "auto", False),  # nothing holds these frames up
    ):
        for reload, mode in zip(reloads, modes, strict=True):
            reload(compression=mode)
        await_heard(prefill, decode)
        found = gain(*nodes)
        assert found > 1.4 if compresses else 0.99 < found < 1, modes
    assert far.metric("peers") == 1
    assert far.metric("link_resumptions_total") == 0


@pytest.mark.parametrize("checksums", [True, False])
def test_any_kv_comes_exactly_and_no_frame_grows(cluster, checksums):
    settings = {"transport": "tcp", "compression": "always", "checksums": checksums}
    near, far = cluster.daemon(**settings), cluster.daemon(**settings)
    for number, (theirs, ours, least) in enumerate(
        [
            ({}, {}, 0.995),
            (BF16, BF16 | {"shape": {"order": "HND", "block_size": 32}}, 1.4),
            (BF16 | {"device": Cpu()}, BF16 | {"device": Cpu()}, 1.4),
        ]
    ):
        ranks = [
            cluster.worker(node, model=f"test/{number}", **options)
            for node, options in ((near, theirs), (far, ours))
        ]
        table = TARGET[:4] if "shape" in ours else TARGET
        assert gain(near, far, *ranks, (SOURCE, table)) > least


def test_nans_infinities_denormals_and_negative_zero_keep_their_bits(cluster):
    near, _, prefill, decode = cluster.pair(BF16, transport="tcp", compression="always")
    prefill.write("r", ALL, 0, ALL_TOKENS)
    for index, plane in enumerate(prefill.planes()):  # together they get every pattern
        values = prefill.view(*plane).reshape(-1).view(np.uint16)
        values[::16] = np.arange(index, 1 << 16, 8)
    out = prefill.send("r", blocks=ALL, tokens=ALL_TOKENS)
    succeed(out, decode.fetch("r", prefill, ALL, ALL_TOKENS))
    for plane in prefill.planes():
        assert np.array_equal(prefill.view(*plane), decode.view(*plane))
    assert near.metric("bytes_total") > 1.3 * near.metric("wire_bytes_total")


def test_heads_are_compressed_on_their_way_to_other_ranks(cluster):
    near, far = (cluster.daemon(transport="tcp", compression="always") for _ in range(2))
    prefill = cluster.worker(near, **BF16)
    decodes = [cluster.worker(far, rank=kvxferd.Rank(tp, 4), **BF16) for tp in range(4)]
    succeed(prefill.offer("r"), *(decode.fetch("r", prefill) for decode in decodes))
    for decode in decodes:
        decode.assert_holds(("r", TARGET, 0, TOKENS))
    assert far.metric("bytes_total") > 1.35 * far.metric("wire_bytes_total")


def test_a_damaged_frame_is_fetched_again(cluster, proxy_to):
    nodes = near, far, *_ = cluster.pair(BF16, transport="tcp", compression="always")
    for count, offset in enumerate((2, 60, 200, 5000), 1):  # header, pieces, and in the code
        (proxy := proxy_to(near)).flip(offset)
        gain(*nodes, source=proxy.address)
        assert proxy.data_connection_bytes.count(b"KVZ1") > 0
        assert far.metric("link_resumptions_total") == count


def test_the_cap_counts_what_crosses_and_auto_is_off_under_tls(cluster):
    files, capped = new_files("tls"), {"transport": "tcp", "send_rate_bytes_per_second": 2 << 20}
    near = guarded(cluster, files, allow_unauthenticated_peers=True, **capped)
    prefill = cluster.worker(near, **BF16)
    for far, compresses in (
        (cluster.daemon(transport="tcp"), True),
        (guarded(cluster, files, transport="tcp"), False),
        (guarded(cluster, files, transport="tcp", compression="always"), False),
    ):
        found = gain(near, far, prefill, decode := cluster.worker(far, **BF16))
        assert found > 1.1 if compresses else found < 1
    reloader(near)(compression="always")
    assert gain(near, far, prefill, decode) > 1.1


def test_shared_memory_is_never_compressed(cluster):
    assert gain(*cluster.pair(BF16, transport="shm", compression="always")) == 1


@pytest.fixture
def mooncake():
    with network_for("mooncake"):
        yield


def test_mooncake_carries_compressed_frames(mooncake, cluster):
    assert gain(*cluster.pair(BF16, transport="mooncake", compression="always")) > 1.4


@pytest.fixture
def private():
    with private_network():
        yield


def test_auto_compresses_on_a_slow_link(private, cluster):
    run("tc qdisc add dev lo root tbf rate 100mbit burst 256kb latency 50ms")
    nodes = cluster.pair(BF16 | LARGE, transport="tcp")
    gain(*nodes, (ALL, ALL), ALL_TOKENS)
    assert gain(*nodes, (ALL, ALL), ALL_TOKENS) > 1.3
