"""A peer written from docs/protocol.md alone, with code that shares none with ours."""

import json
import socket
import struct
import zlib

from support.kv import CANARY

SHAPE = {"layers": 2, "kv_heads": 1, "head_dim": 2, "block_size": 2}  # 4 bytes a token
PLANE = {"dtype": "bfloat16", "kv_heads": 1, "head_dim": 2, "order": "NHD"}
RANK_DESC = {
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


def frame(transfer, attempt, pieces, payload, share=0, cell=0, checked=True):
    body = b"".join(struct.pack("<HHIQ", *piece) for piece in pieces) + payload
    crc = crc32c(body if checked else body[: 16 * len(pieces)])
    fields = (len(pieces), len(payload), crc, transfer, attempt, share, cell)
    header = struct.pack("<4sIIIQQQI", b"KVX1", *fields)
    return header + struct.pack("<I", crc32c(header)) + body


def framed(checked, **message):
    body = json.dumps(message).encode()
    length = struct.pack("<I", len(body))
    return length + struct.pack("<II", zlib.crc32(length), zlib.crc32(body)) * checked + body


def say(sock, checked=False, **message):
    sock.sendall(framed(checked, **message))


def read(sock, size):
    data = b""
    while len(data) < size and (more := sock.recv(size - len(data))):
        data += more
    return data


def hear(sock, checked=False):
    length, checks = read(sock, 4), read(sock, 8 * checked)
    body = read(sock, *struct.unpack("<I", length))
    assert checks == struct.pack("<II", zlib.crc32(length), zlib.crc32(body)) * checked
    message = json.loads(body)
    return hear(sock, checked) if message == {"type": "ping"} else message


def hear_news(sock):
    """On a link: the next message that is not a count of ours."""
    while (message := hear(sock, True))["type"] == "heard":
        pass
    return message


class Source:
    """Plays the sending daemon for one receive of 3 tokens into blocks 5 and 2."""

    def __init__(self, cluster, cleanup, **settings):
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        daemon = cluster.daemon(connections_per_peer=1, **settings)
        self.decode = cluster.worker(daemon, shape=SHAPE)
        self.into = self.decode.fetch("r", f"127.0.0.1:{listener.getsockname()[1]}", [5, 2], 3)
        self.control = cleanup.enter_context(listener.accept()[0])
        hello = {"type": "hello", "versions": [3], "checksums": True}
        assert hear(self.control) == {**hello, "check": zlib.crc32(b"[[3],true,null]")}
        welcome = {"version": 3, "token": "t", "checksums": True, "carries": True}
        say(self.control, type="welcome", local_socket=None, **welcome)
        self.data_connection = cleanup.enter_context(listener.accept()[0])
        assert hear(self.data_connection) == {"type": "join", "token": "t"}
        want = hear_news(self.control)
        self.transfer = want.pop("transfer")
        assert want == {
            "type": "want",
            "request": "r",
            "party": RANK_DESC,
            "have": 0,
            "tokens": 3,
            "tag": None,
            "layout_version": 2,
        }

    def send(self, attempt, pieces, fill, size=None):
        size = sum(piece[2] for piece in pieces) if size is None else size
        self.data_connection.sendall(frame(self.transfer, attempt, pieces, bytes([fill]) * size))

    def assert_filled(self, value):
        for plane in self.decode.planes():
            view = self.decode.view(*plane)
            assert view[5].tobytes() + view[2, 0].tobytes() == bytes([value]) * 12
            assert (view != CANARY).sum() == 12
