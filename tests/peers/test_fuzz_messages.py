"""Valid conversations with a real daemon, mutated. It must go on serving everybody else."""

import contextlib
import itertools
import mmap
import os
import select
import socket
import struct

import numpy as np
import pytest
from hypothesis import given
from support.cluster import new_cluster
from support.kv import CANARY
from support.mutations import Talk, fuzzing, mutated
from support.waiting import WAIT_SECONDS, succeed
from support.wire import PLANE, RANK_DESC, SHAPE, STREAMS, frame

from kvxferd import _native
from kvxferd._core.address import Address
from kvxferd._memory import sealed_memfd

FAILURE = {"reason": "cancelled", "detail": "why"}
KEY = "A" * 22 + "=="
RING_BYTES = 1 << 16


def said(act, kind, **fields):
    return act, {"type": kind, **fields}


class Target:
    """A daemon with two bystanders, and a rank that the mutated peers talk about."""

    def __init__(self, cluster):
        settings = {"pool": {"host_bytes": "1MiB"}, "connections_per_peer": 1}
        self._cluster, self._numbers = cluster, itertools.count()
        self.daemon = cluster.daemon(queue={"path": str(cluster.folder)}, **settings)
        self._attach()

    def _attach(self):
        options = {"blocks": 8, "shape": SHAPE}
        self.rank = self._cluster.worker(self.daemon, **options)
        self._near, self._far = (
            self._cluster.worker(self.daemon, model="bystander", name=n, **options) for n in "ab"
        )
        self._logged = 0

    @contextlib.contextmanager
    def example(self):
        if self.daemon.process.poll() is not None:  # the example before has ended it
            self._cluster.close_workers()
            self.daemon.start()
            self._attach()
        self.request = f"request {next(self._numbers)}"
        with contextlib.ExitStack() as self.stack:
            yield
            self.serve_the_bystanders()
        self.serve_the_bystanders()

    def serve_the_bystanders(self):
        id = f"bystander {next(self._numbers)}"
        transfers = self._near.offer(id, [1, 0], 3), self._far.fetch(id, self.daemon, [2, 3], 3)
        ended = [transfer.wait(WAIT_SECONDS) for transfer in transfers]
        with self.daemon.log_path.open() as log:
            log.seek(self._logged)
            news, self._logged = log.read(), log.tell()
        if '"error"' in news or "Traceback" in news:
            self.daemon.kill()
            pytest.fail(news[-2000:])
        assert all(ended)
        succeed(*transfers)
        self._far.assert_holds((id, [2, 3], 0, 3))

    def dial(self, local=False):
        if not local:
            sock = socket.create_connection(Address.parse(self.daemon.address))
            return Talk(self.stack.enter_context(sock))
        sock = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        sock.connect(self.daemon.socket)
        return Talk(sock)

    def memory(self, size):
        self.stack.callback(os.close, fd := sealed_memfd("test", size))
        return fd, mmap.mmap(fd, size)


@pytest.fixture(scope="module")
def target():
    with new_cluster() as cluster:
        yield Target(cluster)


WHO = {"model": "$model", "name": "default", "rank": {**RANK_DESC["rank"], "dp_size": 2}}
CALL = {"tag": "dGFn", "timeout": 60, "after": 0}
MOVE = {"request": "$request", "tokens": 3, "more_blocks": [], **CALL}
MAP = said("map", "map", party={**RANK_DESC, **WHO}, blocks=8, ring_bytes=None, more_blocks=[])
CLIENT = [
    said("attach", "attach", versions=[3], signals="client", queue_key=None, **WHO),
    MAP,
    said("call", "send", handle=1, cell=0, blocks=[1], written=2, loads=[], **MOVE),
    said("call", "receive", handle=2, cell=1, sources=["$source"], blocks=[5, 2], have=0, **MOVE),
    said("call", "save", handle=3, cell=2, keys=KEY, blocks=[1],
         first_block=0, slot=0, loads=[], **CALL),
    said("call", "restart", handle=1, ticket=5),
    said("call", "extend", handle=1, blocks=[1, 0], loads=[], more_blocks=[]),
    said("call", "stepbegin", step=1, reaches=[[1, 3], [3, 3]],
         run=1, chunks=[[0, 0, 3]], counter=1),
    said("call", "stepend", step=1, after=0),
    said("call", "lookup", number=1, keys=KEY),
    said("call", "load", handle=4, cell=3, keys=KEY, blocks=[6], readers=[3], **CALL),
    said("call", "cancel", handle=3, failure=FAILURE),
]  # fmt: skip
STAGED_CLIENT = [
    CLIENT[0],
    ("map", {**MAP[1], "ring_bytes": RING_BYTES}),
    *CLIENT[2:],
    said("call", "borrow", loan=1),
]


