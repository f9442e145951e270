"""Version 1 of the wire format, spoken by a peer written from docs/protocol.md alone.

These bytes are what released daemons send: a change that breaks them needs a new version.
"""

import json
import socket
import struct

import pytest
from support.kv import CANARY
from support.waiting import PATIENCE, SETTLE, fail, succeed

from kvxferd._core.address import Address

SHAPE = {"layers": 2, "kv_heads": 1, "head_dim": 2, "block_size": 2}  # 4 bytes a token
PLANE = {"dtype": "bfloat16", "kv_heads": 1, "head_dim": 2, "order": "NHD"}
PARTY = {
    "model": "test/model",
    "name": "default",
    "rank": {"tp": 0, "tp_size": 1, "pp": 0, "pp_size": 1, "dp": 0, "dp_size": 1},
    "layout": {
        "layers": 2,
        "block_size": 2,
        "planes": [{"name": "k", **PLANE}, {"name": "v", **PLANE}],
    },
    "first_layer": 0,
    "layer_count": 2,
}
STREAMS = [(layer, plane, 12, 0) for layer in range(2) for plane in range(2)]


def crc32c(data):
    state = 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)
    return state ^ 0xFFFFFFFF


def frame(transfer, attempt, pieces, payload, share=0, cell=0):
    body = b"".join(struct.pack("<HHIQ", *piece) for piece in pieces) + payload
    fields = (len(pieces), len(payload), crc32c(body), transfer, attempt, share, cell)
    header = struct.pack("<4sIIIQQQI", b"KVX1", *fields)
    return header + struct.pack("<I", crc32c(header)) + body


def say(sock, **message):
    body = json.dumps(message).encode()
    sock.sendall(struct.pack("<I", len(body)) + body)


def read(sock, size):
    data = b""
    while len(data) < size and (more := sock.recv(size - len(data))):
        data += more
    return data


def hear(sock):
    return json.loads(read(sock, *struct.unpack("<I", read(sock, 4))))


@pytest.fixture
def dial(cleanup):
    def dial(daemon):
        return cleanup.enter_context(
            socket.create_connection(Address.parse(daemon.address), PATIENCE)
        )

    return dial


def test_a_version_1_receiver_gets_these_bytes(cluster, dial):
    daemon = cluster.daemon(transport="tcp")
    prefill = cluster.worker(daemon, shape=SHAPE)
    out = prefill.offer("r", [5, 2], tokens=3, tag=b"tag")
    control, lane = dial(daemon), dial(daemon)
    say(control, type="hello", versions=[1, 99], checksums=True, a_later_field=1)
    welcome = hear(control)
    token = welcome.pop("token")
    assert welcome == {
        "type": "welcome",
        "version": 1,
        "checksums": True,
        "carries": True,
        "local_socket": None,
    }
    say(lane, type="join", token=token)
    say(control, type="want", transfer=77, request="r", party=PARTY, have=0, tokens=3, tag="dGFn")
    views = [prefill.view(*plane) for plane in prefill.planes()]
    payload = b"".join(view[5].tobytes() + view[2, 0].tobytes() for view in views)
    found = read(lane, 48 + 4 * 16 + 48)
    attempt, share, cell = struct.unpack_from("<QQI", found, 24)
    assert found == frame(77, attempt, STREAMS, payload, share, cell)
    say(control, type="ping")
    assert hear(control) == {"type": "pong"}
    assert not out.done()
    say(control, type="ack", transfer=77)
    succeed(out)


