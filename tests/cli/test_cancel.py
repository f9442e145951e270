"""`kvxferd cancel`, and `flush` under a model's former name."""

import os
import re
import socket
import threading
import time

import pytest
from support.commands import run
from support.kv import SOURCE, TOKENS
from support.waiting import await_heard, awaits, fail, succeed

from kvxferd import Rank
from kvxferd._cli.errors import CommandError
from kvxferd._cli.operator.cancel import run_cancel
from kvxferd._cli.operator.status import fetch_overview
from kvxferd._core import limits
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import ProtocolError, Refused, agree
from kvxferd._wire import Parser, encode

BY_AN_OPERATOR = "an operator ran `kvxferd cancel` at "


def cancel(daemon, *arguments):
    return run("cancel", "--socket", daemon.socket, *arguments)


def still_open(daemon):
    return [transfer.request for transfer in fetch_overview(daemon.socket).details.transfers]


@pytest.mark.parametrize("side", [0, 1], ids=["at prefill", "at decode"])
def test_it_ends_a_request_on_all_ranks_of_both_sides(cluster, side):
    near, far = cluster.daemon(), cluster.daemon()
    prefills, decodes = (
        [cluster.worker(d, rank=Rank(tp, 2)) for tp in (0, 1)] for d in (near, far)
    )
    outs = [rank.send("r", blocks=SOURCE, tokens=TOKENS, slot=0) for rank in prefills]
    intos = [rank.fetch("r", near) for rank in decodes]
    others = [rank.offer("other") for rank in prefills]
    near.await_metric("open_transfers", 4), far.await_metric("open_transfers", 2)
    status, text = cancel(daemon := (near, far)[side], "r")
    assert status == 0
    assert len(re.findall(r"^(?:send|receive) 'r' tp[01] ", text, re.M)) == 2
    assert text.endswith("Cancelled 2 transfers.\n")
    fail("cancelled", *outs, *intos, naming=BY_AN_OPERATOR + daemon.address)
    succeed(*[rank.fetch("other", near) for rank in decodes], *others)


def test_each_filter_narrows_it_and_a_late_receiver_hears_of_it(cluster):
    near, _, prefill, decode = cluster.pair()
    second = cluster.worker(near, model="second", former_model="/models/second")
    claimed = prefill.send("claimed", blocks=SOURCE, tokens=TOKENS, slot=0)
    decode.fetch("claimed", near), prefill.offer("old"), second.offer("a"), second.offer("b")
    await_heard(prefill, decode), near.await_metric("open_transfers", 4)
    assert cancel(near, "--model", "second", "a")[0] == 0
    assert cancel(near, "--model", "/models/second")[0] == 0
    assert cancel(near, "--older-than-seconds", "1000")[0] == 1
    assert still_open(near) == ["claimed", "old"]
    time.sleep(0.02)
    assert cancel(near, "--unclaimed", "--older-than-seconds", "0.01")[0] == 0
    assert still_open(near) == ["claimed"]
    fail("cancelled", decode.fetch("old", near), naming=BY_AN_OPERATOR)
    assert cancel(near, "--all")[1].endswith("Cancelled 1 transfer.\n")
    fail("cancelled", claimed)


def test_all_ends_thousands_and_saves_too(cluster):
    prefill = cluster.worker(daemon := cluster.daemon(pool={"host_bytes": "1MiB"}))
    transfers = [prefill.save([b"key"], blocks=[0], slot=0)]
    transfers += [prefill.send(f"r{n}", blocks=[1], tokens=1) for n in range(2000)]
    daemon.await_metric("open_transfers", 2001)
    assert cancel(daemon, "--all")[1].endswith("and 1981 younger ones\nCancelled 2001 transfers.\n")
    fail("cancelled", *transfers)
    assert daemon.metric("held_blocks") == 0


def test_a_mistake_ends_nothing_else_and_is_named(cluster):
    prefill = cluster.worker(daemon := cluster.daemon())
    prefill.offer("r"), prefill.offer("\x1b[2J")
    daemon.await_metric("open_transfers", 2)
    for arguments, expected, words in (
        ([], 2, "give ids, --model"),
        (["--all", "r"], 2, "--all alone"),
        (["--older-than-seconds", "nan"], 2, "give a number above 0"),
        ([""], 1, "a request id"),
        (["r", "--model", ""], 1, "--model"),
        (["r"] * (limits.CANCEL_IDS_MAX + 1), 1, "at most 1024 ids"),
        (["R"], 1, "no open transfer has the id 'R'"),
        (["r", "--older-than-seconds", "999"], 1, "that passes the filters has the id 'r'"),
        (["--model", "test/modle"], 1, "'test/modle' matches; attached here: 'test/model'"),
    ):
        status, text = cancel(daemon, *arguments)
        assert (status, words in text) == (expected, True), text
    assert len(still_open(daemon)) == 2
    status, text = cancel(daemon, "\x1b[2J", "typo")
    assert (status, still_open(daemon)) == (1, ["r"])
    assert re.search(r"(?s)send '\\x1b\[2J' .*Cancelled 1 transfer\..*has the id 'typo';", text)


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
def test_another_user_ends_nothing_and_learns_no_id(cluster):
    daemon = cluster.daemon(socket_mode="0666")
    cluster.folder.chmod(0o711)
    cluster.worker(daemon).offer("private")
    awaits(daemon, ("send", "receiver", None))
    os.seteuid(1234)
    try:
        for request in ("private", "unused"):
            with pytest.raises(CommandError, match=f"^no open transfer has the id '{request}'"):
                run_cancel(daemon.socket, [request], None, 0, False)
        with pytest.raises(CommandError, match="left 1 of another user's transfers open"):
            run_cancel(daemon.socket, [], None, 0, False)
    finally:
        os.seteuid(0)
    assert still_open(daemon) == ["private"]


def test_a_daemon_of_version_2_is_told_to_be_upgraded(cluster, cleanup):
    path = str(cluster.folder / "older")
    listener = cleanup.enter_context(socket.create_server(path, family=socket.AF_UNIX))

    def answer():
        with listener.accept()[0] as sock:
            (parser := Parser(messages.FROM_CLIENT)).feed(sock.recv(4096))
            try:
                agree((1, 2), next(parser.messages()).versions)
            except ProtocolError as error:
                sock.sendall(encode(Refused(str(error))))

    threading.Thread(target=answer, daemon=True).start()
    status, text = run("cancel", "--socket", path, "--all")
    assert (status, text.endswith("; upgrade the daemon\n")) == (1, True), text


def test_a_former_name_shows_in_status_and_flushes_its_engines(cluster):
    daemon = cluster.daemon(pool={"host_bytes": "4MiB"})
    renamed = cluster.worker(daemon, model="new", former_model="/models/old")
    older, other = cluster.worker(daemon, model="/models/old"), cluster.worker(daemon)
    succeed(*(rank.keep("r") for rank in (renamed, older, other)))
    assert "'new' also pairs as '/models/old'" in run("status", "--socket", daemon.socket)[1]
    assert re.match(r"Flushed 14 blocks .*\nThat includes 'new'", daemon.flush("/models/old"))
    assert [rank.hits("r") for rank in (renamed, older, other)] == [0, 0, 7]
