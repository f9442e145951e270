"""The wire format, spoken by a peer written from docs/protocol.md alone.

These bytes are what released daemons send: a change that breaks them needs a new version.
"""

import fcntl
import json
import os
import socket
import struct
import zlib

import msgspec
import numpy as np
import pytest
from support.waiting import SETTLE, WAIT_SECONDS, fail, succeed
from support.wire import PLANE, RANK_DESC, SHAPE, STREAMS, Source, frame, hear, hear_news, read, say

import kvxferd
from kvxferd import _native


def test_a_receiver_gets_these_bytes(cluster, dial):
    daemon = cluster.daemon(transport="tcp")
    prefill = cluster.worker(daemon, shape=SHAPE)
    out = prefill.offer("r", [5, 2], tokens=3, tag=b"tag")
    control, data_connection = dial(daemon), dial(daemon)
    say(control, type="hello", versions=[3, 99], checksums=True, a_later_field=1)
    welcome = hear(control)
    token = welcome.pop("token")
    assert welcome == {
        "type": "welcome",
        "version": 3,
        "checksums": True,
        "carries": True,
        "local_socket": None,
        "check": zlib.crc32(f'[3,"{token}",true,true]'.encode()),
        "takes_presence": True,
        "takes_compress": True,
    }
    say(data_connection, type="join", token=token)
    say(
        control,
        True,
        type="want",
        transfer=77,
        request="r",
        party=RANK_DESC,
        have=0,
        tokens=3,
        tag="dGFn",
    )
    views = [prefill.view(*plane) for plane in prefill.planes()]
    payload = b"".join(view[5].tobytes() + view[2, 0].tobytes() for view in views)
    found = read(data_connection, 48 + 4 * 16 + 48)
    attempt, share, cell = struct.unpack_from("<QQI", found, 24)
    assert found == frame(77, attempt, STREAMS, payload, share, cell)
    say(control, True, type="ping")
    assert hear_news(control) == {"type": "pong"}
    assert not out.done()
    say(control, True, type="ack", transfer=77)
    succeed(out)


def test_a_receiver_resumes_its_link(cluster, dial):
    daemon = cluster.daemon(transport="tcp")
    prefill, lost, lost_data_connection = (
        cluster.worker(daemon, shape=SHAPE),
        dial(daemon),
        dial(daemon),
    )
    out = prefill.offer("r", [5, 2], tokens=3)
    say(lost, type="hello", versions=[3], checksums=True)
    token = hear(lost)["token"]
    say(lost_data_connection, type="join", token=token)
    say(
        lost,
        True,
        type="want",
        transfer=7,
        request="r",
        party=RANK_DESC,
        have=0,
        tokens=3,
        tag=None,
    )
    attempt, share, cell = struct.unpack_from(
        "<QQI", read(lost_data_connection, 48 + 4 * 16 + 48), 24
    )

    control, data_connection = dial(daemon), dial(daemon)
    say(control, type="hello", versions=[3], checksums=True, resume=token)
    assert hear(control).items() >= {"token": token, "resumptions": 1}.items()
    say(late := dial(daemon), type="join", token=token)
    assert read(late, 1) == b""
    say(data_connection, type="join", token=token, resumptions=1)
    say(control, True, type="heard", count=0)
    assert hear(control, True) == {"type": "heard", "count": 1}
    say(control, True, type="missing", transfer=7, stream=7, attempt=attempt, gaps=[[1, 0, 8]])
    token_2 = prefill.view(1, "k")[2, 0].tobytes()
    assert read(data_connection, 48 + 16 + 4) == frame(
        7, attempt, [(1, 0, 4, 8)], token_2, share, cell
    )
    say(control, True, type="ack", transfer=7)
    succeed(out)


def test_a_local_socket_that_is_not_the_sources_is_not_used(cluster, cleanup):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    squatter = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    squatter.bind(f"\0kvxferd-peer-{(name := os.urandom(8).hex())}")
    squatter.listen()
    decode = cluster.worker(cluster.daemon(connections_per_peer=1), shape=SHAPE)
    decode.fetch("r", f"127.0.0.1:{listener.getsockname()[1]}", [5, 2], 3)
    welcome = {"version": 3, "checksums": True, "carries": True, "local_socket": name}
    controls = []
    for door, token in ((listener, "a" * 48), (squatter, "b" * 48)):
        controls.append(control := cleanup.enter_context(door.accept()[0]))
        control.settimeout(WAIT_SECONDS)
        assert hear(control)["type"] == "hello"
        say(control, type="welcome", token=token, **welcome)
    assert controls[1].recv(1) == b""
    assert hear(controls[0], True)["type"] == "want"


