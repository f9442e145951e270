"""Past each limit comes a refusal that names it, and the daemon goes on."""

import resource
import socket

import pytest
from support.mutations import Talk
from support.waiting import succeed

from kvxferd._core.address import Address
from kvxferd._memory import sealed_memfd


@pytest.fixture(scope="module")
def transport():
    return "tcp"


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
    with open(sealed_memfd("board", 128 + 128 * 16384), "rb") as board:
        talk.say({"type": "attach", "versions": [3], **who}, [board.fileno()])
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
