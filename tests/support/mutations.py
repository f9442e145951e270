"""Strategies that damage a valid conversation, and a connection that speaks the result."""

import contextlib
import copy
import json
import os
import socket
import struct
import zlib

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st

from support.waiting import WAIT_SECONDS

# These name things outside the daemon, which a test may not touch.
_PINNED = ("sources", "queue_key", "local_socket")
_EDGES = [2**n + d for n in (8, 12, 14, 16, 20, 28, 30, 31, 32, 47, 62, 63, 64) for d in (-1, 0)]
_NUMBERS = st.integers(-1, 9) | st.sampled_from(_EDGES)
_WORDS = st.sampled_from(
    ["", "r", "k", "HND", "uint8", "timeout", "counters", "ping", "x" * 513, "\0\n\u202e", "\ud800"]
)
_ANYTHING = _NUMBERS | _WORDS | st.sampled_from([None, True, 0.5, 1e308, [], {}, [[]], [0] * 70])


def fuzzing(examples):
    """`make fuzz` multiplies the examples and picks the seed."""
    options = settings(
        max_examples=examples * int(os.environ.get("KVXFERD_FUZZ_SCALE", 1)),
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    return lambda test: seed(int(os.environ.get("KVXFERD_FUZZ_SEED", 0)))(options(test))


def _places(value):
    """Each (container, key) below the value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if key not in _PINNED:
                yield value, key
                yield from _places(value[key])


def change_a_field(draw, message, anything=_ANYTHING):
    if not (places := list(_places(message))):
        return
    container, key = places[draw(st.integers(0, len(places) - 1))]
    how, old = draw(st.integers(0, 9)), container[key]
    if how == 9:
        del container[key]
    elif how == 8 and isinstance(container, list):
        container.insert(key, copy.deepcopy(old))
    elif how < 7 and type(old) in (int, str):  # of the same type, it gets past the decoder
        container[key] = draw(_NUMBERS if isinstance(old, int) else _WORDS)
    else:
        container[key] = copy.deepcopy(draw(anything))


@st.composite
def mutated(draw, conversation):
    """A step is (what to do, message). Steps get lost, repeated or swapped, and fields changed."""
    steps = [(act, json.loads(json.dumps(message))) for act, message in conversation]
    for _ in range(draw(st.integers(1, 3))):
        how = draw(st.integers(0, 9))
        at, to = (draw(st.integers(0, len(steps) - 1)) for _ in range(2))
        if how < 7:
            change_a_field(draw, steps[at][1])
        elif how == 7:
            steps.insert(to, copy.deepcopy(steps[at]))
        elif how == 8:
            steps.insert(to, steps.pop(at))
        else:
            del steps[at]
    return steps


class Talk:
    """A control connection. Each call raises ConnectionError once the daemon has ended it."""

    def __init__(self, sock):
        sock.settimeout(WAIT_SECONDS)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.checked = False
        self.heard = {}  # the latest message of each type

    def say(self, message, fds=(), **names):
        """A value "$name" stands for that one of `names`."""
        text = json.dumps(message)
        for name, value in names.items():
            text = text.replace(f'"${name}"', json.dumps(value))
        head = struct.pack("<I", len(body := text.encode()))
        if self.checked:
            head += struct.pack("<II", zlib.crc32(head), zlib.crc32(body))
        socket.send_fds(self.socket, [head + body], fds) if fds else self.socket.sendall(
            head + body
        )

    def hear(self):
        (size,) = struct.unpack_from("<I", self._read(12 if self.checked else 4))
        message = json.loads(self._read(size))
        self.heard[message["type"]] = message
        return message

    def hear_until(self, kind):
        while (message := self.hear())["type"] != kind:
            pass
        return message

    def catch_up(self):
        self.say({"type": "ping"})
        self.hear_until("pong")

    def hang_up(self):
        """Returns once the daemon has closed its end too."""
        with contextlib.suppress(ConnectionError):
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
            self.hear_until(None)

    def _read(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise ConnectionError("closed")
            data += more
        return data