def play_client(target, steps):
    """Returns the blocks that were written."""
    control_table_fd, control_table = target.memory(_native.CONTROL_TABLE_BYTES)
    for cell, ticket in enumerate((5, 2, 3, 4)):
        struct.pack_into("<Q", control_table, 128 + 128 * cell, ticket << 12)
    pool_fd, pool = target.memory(_native.ring_file_bytes(RING_BYTES, _native.RingUse.OWN))
    blocks = np.frombuffer(pool, np.uint8, 4 * 4096).reshape(4, -1, 8)
    if mapped := MAP in steps:
        blocks[:], blocks[:, :2] = CANARY, 7
    fds = {
        "attach": [control_table_fd],
        "map": [pool_fd, target.memory(_native.DEVICE_PROGRESS_BYTES)[0]],
    }
    names = {"model": target.request, "request": target.request, "source": target.daemon.address}
    talk = target.dial(local=True)
    with contextlib.suppress(ConnectionError):
        for act, message in steps:
            talk.say(message, fds.get(act, ()), **names)
        talk.catch_up()
        target.serve_the_bystanders()  # on the same link, which gives its frames time to come
        talk.catch_up()
    talk.hang_up()
    written = (blocks[:, 2:] != CANARY).any(axis=(0, 2)).nonzero()[0] + 2
    return set(written.tolist()) if mapped else set()


@fuzzing(150)
@given(mutated(CLIENT) | mutated(STAGED_CLIENT))
def test_a_clients_calls(target, steps):
    tables = [m.get("blocks") for _, m in steps if m.get("type") in ("receive", "load")]
    granted = [block for table in tables if isinstance(table, list) for block in table]
    with target.example():
        written = play_client(target, steps)
    if [message for act, message in steps if act == "map"] == [MAP[1]]:
        assert all(block in granted for block in written)


OPERATOR = [
    said("ask", "status", versions=[2]),
    said("ask", "flush", versions=[1, 2], model="nobody's"),
    said("ask", "cancelmatching", versions=[3], requests=["r"], model="m", older_than_seconds=99),
    said("ask", "record", versions=[2], seconds=1),
    said("ask", "status", versions=[2]),
]


def play_operator(target, steps):
    talk = target.dial(local=True)
    with contextlib.suppress(ConnectionError):
        for _, message in steps:
            talk.say(message)
            talk.hear()
    talk.hang_up()
    return talk.heard


@fuzzing(20)
@given(mutated(OPERATOR))
def test_an_operators_commands(target, steps):
    with target.example():
        play_operator(target, steps)


# One stage of two, so that its part is offered first.
STAGE = {**RANK_DESC, "rank": {**RANK_DESC["rank"], "pp_size": 2}, "layer_count": 1}
HND = {"layers": 2, "block_size": 3, "planes": [{"name": n, **PLANE, "order": "HND"} for n in "kv"]}
HELLO = {"versions": [1, 3], "checksums": True}
PULL = {"request": "$request", "have": 0, "tokens": 3, "tag": None}
RECEIVER = [
    said("hello", "hello", **HELLO),
    said("join", "join", token="$token"),
    said("say", "want", transfer=1, party={**STAGE, "layout": HND}, **PULL),
    said("say", "accept", transfer=1, offer="$offer", stream=2),
    said("say", "heard", count=0),
    said("hello", "hello", resume="$token", **HELLO),
    said("join", "join", token="$token", resumptions=1),
    said("say", "heard", count=0),
    said("say", "missing", transfer=1, stream=2, attempt=1, gaps=[[0, 0, 4], [0, 1, 0]]),
    said("say", "ack", transfer=1),
    said("say", "detached", party={**STAGE, "rank": {**STAGE["rank"], "pp": 1}}, failure=FAILURE),
    said("say", "fail", transfer=1, failure=FAILURE),
    said("say", "shared", share=1),
    said("say", "goodbye", failure=FAILURE),
]


