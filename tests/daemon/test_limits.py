"""Past each limit comes a refusal that names it, and the daemon goes on."""

import contextlib
import json
import resource
import socket
import struct
import sys

import pytest
from support.fixtures import fixed
from support.mutations import Talk
from support.waiting import LIMIT, fail, succeed
from support.wire import PLANE, RANK_DESC, Source, frame

from kvxferd import Rank, _native
from kvxferd._core import limits
from kvxferd._core.address import Address
from kvxferd._core.protocol.framing import ProtocolError, unpack_rank_desc
from kvxferd._memory import sealed_memfd

transport = fixed("tcp")


@pytest.fixture
def connect(nodes, cleanup):
    """To the daemon's Unix socket, or else to its port."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)

    def connect(local=True):
        sock = cleanup.enter_context(socket.socket(socket.AF_UNIX if local else socket.AF_INET))
        sock.connect(nodes.near.socket if local else Address.parse(nodes.near.address))
        return Talk(sock)

    return connect


def attach(talk, rank=None):
    who = {"model": "m", "name": "default", "rank": rank, "signals": "client", "queue_key": None}
    with open(sealed_memfd("board", 128 + 128 * 16384), "rb") as control_table:
        talk.say({"type": "attach", "versions": [3], **who}, [control_table.fileno()])
    return talk.hear()


def test_idle_connections_give_way_and_lock_no_rank_out(nodes, connect):
    idle = [connect() for _ in range(1025)]
    assert "keeps 1024 connections" in idle[0].hear()["detail"]
    succeed(nodes.prefill().offer("r"), nodes.decode().fetch("r", nodes.near))


def test_the_rank_past_the_limit_is_refused_and_an_operator_is_still_heard(connect):
    answers = [attach(connect()) for _ in range(1025)]
    assert "serves 1024 ranks" in answers.pop()["detail"]
    assert {answer["type"] for answer in answers} == {"attached"}
    (operator := connect()).say({"type": "status", "versions": [2]})
    assert operator.hear()["type"] == "standings"


def mapped(talk, **fields):
    """Attaches a rank, and returns the answer to its map."""
    attach(talk, RANK_DESC["rank"])
    call = {"type": "map", "party": {**RANK_DESC, "model": "m"}, "blocks": 8, **fields}
    sizes = _native.ring_file_bytes(1 << 16, _native.RingUse.OWN), _native.DEVICE_PROGRESS_BYTES
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(sealed_memfd("test", size), "rb")) for size in sizes]
        talk.say(call, [file.fileno() for file in files])
    return talk.hear()


def refusal(talk, calls):
    with contextlib.suppress(ConnectionError):
        for call in calls:
            talk.say(call)
        talk.say({"type": "ping"})
    return talk.hear().get("detail", "")


def send(handle, **fields):
    call = {"type": "send", "handle": handle, "cell": 0, "request": str(handle), "blocks": [0]}
    return {**call, "tokens": 1, "written": 0, "tag": None, "timeout": None, **fields}


@pytest.mark.parametrize(("local", "limit"), [(True, 16 << 20), (False, 64 << 10)])
def test_a_message_is_refused_by_its_length_alone(connect, local, limit):
    (talk := connect(local)).socket.sendall(struct.pack("<I", limit + 1))
    assert f"over the limit of {limit}" in str(talk.hear())


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        (lambda: [send(1, request="x" * 513)], "length <= 512"),
        (lambda: map(send, range(1, 16386)), "16384 transfers"),
        (
            lambda: [send(1), {"type": "extend", "handle": 1, "blocks": [0] * (1 << 20)}],
            "1048576 blocks",
        ),
        (
            lambda: [
                send(1),
                *({"type": "stepbegin", "step": n, "reaches": [[1, 1]]} for n in range(1, 65538)),
            ],
            "65536 steps",
        ),
        (
            lambda: [{"type": "stepend", "step": 1, "after": 1}] * ((1 << 18) + 1),
            "262144 calls may wait",
        ),
    ],
    ids=["id", "transfers", "table", "steps", "calls behind the device"],
)
def test_the_daemon_holds_a_client_to_its_limits(connect, calls, words):
    assert mapped(talk := connect()) == {"type": "mapped"}
    assert words in refusal(talk, calls())


def test_a_seventeenth_data_connection_is_refused(connect):
    (control := connect(False)).say({"type": "hello", "versions": [3], "checksums": True})
    join = {"type": "join", "token": control.hear()["token"]}
    control.checked = True
    for _ in range(17):
        (data_connection := connect(False)).say(join)
        control.catch_up()
        control.catch_up()  # one turn of the loop accepts it, and the next reads it
    assert "16 data connections" in data_connection.hear()["detail"]


def test_a_frame_of_too_many_pieces_is_refused_by_its_header_alone(cluster, cleanup):
    source = Source(cluster, cleanup, heartbeat_timeout_seconds=LIMIT)
    source.data_connection.sendall(frame(source.transfer, 1, [(0, 0, 1, 0)] * 257, b"x")[:48])
    fail("checksum", source.into, naming="1 to 256 pieces and 1 to 524288 bytes")
    source.decode.assert_holds()


def test_dp_ranks_past_the_limit_share_one_label(cluster):
    daemon, options = cluster.daemon(), {"blocks": 1, "shape": {"layers": 1}}
    prefill = cluster.worker(daemon, name="prefill", **options)
    for dp in range(66):
        decode = cluster.worker(daemon, rank=Rank(dp=dp, dp_size=4096), **options)
        succeed(prefill.offer("r", [0], 1), decode.fetch("r", daemon, [0], 1))
        decode.close()
        if dp == 63:
            daemon.samples()  # labels are given out at a scrape
    samples = daemon.samples()
    assert {s.labels["dp"] for s in samples if "dp" in s.labels} == {*map(str, range(64)), "other"}
    assert daemon.metric("dp_bytes_total", dp="other", direction="receive") == 2 * 512
    assert len([s for s in samples if "dp" not in s.labels]) + 65 * 9 <= 1000


@pytest.mark.parametrize("layer_count", [64, 65], ids=["valid", "refused"])
def test_what_is_kept_of_peers_layouts_is_bounded_by_its_size(monkeypatch, layer_count):
    """Each of these has 64 different layers of 16 planes, and leaves some 3,000 objects."""
    monkeypatch.setattr(limits, "CACHED_RANK_DESC_BYTES_MAX", 2 << 20)
    planes = [{"name": f"p{number}", **PLANE} for number in range(64)]
    listed = [[(layer + at) % 64 for at in range(16)] for layer in range(64)]
    before = sys.getallocatedblocks()
    for size in range(1, 21):
        layout = {"layers": 64, "block_size": size, "planes": planes, "layer_planes": listed}
        packed = json.dumps({**RANK_DESC, "layout": layout, "layer_count": layer_count}).encode()
        with pytest.raises(ProtocolError) if layer_count > 64 else contextlib.nullcontext():
            unpack_rank_desc(packed)
    assert sys.getallocatedblocks() - before < 15_000


HUGE = {"layers": 512, "block_size": 1 << 20, "planes": [{"name": "k", **PLANE, "head_dim": 512}]}
GROUPED = [{"name": name, **PLANE, "group": name} for name in "kv"]
WORDY = {**RANK_DESC["layout"], "planes": GROUPED, "block_sizes": [["v", 1]] * 8000}


@pytest.mark.parametrize(
    ("layout", "blocks", "words"),
    [(HUGE, 1 << 28, f"{1 << 48} bytes"), (WORDY, 8, f"limit of {56 << 10} bytes")],
)
def test_a_pool_that_cannot_be_addressed_or_described_is_refused(connect, layout, blocks, words):
    party = {**RANK_DESC, "model": "m", "layout": layout, "layer_count": layout["layers"]}
    assert words in mapped(connect(), party=party, blocks=blocks, ring_bytes=1 << 16)["detail"]