class Source:
    """Plays the sending daemon for one receive of 3 tokens into blocks 5 and 2."""

    def __init__(self, cluster, cleanup):
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.decode = cluster.worker(cluster.daemon(connections_per_peer=1), shape=SHAPE)
        self.into = self.decode.fetch("r", f"127.0.0.1:{listener.getsockname()[1]}", [5, 2], 3)
        self.control = cleanup.enter_context(listener.accept()[0])
        assert hear(self.control) == {"type": "hello", "versions": [1, 2], "checksums": True}
        welcome = {"version": 1, "token": "t", "checksums": True, "carries": True}
        say(self.control, type="welcome", local_socket=None, **welcome)
        self.lane = cleanup.enter_context(listener.accept()[0])
        assert hear(self.lane) == {"type": "join", "token": "t"}
        want = hear(self.control)
        self.transfer = want.pop("transfer")
        assert want == {
            "type": "want",
            "request": "r",
            "party": PARTY,
            "have": 0,
            "tokens": 3,
            "tag": None,
        }

    def send(self, attempt, pieces, fill, size=None):
        size = sum(piece[2] for piece in pieces) if size is None else size
        self.lane.sendall(frame(self.transfer, attempt, pieces, bytes([fill]) * size))

    def assert_filled(self, value):
        for plane in self.decode.planes():
            view = self.decode.view(*plane)
            assert view[5].tobytes() + view[2, 0].tobytes() == bytes([value]) * 12
            assert (view != CANARY).sum() == 12


@pytest.fixture
def source(cluster, cleanup):
    return Source(cluster, cleanup)


def test_only_a_count_of_every_byte_makes_a_success(source):
    source.send(1, [*STREAMS[:3], (1, 1, 7, 5)], fill=1)
    source.send(1, [(1, 1, 4, 0)], fill=1)
    assert source.into.wait_layer(0, PATIENCE)
    assert not source.into.wait_layer(1, SETTLE)
    for byte in frame(source.transfer, 1, [(1, 1, 1, 4)], b"\x01"):
        source.lane.sendall(bytes([byte]))
    succeed(source.into)
    source.assert_filled(1)
    assert hear(source.control) == {"type": "ack", "transfer": source.transfer}


def test_a_new_attempt_starts_the_count_again_and_an_old_one_is_dropped(source):
    source.send(1, STREAMS[:2], fill=1)
    source.send(2, STREAMS[2:], fill=2)
    source.send(1, STREAMS, fill=1)
    assert source.into.wait_layer(1, PATIENCE)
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
    assert hear(source.control)["failure"]["reason"] == "protocol"


def test_a_sources_failure_comes_with_its_reason(source):
    failure = {"reason": "step_failed", "detail": "two\nlines"}
    say(source.control, type="fail", transfer=source.transfer, failure=failure)
    fail("step_failed", source.into, naming="two?lines")


def test_versions_with_nothing_in_common_are_both_named(cluster, dial):
    control = dial(cluster.daemon())
    say(control, type="hello", versions=[7, 8], checksums=True)
    assert "speaks [1, 2], its caller [7, 8]" in hear(control)["detail"]


def test_nonsense_closes_only_its_own_connection(cluster, dial, cleanup):
    near, _, prefill, decode = cluster.pair()
    out = prefill.offer("r")
    sized = lambda body: struct.pack("<I", len(body)) + body  # noqa: E731
    hello = sized(b'{"type": "hello", "versions": [1], "checksums": true}')
    want = {"type": "want", "transfer": 1, "request": "x", "have": 0, "tokens": 1, "tag": None}
    nonsense = [
        b"GET / HTTP/1.1\r\n\r\n",
        sized(b"\xff\xfe"),
        sized(b'{"type": "ping", "x": ' + b"[" * 30000),
        sized(b'{"type": "join", "token": "unknown"}'),
        sized(b'{"type": "ack", "transfer": 1}'),
        hello + hello,
        hello + sized(json.dumps({**want, "party": {**PARTY, "layer_count": 9}}).encode()),
        hello + 2 * sized(json.dumps({**want, "party": PARTY}).encode()),
    ]
    for data in nonsense:
        local = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        local.settimeout(PATIENCE)
        local.connect(near.socket)
        for sock in (dial(near), local):
            sock.sendall(data)
            assert len(read(sock, 10000)) < 10000  # it returns, so the daemon has closed
    succeed(decode.fetch("r", prefill), out)