def play_receiver(target, steps):
    """Returns the send, and the latest control connection."""
    out = target.rank.offer(target.request, [5, 2], 3)
    target.rank.hits("once this is answered, the daemon has the send")
    talk, names = target.dial(), {"request": target.request, "token": "none", "offer": 1}
    for act, message in steps:
        with contextlib.suppress(ConnectionError):
            if act == "join":
                target.dial().say(message, **names)
            elif act == "hello":
                (talk := target.dial()).say(message, **names)
                welcome = talk.hear()
                talk.checked = welcome.get("version", 0) >= 3
                names["token"] = welcome.get("token", names["token"])
            else:
                talk.say(message, **names)
            talk.catch_up()
            names["offer"] = talk.heard.get("offer", names)["offer"]
    return out, talk


@fuzzing(100)
@given(mutated(RECEIVER))
def test_a_receiving_daemons_messages(target, steps):
    with target.example():
        target.rank.reset()
        out, _ = play_receiver(target, steps)
        out.cancel()
        assert out.wait(WAIT_SECONDS)
        target.rank.assert_holds((target.request, [5, 2], 0, 3))


WELCOME = said(
    "welcome", "welcome", version=3, token="t", checksums=True, carries=True, local_socket=None
)
LATER_STAGE = {**STAGE, "rank": {**STAGE["rank"], "pp": 1}, "first_layer": 1}
SOURCE = [
    WELCOME,
    said("say", "offer", transfer="$transfer", offer=1, party=STAGE),
    ("frame", {"attempt": 1, "pieces": STREAMS[:1]}),
    said("say", "heard", count=1),
    ("break", {}),
    WELCOME,
    said("say", "heard", count=1),
    ("frame", {"attempt": 1, "pieces": STREAMS[:2]}),
    said("say", "offer", transfer="$transfer", offer=2, party=LATER_STAGE),
    ("frame", {"attempt": 2, "pieces": STREAMS[:2]}),
    said("say", "fail", transfer=1 << 40, failure=FAILURE),
]


class Source:
    """Plays the daemon that the target dials."""

    def __init__(self, target):
        self._stack = target.stack
        self._listener = target.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.into = target.rank.fetch(target.request, address, [5, 2], 3)
        self._talk = self._data_connection = None
        self._transfer = self._stream = 1
        self._dialled = True

    def play(self, steps):
        for act, message in steps:
            with contextlib.suppress(ConnectionError):
                if act == "welcome" and self._dialled:
                    self._welcome(message)
                elif not self._dialled:
                    self._do(act, message)

    def _accept(self):
        while not select.select([self._listener], [], [], 0.002)[0]:
            if self.into.done():
                raise ConnectionError("it will not dial again")
        (talk := Talk(self._stack.enter_context(self._listener.accept()[0]))).hear()
        return talk

    def _welcome(self, message):
        (talk := self._accept()).say(message)
        data_connection = self._accept()
        if "hello" in data_connection.heard:  # it did not like the welcome, and tries again
            data_connection.socket.close()
            return
        self._data_connection, self._talk, self._dialled = data_connection, talk, False
        talk.checked = message.get("version") == 3
        self._catch_up()

    def _do(self, act, message):
        if act == "break":
            self._data_connection.socket.close()
            self._dialled = True
            return
        if act == "frame":
            with contextlib.suppress(struct.error, KeyError, TypeError, IndexError):
                size = min(max(sum(piece[2] for piece in message["pieces"]), 1), 99)
                data = frame(self._stream, message["attempt"], message["pieces"], bytes(size))
                self._data_connection.socket.sendall(data)
        else:
            self._talk.say(message, transfer=self._transfer)
        self._catch_up()

    def _catch_up(self):
        self._talk.catch_up()
        self._transfer = self._talk.heard.get("want", {}).get("transfer", self._transfer)
        self._stream = self._talk.heard.get("accept", {}).get("stream", self._stream)


@fuzzing(100)
@given(mutated(SOURCE))
def test_a_sending_daemons_messages_and_frames(target, steps):
    with target.example():
        target.rank.reset()
        (source := Source(target)).play(steps)
        source.into.cancel()
        assert source.into.wait(WAIT_SECONDS)
        target.rank.write("r", [5, 2], 0, 3)
        target.rank.assert_holds(("r", [5, 2], 0, 3))


def test_the_conversations_are_valid_before_they_are_mutated(target):
    with target.example():
        assert any(play_client(target, CLIENT) >= {5, 2} for _ in range(20))
        assert set(play_operator(target, OPERATOR)) >= {"standings", "flushed", "cancelled"}
    with target.example():
        out, talk = play_receiver(target, RECEIVER)
        assert out.wait(WAIT_SECONDS)
        assert "why" in out._state.failure.detail
        assert set(talk.heard) >= {"welcome", "heard", "offer"}
    with target.example():
        (source := Source(target)).play(SOURCE)
        succeed(source.into)
