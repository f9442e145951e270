"""`kvxferd trace` and `kvxferd flush`, run as an operator runs them."""

import collections
import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import WAIT_SECONDS, awaits, succeed

MODEL = "org/<b>&\x07model"
KEYS = [bytes([n]) for n in range(6)]
TOKEN_BYTES = 2 * 4 * 32 * 2  # in one layer


def kvxferd(*arguments, cwd):
    command = [sys.executable, "-m", "kvxferd", *arguments]
    return subprocess.Popen(
        command, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def refused(*arguments, cwd):
    process = kvxferd(*arguments, cwd=cwd)
    _, said = process.communicate(timeout=WAIT_SECONDS)
    assert process.returncode in (1, 2)
    assert "Traceback" not in said
    return said


def test_a_trace_shows_the_windows_of_a_rank_that_has_nothing_gated(cluster, tmp_path):
    prefill = cluster.worker(daemon := cluster.daemon())
    with prefill.step([(0, 0, TOKENS)]) as step:
        tracing = kvxferd("trace", "--socket", daemon.socket, "--seconds", "60", cwd=tmp_path)
        assert "Recording" in tracing.stderr.readline()
        step.attention_start(1)
        step.attention_end(1)
    awaits(daemon)
    tracing.send_signal(signal.SIGINT)
    tracing.communicate(timeout=WAIT_SECONDS)
    events = json.loads((tmp_path / "kvxferd-trace.json").read_text())["traceEvents"]
    assert 1 in [event["args"].get("layer") for event in events if event["ph"] == "X"]


def test_a_trace_shows_windows_and_copies_by_rank_and_layer(cluster, tmp_path):
    # With one thread, a frame's send is noted before the frame is received.
    daemon = cluster.daemon(transport="tcp", data_threads=1, pool={"host_bytes": "1MiB"})
    prefill = cluster.worker(daemon, model=MODEL)
    succeed(prefill.save([b"before the trace"], blocks=[0]))
    tracing = kvxferd("trace", "--socket", daemon.socket, "--seconds", "60", cwd=tmp_path)
    assert "Recording" in tracing.stderr.readline()
    assert "another trace" in refused("trace", "--socket", daemon.socket, cwd=tmp_path)

    decode = cluster.worker(daemon, model=MODEL, name="decode")
    transfers = [
        decode.fetch("r", daemon),
        prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0),
        prefill.save(KEYS, blocks=SOURCE[:6], slot=0),
    ]
    with prefill.step([(0, 0, TOKENS)]) as step:
        for layer in prefill.layers:
            step.layer_written(layer)
            step.attention_start(layer)
            step.attention_end(layer)
    succeed(*transfers)
    succeed(decode.load(KEYS, blocks=TARGET[:6]))
    awaits(daemon)  # the status makes it read the step's end
    tracing.send_signal(signal.SIGINT)
    said, _ = tracing.communicate(timeout=WAIT_SECONDS)
    assert (tracing.returncode, "Ranks: 2." in said) == (0, True)

    events = json.loads((tmp_path / "kvxferd-trace.json").read_text())["traceEvents"]
    ranks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    sizes, free_from = collections.Counter(), {}
    for event in (event for event in events if event["ph"] == "X"):
        assert event["ts"] >= free_from.get(event["tid"], 0)
        free_from[event["tid"]] = event["ts"] + event["dur"]
        where = "(decode)" in ranks[event["pid"]], tracks[event["tid"]], event["args"].get("layer")
        sizes[where] += event["args"].get("bytes") or 1
    expected = {(False, "step", None): 1}
    for layer in prefill.layers:
        expected[False, "attention", layer] = 1
        expected[False, "send", layer] = expected[True, "receive", layer] = TOKENS * TOKEN_BYTES
        expected[False, "save", layer] = expected[True, "load", layer] = 96 * TOKEN_BYTES
    assert sizes == expected

    picture = ElementTree.parse(tmp_path / "kvxferd-trace.svg").getroot()
    assert {part.get("class") for part in picture} == {None, *tracks.values()}
    assert "org/<b>&?model (decode) tp=0 pp=0 dp=0" in [part.text for part in picture]


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_an_interrupted_trace_is_kept_when_its_daemon_says_no_more(cluster, tmp_path, fault):
    daemon = cluster.daemon()
    tracing = kvxferd("trace", "--socket", daemon.socket, "--seconds", "60", cwd=tmp_path)
    assert "Recording" in tracing.stderr.readline()
    with daemon.frozen():
        tracing.send_signal(signal.SIGINT)
        if fault == "killed":
            daemon.kill()
        tracing.communicate(timeout=WAIT_SECONDS)
    assert tracing.returncode == 0
    assert json.loads((tmp_path / "kvxferd-trace.json").read_text())["traceEvents"] == []


def test_a_trace_of_an_idle_daemon_ends_by_itself(cluster, tmp_path):
    config = cluster.daemon().log_path.with_suffix(".yaml")
    tracing = kvxferd(
        "trace", "--config", config, "--seconds", "0.1", "--out", "t.json", cwd=tmp_path
    )
    tracing.communicate(timeout=WAIT_SECONDS)
    assert tracing.returncode == 0
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"] == []
    assert "No rank did anything" in (tmp_path / "t.svg").read_text()


def test_a_flush_of_a_misspelt_model_names_those_that_the_pool_holds(cluster, tmp_path):
    daemon = cluster.daemon(pool={"host_bytes": "1MiB"})
    worker = cluster.worker(daemon)
    succeed(worker.save(KEYS, blocks=SOURCE[:6]))
    for model, answer, left in (
        ("test", "of 'test/model'.", 6),
        ("test/model", "Flushed 6 blocks", 0),
    ):
        flushing = kvxferd("flush", "--socket", daemon.socket, "--model", model, cwd=tmp_path)
        assert answer in flushing.communicate(timeout=WAIT_SECONDS)[0]
        assert worker.lookup(KEYS) == left


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["trace", "--socket", "absent.sock"], "no kvxferd daemon is running at absent.sock"),
        (["trace", "--seconds", "nan"], "above 0 and up to 600"),
        (["trace", "--socket", "absent.sock", "--out", "absent/t"], "cannot write in"),
        (["trace", "--config", "absent.yaml"], "No such file"),
        (["flush", "--socket", "absent.sock", "--model", ""], "--model must be"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, named):
    assert named in refused(*arguments, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []
