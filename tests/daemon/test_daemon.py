"""`kvxferd serve` from the outside: start, addresses, pages, logs and the stop."""

import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.cluster import refused_start
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import WAIT_SECONDS, awaits, eventually, fail, succeed

from kvxferd._core.address import Address


def test_a_wrong_config_stops_the_start(cluster):
    assert "x.yaml:3: trnsport: unknown key; did you mean transport?" in refused_start(
        cluster.folder, trnsport="tcp"
    )


def test_what_stands_at_the_sockets_path_is_not_destroyed(cluster):
    notes, foreign = cluster.folder / "notes.txt", cluster.folder / "other.sock"
    notes.write_text("keep")
    assert "no socket" in refused_start(cluster.folder, socket=str(notes))
    assert notes.read_text() == "keep"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(foreign))
        other.listen()
        assert "another program" in refused_start(cluster.folder, socket=str(foreign))
    assert foreign.exists()


def test_the_daemon_never_imports_torch_or_numpy(cluster):
    near, _, prefill, decode = cluster.pair()
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    assert not re.search("/(torch|numpy)/", near.proc("maps").read_text())


def test_the_pages(cluster):
    daemon = cluster.daemon()
    address = Address.parse(daemon.metrics_address)
    idle = [socket.create_connection(address) for _ in range(80)]
    with socket.create_connection(address) as garbage:
        garbage.sendall(b"\xff" * 20000)
    assert daemon.get("/healthz") == daemon.get("/readyz?x=1") == (200, "ok\n")
    assert daemon.get("/metrics", "HEAD") == (200, "")
    assert (daemon.get("/other")[0], daemon.get("/metrics", "POST")[0]) == (404, 405)
    for sock in idle:
        sock.close()


def test_metrics_follow_a_transfer(cluster):
    near, far, prefill, decode = cluster.pair(transport="tcp")
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    near.await_metric("held_blocks", 7, direction="send")
    far.await_metric("held_blocks", 7, direction="receive")
    time.sleep(0.2)
    assert near.metric("held_blocks_age_seconds", direction="send") >= 0.2
    awaits(near, ("send", "engine", 0))
    with prefill.step([(0, 0, TOKENS)]) as step:
        for layer in prefill.layers:
            step.layer_written(layer)
        succeed(into, out)
    fail("mismatch", prefill.offer("r", tag="a"), decode.fetch("r", prefill, tag="b"))
    for daemon, direction in ((near, "send"), (far, "receive")):
        assert daemon.metric("bytes_total", direction=direction) == TOKENS * 4 * 2 * 4 * 32 * 2
        assert daemon.metric("transfers_total", direction=direction, outcome="success") == 1
        assert daemon.metric("transfers_total", outcome="failure", reason="mismatch") == 1
        assert daemon.metric("held_blocks") == daemon.metric("held_blocks_age_seconds") == 0
        assert daemon.metric("ranks") == daemon.metric("peers") == 1
    near.await_metric("signals_total", 4, outcome="accepted")
    assert near.metric("signal_to_send_seconds_count") == 4
    assert near.metric("exposed_seconds_count") == 1
    assert near.metric("queue_depth") == 0


def test_the_series_are_fixed_and_documented(cluster):
    near, _, prefill, decode = cluster.pair()
    series = lambda: {(s.name, tuple(s.labels.items())) for s in near.samples()}  # noqa: E731
    before = series()
    for index in range(20):
        cluster.worker(near, model=f"model {index}").offer(f"request {index}").cancel()
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    assert series() == before
    names = set(re.findall(r"^# TYPE (?!kvxferd_process_)(\S+)", near.get("/metrics")[1], re.M))
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    assert set(re.findall(r"^\| `(kvxferd_\w+)` \|", manual, re.M)) == names


def test_users_text_stays_text_in_both_log_formats(cluster):
    request = 'x"\n2030-01-01 error forged \x1b[2J %s'
    daemon = cluster.daemon(wait_timeout_seconds=0.05)
    fail("timeout", cluster.worker(daemon).offer(request))
    line = eventually(lambda: [line for line in daemon.log() if line["message"] == "send failed"])[
        0
    ]
    assert (line["request"], line["reason"], line["level"]) == (request, "timeout", "warning")

    config = cluster.folder / "text.yaml"
    config.write_text(
        f"{{socket: {daemon.socket}2, listen: '127.0.0.1:0', metrics: {{listen: '127.0.0.1:0'}}, "
        f"wait_timeout_seconds: 50ms}}"
    )
    command = [sys.executable, "-m", "kvxferd", "serve", "--config", config]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert " info ready socket=" in process.stderr.readline()
            daemon.socket += "2"
            fail("timeout", cluster.worker(daemon).offer(request))
        finally:
            process.terminate()
        text = process.stderr.read()
    assert r'send failed request="x\"\n2030-01-01 error forged \u001b[2J %s"' in text


@pytest.mark.parametrize("stopped", ["near", "far"])
def test_sigterm_lets_open_transfers_finish_and_refuses_new_ones(cluster, transport, stopped):
    near, far, prefill, decode = cluster.pair(transport=transport, drain_timeout_seconds=60)
    daemon = near if stopped == "near" else far
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    daemon.await_metric("open_transfers", 1)
    daemon.process.terminate()
    eventually(lambda: daemon.get("/readyz")[0] == 503)
    assert daemon.get("/healthz")[0] == 200
    new_out = prefill.send("new", blocks=[63], tokens=1, slot=1)
    fail("shutdown", new_out, decode.fetch("new", prefill, [63], 1))
    prefill.compute("r", SOURCE)
    succeed(into, out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))
    assert daemon.process.wait(WAIT_SECONDS) == 0
    assert not Path(daemon.socket).exists()


@pytest.mark.parametrize(("seconds", "signals"), [(0.2, 1), (60, 2)])
def test_the_drain_ends_by_its_limit_or_a_second_signal(cluster, seconds, signals):
    near, _, prefill, decode = cluster.pair(drain_timeout_seconds=seconds)
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    awaits(near, ("send", "engine", 0))
    near.process.terminate()
    if signals == 2:
        eventually(lambda: near.get("/readyz")[0] == 503)  # two pending signals would be one
        near.process.terminate()
    fail("shutdown", out, into)
    assert near.process.wait(WAIT_SECONDS) == 0