@pytest.mark.parametrize("resumed", [False, True])
def test_a_link_outlives_a_break_that_comes_before_its_data_connections(cluster, dial, resumed):
    daemon = cluster.daemon(transport="tcp", heartbeat_timeout_seconds=30)
    say(control := dial(daemon), type="hello", versions=[3], checksums=True)
    again = {"type": "hello", "versions": [3], "checksums": True, "resume": hear(control)["token"]}
    if resumed:
        say(control := dial(daemon), **again)
        hear(control)
    say(control, True, **({"type": "heard", "count": 0} if resumed else {"type": "ping"}))
    hear(control, True)
    control.sendall(bytes(12))  # a length that fails its checksum
    assert control.recv(1) == b""
    say(control := dial(daemon), **again)
    assert hear(control)["type"] == "welcome"


def test_a_rank_descriptor_describes_its_planes_so():
    Plane, common = kvxferd.Plane, {"kv_heads": 2, "dtype": "int8", "window": 9}
    k, v = (Plane.per_token(name, head_dim=4, **common) for name in "kv")
    attention = [Plane.interleaved("kv", [k, v]), Plane.per_block("s", **common)]
    state = Plane.state("conv", shape=[3, 6], dtype="int8", axis=1, parts=[2, (2, 2)])
    packed = Plane.opaque("p", shape=[5], dtype="int8", format="nz", shards=2, group="g")
    layout = kvxferd.Layout.of([attention, [], [state, packed]], block_size={"window": 4, "g": 8})
    base = {"dtype": "int8", "kv_heads": 2, "head_dim": 1, "order": "NHD"}
    halves, parts = [["k", 2, 4], ["v", 2, 4]], [["0", 2, 1], ["1", 2, 2]]
    assert json.loads(msgspec.json.encode(layout)) == {
        "layers": 3,
        "block_size": 4,
        "planes": [
            dict(base, name="kv", head_dim=4, form="interleaved", window=9, sections=halves),
            dict(base, name="s", form="blocks", window=9),
            dict(base, name="conv", kv_heads=1, form="state", sections=parts, shape=[3, 6], axis=1),
            dict(base, name="p", form="opaque", group="g", shape=[5], format="nz"),
        ],
        "layer_planes": [[0, 1], [], [2, 3]],
        "block_sizes": [["g", 8]],
    }


def test_a_peer_hears_the_reason_of_a_failed_load(cluster, dial):
    daemon = cluster.daemon(transport="tcp")
    prefill, control = cluster.worker(daemon, shape=SHAPE), dial(daemon)
    prefill.load([b"absent"], blocks=[5])
    fail("evicted", prefill.offer("r", [5, 2], tokens=3))
    say(control, type="hello", versions=[3], checksums=True)
    say(dial(daemon), type="join", token=hear(control)["token"])
    say(
        control,
        True,
        type="want",
        transfer=7,
        request="r",
        party=RANK_DESC,
        have=0,
        tokens=3,
        tag=None,
    )
    assert hear_news(control)["failure"]["reason"] == "evicted"


def test_a_registered_caches_kv_is_in_the_frames_on_one_host(cluster, dial, cleanup):
    daemon = cluster.daemon()
    engine = cleanup.enter_context(kvxferd.connect(daemon.socket, model=RANK_DESC["model"]))
    shape = {**SHAPE, "dtype": "float16"}
    planes = np.arange(32, dtype=np.float16).reshape(2, 2, 2, 2, 1, 2)
    engine.register(kvxferd.Layout.attention(**shape), [{"k": k, "v": v} for k, v in planes])
    engine.send("r", blocks=[0, 1], tokens=3)
    say(remote := dial(daemon), type="hello", versions=[3], checksums=True)
    name = hear(remote)["local_socket"]
    control, data_connection = (
        cleanup.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2)
    )
    for sock in (control, data_connection):
        sock.settimeout(WAIT_SECONDS)
        sock.connect(f"\0kvxferd-peer-{name}")
    say(control, type="hello", versions=[3], checksums=True)
    say(data_connection, type="join", token=hear(control)["token"])
    party = json.loads(json.dumps(RANK_DESC).replace("bfloat16", "float16"))
    say(
        control, True, type="want", transfer=7, request="r", party=party, have=0, tokens=3, tag=None
    )
    found, payload = read(data_connection, 48 + 4 * 16 + 48), planes.reshape(4, 8)[:, :6].tobytes()
    attempt, _, cell = struct.unpack_from("<QQI", found, 24)
    assert found == frame(7, attempt, STREAMS, payload, 0, cell, checked=False)


