"""`kvxferd status`: what it lists, and what it says that each transfer waits for."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from support.kv import SOURCE, TARGET, TOKENS, keys
from support.staged import HALF
from support.waiting import WAIT_SECONDS, awaits, eventually, succeed

import kvxferd
from kvxferd._cli.operator import status
from kvxferd._cli.operator.ask import ask
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol import overview

MANUAL = Path(__file__).parents[2] / "docs/diagnosis.md"
POOL = {"pool": {"host_bytes": "1MiB"}, "gate": {"sends": True, "deadline_seconds": 100}}


def command(daemon, *flags):
    return [sys.executable, "-m", "kvxferd", "status", "--socket", daemon.socket, *flags]


def test_a_transfer_shows_each_wait_on_its_way(cluster):
    near, far, prefill, decode = cluster.pair(heartbeat_timeout_seconds=30, **POOL)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    awaits(near, ("send", "receiver", None))
    into = decode.fetch("r", prefill)
    awaits(near, ("send", "engine", 0))
    with prefill.step([(0, 0, TOKENS)]) as step:
        step.layer_written(0)
        awaits(near, ("send", "gate", None))
        step.attention_start(0)
        awaits(near, ("send", "engine", 1))
        awaits(far, ("receive", "sender", 1))
        with far.frozen():
            for layer in (1, 2, 3):
                step.layer_written(layer)
            awaits(near, ("send", "acknowledgement", None))
    succeed(out, into)
    awaits(near)


def test_it_tells_a_full_link_from_a_missing_rank_and_a_silent_source(cluster, cleanup):
    near, far = cluster.daemon(send_rate_bytes_per_second=4096), cluster.daemon()
    halves = [cluster.worker(near, rank=kvxferd.Rank(tp, 2)) for tp in (0, 1)]
    decode = cluster.worker(far)
    halves[0].offer("r"), decode.fetch("r", near)
    awaits(near, ("send", "link", None))
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    decode.fetch("s", f"127.0.0.1:{silent.getsockname()[1]}", [63], 1)
    awaits(far, ("receive", "sender", 0), ("receive", "connection", None))


def test_a_rank_that_nobody_needs_waits_for_the_others(cluster):
    daemon, shape = cluster.daemon(), {"kv_heads": 1}
    copies = [cluster.worker(daemon, rank=kvxferd.Rank(tp, 2), shape=shape) for tp in (0, 1)]
    cluster.worker(daemon, name="decode", shape=shape).fetch("r", daemon)
    for rank in copies:
        rank.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    transfers = lambda: status.fetch_overview(daemon.socket).details.transfers  # noqa: E731
    eventually(
        lambda: sorted(t.waits_for for t in transfers()) == ["engine", "other_ranks", "sender"]
    )


def test_saves_and_loads_wait_for_the_gate_and_the_device(late_device, cluster):
    daemon = cluster.daemon(**POOL)
    rank = cluster.worker(daemon, late_device, shape=HALF)
    with late_device.stalled():
        save = rank.keep("r")
        awaits(daemon, ("save", "earlier_work", None))
    succeed(save)
    with late_device.copies_stalled():
        load = rank.recall("r")
        awaits(daemon, ("load", "staging", 0))
    succeed(load)
    with rank.step([(0, 0, 1)]):
        rank.load(keys("r"), blocks=TARGET)
        awaits(daemon, ("load", "gate", 0))


def test_text_and_json_list_ranks_peers_transfers_and_the_pool(cluster, cleanup):
    near, _, prefill, decode = cluster.pair(transport="tcp", **POOL)
    cleanup.enter_context(kvxferd.connect(near.socket, model="test/model", rank=None))
    succeed(prefill.offer("r"), decode.fetch("r", prefill), prefill.keep("r"))
    for index in range(overview.TRANSFERS_MAX + 2):
        prefill.send(f"\x1b[2J{index}", blocks=[1], tokens=1)
    near.await_metric("open_transfers", overview.TRANSFERS_MAX + 2)
    text = re.sub(" +", " ", subprocess.check_output(command(near), text=True, cwd=cluster.folder))
    for line in (
        f"at {near.address}: ready\nPrefix pool: 224.0KiB of 1.0MiB, 7 blocks\n",
        "'test/model' ('default') scheduler - -\n",
        "'test/model' ('default') tp0 pp0 dp0 mapped client, queue 0x",
        " send tcp\n",
        "send '\\x1b[2J0' tp0 pp0 dp0 1 ",
        "the receiver to call\nand 482 younger ones\n",
    ):
        assert line in text
    report = json.loads(subprocess.check_output(command(near, "--json"), cwd=cluster.folder))
    assert (report["format"], len(report["transfers"]), report["transfers_omitted"]) == (1, 500, 2)
    assert report["dp_ranks"][0]["moved_bytes"]["sent"] == near.metric("bytes_total")
    for field, value in report.items():
        (row,) = re.findall(
            rf"^\| .*`{field}`.* \|.*\|$", MANUAL.read_text().partition("| Field |")[2], re.M
        )[:1]
        inner = next(iter(value), ()) if isinstance(value, list) else value
        inner = inner if isinstance(inner, dict) else ()
        assert [name for name in inner if f"`{name}`" not in row] == []
    assert [word for word in status._AWAITED if f"| `{word}` |" not in MANUAL.read_text()] == []


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
def test_another_user_does_not_learn_a_requests_id(cluster):
    daemon = cluster.daemon(socket_mode="0666")
    cluster.folder.chmod(0o711)
    cluster.worker(daemon).offer("private")
    awaits(daemon, ("send", "receiver", None))
    os.seteuid(1234)
    try:
        (transfer,) = status.fetch_overview(daemon.socket).details.transfers
    finally:
        os.seteuid(0)
    assert transfer.request is None


def test_watch_outlasts_a_restart_and_ends_quietly_with_its_reader(cluster):
    daemon, pipes = cluster.daemon(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command(daemon, "--json", "--watch"), cwd=cluster.folder, **pipes
    ) as watch:
        reports = map(json.loads, watch.stdout)
        assert next(reports)["state"] == "ready"
        daemon.stop()
        assert any("no kvxferd daemon is running" in report.get("error", "") for report in reports)
        daemon.start()
        assert any(report.get("state") == "ready" for report in reports)
        watch.stdout.close()
        assert (watch.wait(WAIT_SECONDS), watch.stderr.read()) == (141, b"")


def test_commands_and_daemons_without_the_details_understand_those_with_them(cluster):
    cluster.worker(daemon := cluster.daemon())
    older = next(ask(daemon.socket, messages.Status((2,))))
    assert (type(older), len(older.dp_ranks)) == (messages.DpStatistics, 1)
    answer = overview.TO_STATUS.decoder.decode(msgspec.json.encode(older))
    assert "'test/model' ('default'), compact" in status._text(answer)
