"""Cache shapes on the wire: what a peer may not describe, and how planes are converted for it."""

import contextlib
import socket

import numpy as np
from support.fixtures import fixed
from support.shapes import Shape, joined, kv, mla
from support.waiting import WAIT_SECONDS, fail, succeed
from support.wire import PLANE, RANK_DESC, hear, hear_news, read, say

from kvxferd._core.address import Address

K = {"name": "k", **PLANE}
STATE = {**K, "form": "state", "shape": [4], "sections": [["0", 4, 1]]}
BASIC = [kv(1, 2, 2)] * 2  # as in RANK_DESC
HOSTILE = [
    {"planes": []},
    {"layer_planes": [[0, 1], [-1]]},
    {"layer_planes": [[0, 1], [2]]},
    {"layer_planes": [[0, 1]]},
    {"layer_planes": [[0, 1], [0] * 20000]},
    {"block_sizes": [["full", 0]]},
    {"block_sizes": [["full", 4]]},
    {"block_sizes": [["absent", 4]]},
    *(
        {"planes": [plane]}
        for plane in [
            {**K, "form": "later"},
            {**K, "window": 0},
            {**K, "head_dim": 1 << 70},
            {**K, "shape": [-1] * 5000},
            {**K, "format": "two\nlines"},
            {**K, "sections": [["a", 1, 1]]},
            {**K, "form": "blocks", "order": "HND"},
            {**K, "form": "interleaved", "sections": [["a", 1, 1], ["b", 2, 1]]},
            {**K, "form": "stacked", "sections": [["a", 1, 1], ["b", 1, 2]]},
            {**K, "form": "opaque", "format": "NZ", "shape": [1 << 30] * 8},
            {**K, "form": "opaque", "format": "NZ", "shape": []},
            {**STATE, "axis": 1},
            {**STATE, "window": 4},
            {**STATE, "sections": [["0", 4, 2]]},
            {**STATE, "sections": [["0", -4, -1]]},
        ]
    ),
]
transport = fixed("tcp")


@contextlib.contextmanager
def link_to(daemon):
    """The control connection and a data connection."""
    address = Address.parse(daemon.address)
    with socket.create_connection(address, WAIT_SECONDS) as control:
        say(control, type="hello", versions=[3], checksums=True)
        with socket.create_connection(address, WAIT_SECONDS) as data_connection:
            say(data_connection, type="join", token=hear(control)["token"])
            yield control, data_connection


def want(control, nodes, **layout):
    party = {**RANK_DESC, "model": nodes.model, "layout": {**RANK_DESC["layout"], **layout}}
    call = {"transfer": 7, "request": "r", "have": 0, "tokens": 3, "tag": None}
    say(control, True, type="want", party=party, **call)


def test_an_impossible_layout_ends_only_its_link(nodes, engines):
    prefill, decode = engines.prefill(Shape(BASIC)), engines.decode(Shape(BASIC))
    tables = prefill.tables()
    transfers = decode.fetch("r", prefill) + prefill.send("r", tables, slot=0)
    for layout in HOSTILE:
        with link_to(nodes.near) as (control, _):
            want(control, nodes, **layout)
            answer = hear(control, True)
            assert (answer["type"], answer["failure"]["reason"]) == ("goodbye", "protocol"), layout
            assert read(control, 1) == b""
    prefill.compute("r", tables)
    succeed(*transfers)
    decode.assert_holds("r")


def test_interleaved_planes_go_on_the_wire_as_k_and_v(nodes, engines):
    (rank,) = engines.prefill(Shape([[joined("head", layer)] for layer in BASIC], 1, 2))
    for layer in range(2):
        rank.cache.memory(layer, "k+v")[:32] = bytes(range(32 * layer, 32 * layer + 32))
    out = rank.send("r", blocks=[0, 1], tokens=3)
    with link_to(nodes.near) as (control, data_connection):
        want(control, nodes)
        expected = np.arange(64, dtype=np.uint8).reshape(2, 4, 2, 4)[:, :3].swapaxes(1, 2)
        assert read(data_connection, 48 + 4 * 16 + 48)[-48:] == expected.tobytes()
        say(control, True, type="ack", transfer=7)
        succeed(out)


def test_a_pull_of_other_planes_fails_on_both_sides(nodes, engines):
    outs = engines.prefill(Shape([mla()] * 2)).offer("r", 3)
    with link_to(nodes.near) as (control, _):
        want(control, nodes)
        fail("mismatch", *outs, naming="planes differs")
        assert hear_news(control)["type"] == "fail"