def test_a_stream_in_another_order_is_offered_first(cluster, dial):
    daemon = cluster.daemon(transport="tcp")
    prefill = cluster.worker(
        daemon, shape={**SHAPE, "kv_heads": 2, "block_size": 4, "order": "HND"}
    )
    prefill.offer("r", [5, 2], tokens=5)
    planes = [{"name": name, **PLANE, "kv_heads": 2, "order": "HND"} for name in "kv"]
    layout = {"layers": 2, "block_size": 6, "planes": planes}
    party = {**RANK_DESC, "layout": layout, "first_layer": 1, "layer_count": 1}
    control, data_connection = dial(daemon), dial(daemon)
    say(control, type="hello", versions=[3], checksums=True)
    say(data_connection, type="join", token=hear(control)["token"])
    say(
        control, True, type="want", transfer=7, request="r", party=party, have=1, tokens=5, tag=None
    )
    offer = hear_news(control)
    assert (offer["type"], offer["transfer"], offer["party"]["layer_count"]) == ("offer", 7, 2)
    say(control, True, type="accept", transfer=7, offer=offer["offer"], stream=8)
    views = [prefill.view(1, plane) for plane in "kv"]
    tiles = [tile for view in views for tile in (view[5, 1:2], view[5, 2:4], view[2, :1])]
    payload = b"".join(tile.swapaxes(0, 1).tobytes() for tile in tiles)
    found = read(data_connection, 48 + 2 * 16 + 64)
    attempt, share, cell = struct.unpack_from("<QQI", found, 24)
    assert found == frame(8, attempt, [(0, 0, 32, 0), (0, 1, 32, 0)], payload, share, cell)


@pytest.mark.parametrize("second", [{"tp": 1, "tp_size": 2}, {"tp": 1, "tp_size": 3}])
def test_a_reused_number_or_an_impossible_party_ends_only_the_link(cluster, dial, second):
    daemon, shape = cluster.daemon(transport="tcp"), {**SHAPE, "kv_heads": 4}
    prefill, control = cluster.worker(daemon, shape=shape), dial(daemon)
    out, bystander = prefill.offer("r", [5, 2], tokens=3), prefill.offer("other", [1], tokens=2)
    layout = {**RANK_DESC["layout"], "planes": [{"name": n, **PLANE, "kv_heads": 4} for n in "kv"]}
    say(control, type="hello", versions=[3], checksums=True)
    say(dial(daemon), type="join", token=hear(control)["token"])
    daemon.await_metric("open_transfers", 2)
    for rank in ({"tp_size": 2}, second):
        party = {**RANK_DESC, "layout": layout, "rank": {**RANK_DESC["rank"], **rank}}
        say(
            control,
            True,
            type="want",
            transfer=1,
            request="r",
            party=party,
            have=0,
            tokens=3,
            tag=None,
        )
        if rank is not second:
            say(control, True, type="ack", transfer=1)
    fail("protocol", out)
    decode = cluster.worker(daemon, name="decode", shape=shape)
    succeed(decode.fetch("other", daemon, [3], 2), bystander)


@pytest.mark.parametrize("versions", [[1], [1, 2]])
def test_a_client_before_version_3_is_refused_with_both_lists(cluster, versions):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(WAIT_SECONDS)
        client.connect(cluster.daemon().socket)
        who = {"model": RANK_DESC["model"], "name": "old", "rank": RANK_DESC["rank"]}
        say(client, type="attach", versions=versions, signals="client", queue_key=None, **who)
        assert f"the daemon speaks [3, 4, 5], its caller {versions}" in hear(client)["detail"]


def test_a_version_3_client_is_served(cluster, cleanup):
    daemon = cluster.daemon()
    client = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    client.settimeout(WAIT_SECONDS)
    client.connect(daemon.socket)

    def memory(content):
        fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
        cleanup.callback(os.close, fd)
        os.write(fd, content)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return fd

    def say_with_memory(*contents, **message):
        body, fds = json.dumps(message).encode(), list(map(memory, contents))
        socket.send_fds(client, [struct.pack("<I", len(body)) + body], fds)

    control_table = (bytes(128) + struct.pack("<Q", 9 << 12)).ljust(128 + 16384 * 128, b"\0")
    who = {"model": RANK_DESC["model"], "name": "old", "rank": RANK_DESC["rank"]}
    say_with_memory(
        control_table, type="attach", versions=[3], signals="client", queue_key=None, **who
    )
    assert hear(client)["version"] == 3
    pool, progress = b"\x07" * 4 * 4096, bytes(_native.DEVICE_PROGRESS_BYTES)
    say_with_memory(pool, progress, type="map", party={**RANK_DESC, **who}, blocks=8)
    assert hear(client) == {"type": "mapped"}
    call = {"request": "r", "blocks": [5, 2], "tokens": 3, "tag": None, "timeout": None}
    say(client, type="send", handle=9, cell=0, written=0, **call)
    say(client, type="stepbegin", step=1, reaches=[[9, 3]])
    say(client, type="stepend", step=1)
    decode = cluster.worker(daemon, shape=SHAPE)
    succeed(decode.fetch("r", daemon, [0, 1], 3))
    assert hear(client) == {"type": "ended", "handle": 9, "failure": None}
    assert [(decode.view(*plane) == 7).sum() for plane in decode.planes()] == [12] * 4


@pytest.fixture
def source(cluster, cleanup):
    return Source(cluster, cleanup)


def test_only_a_count_of_every_byte_makes_a_success(source):
    source.send(1, [*STREAMS[:3], (1, 1, 7, 5)], fill=1)
    source.send(1, [(1, 1, 4, 0)], fill=1)
    assert source.into.wait_layer(0, WAIT_SECONDS)
    assert not source.into.wait_layer(1, SETTLE)
    for byte in frame(source.transfer, 1, [(1, 1, 1, 4)], b"\x01"):
        source.data_connection.sendall(bytes([byte]))
    succeed(source.into)
    source.assert_filled(1)
    assert hear_news(source.control) == {"type": "ack", "transfer": source.transfer}


def test_a_new_attempt_starts_the_count_again_and_an_old_one_is_dropped(source):
    source.send(1, STREAMS[:2], fill=1)
    source.send(2, STREAMS[2:], fill=2)
    source.send(1, STREAMS, fill=1)
    assert source.into.wait_layer(1, WAIT_SECONDS)
    assert not source.into.wait_layer(0, SETTLE)
    source.send(2, STREAMS[:2], fill=2)
    succeed(source.into)
    source.assert_filled(2)


@pytest.mark.parametrize(
    ("pieces", "size"),
    [
        ([(0, 0, 12, 0)] * 4, None),  # enough bytes, but the same ones
        ([(2, 0, 12, 0)], None),
        ([(0, 2, 12, 0)], None),
        ([(0, 0, 13, 0)], None),
        ([(0, 0, 8, 2**64 - 4)], None),
        ([(0, 0, 12, 0)], 11),
    ],
)
def test_a_frame_that_contradicts_the_request_fails_it_and_writes_nothing(source, pieces, size):
    source.send(1, pieces, fill=1, size=size)
    fail("protocol", source.into)
    source.decode.assert_holds()
    assert hear_news(source.control)["failure"]["reason"] == "protocol"


def test_a_sources_failure_comes_with_its_reason(source):
    failure = {"reason": "step_failed", "detail": "two\nlines"}
    say(source.control, True, type="fail", transfer=source.transfer, failure=failure)
    fail("step_failed", source.into, naming="two?lines")


def test_a_data_connection_of_an_ended_link_gets_nothing_that_it_could_take_for_a_frame(
    cluster, dial
):
    data_connection = dial(cluster.daemon())
    say(data_connection, type="join", token="of a link that has ended")
    assert data_connection.recv(1) == b""
