"""SIGHUP, and where a running daemon puts its threads and memory."""

import os
import re
import signal
from pathlib import Path

import pytest
from support.cluster import refused_start
from support.kv import SOURCE, TARGET, TOKENS, arrived
from support.reloading import reloader
from support.staged import HALF, Numpy
from support.waiting import eventually, fail, settles, succeed

from kvxferd import Rank
from kvxferd._cli.operator.status import fetch_overview


def test_a_new_rate_reaches_a_transfer_that_is_under_way(cluster):
    near, _, prefill, decode = cluster.pair(send_rate_bytes_per_second=8192)
    out, into = prefill.offer("r"), decode.fetch("r", prefill)  # 25 s at this rate
    eventually(lambda: near.metric("bytes_total"))
    assert reloader(near)(send_rate_bytes_per_second=0)["changed"] == "send_rate_bytes_per_second"
    succeed(out, into)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_new_gate_rules_reach_a_layer_that_waits_at_the_gate(cluster):
    near, _, prefill, decode = cluster.pair(gate={"sends": True, "deadline_seconds": 1000})
    prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    into = decode.fetch("r", prefill)
    with prefill.step([(0, 0, TOKENS)]) as step:
        step.layer_written(0)
        settles(lambda: arrived(into), [])
        reloader(near)(gate={"sends": False, "deadline_seconds": 1000})
        settles(lambda: arrived(into), [0])


def test_new_links_and_ranks_get_the_new_settings(cluster):
    near, far = cluster.daemon(), cluster.daemon()
    reload, decode = reloader(far), cluster.worker(far)
    reload(allowed_sources=["127.0.0.2"], staging={"ring_bytes": "1MiB"})
    fail("unreachable", decode.fetch("r", near), naming="allowed_sources")
    cluster.worker(far, Numpy(), name="later", shape=HALF)
    assert far.metric("ring_capacity_bytes") == 1 << 20
    reload(log={"format": "json", "level": "debug"})
    succeed(cluster.worker(near).offer("r"), decode.fetch("r", near))
    decode.fetch("cancelled", near).cancel()
    eventually(lambda: any(line["level"] == "debug" for line in far.log()))


def test_a_source_that_is_no_longer_allowed_is_refused_even_on_its_open_link(cluster):
    _, far, prefill, decode = cluster.pair()
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    reloader(far)(allowed_sources=["127.0.0.2"])
    fail("unreachable", decode.fetch("s", prefill), naming="allowed_sources")


def test_a_bad_file_leaves_the_running_config_in_place(cluster):
    near, far = cluster.daemon(), cluster.daemon(allowed_sources=["127.0.0.2"])
    reload, decode = reloader(far), cluster.worker(far)
    for text, changes, problem in (
        ("gate: [", {}, "d1.yaml:1:"),
        ("", {}, "a change of socket, listen,"),  # as while an editor writes it
        (
            None,
            {"allowed_sources": [], "data_threads": 3},
            "a change of data_threads needs a restart",
        ),
        (None, {"allowed_sources": [], "checksums": "maybe"}, "write true or false"),
    ):
        line = reload(text, **changes)
        assert (line["message"], problem in line["detail"]) == ("kept the running config", True)
        assert fetch_overview(far.socket).details.reload_problem == line["detail"]
        assert far.metric("reload_failed") == 1
        fail("unreachable", decode.fetch("r", near))
    assert reload()["changed"] == "nothing"
    assert far.metric("reload_failed") == 0


def test_a_pipe_in_the_files_place_does_not_stop_the_daemon(cluster):
    daemon = cluster.daemon()
    (path := daemon.log_path.with_suffix(".yaml")).unlink()
    os.mkfifo(path)
    daemon.process.send_signal(signal.SIGHUP)
    daemon.await_metric("reload_failed", 1)


def cpus_by_thread(daemon):
    found = {}
    for task in daemon.proc("task").iterdir():
        name = (task / "comm").read_text().strip()
        found.setdefault(name, set()).add(frozenset(os.sched_getaffinity(int(task.name))))
    return found


def test_only_the_threads_that_move_kv_are_pinned(cluster):
    *_, last = allowed = frozenset(os.sched_getaffinity(0))
    if len(allowed) == 1:
        pytest.skip("hardware: this machine has one CPU")
    daemon = cluster.daemon(data_threads=2, affinity={"cpus": [f"{last}-{last}"]})
    succeed(cluster.worker(daemon).offer("r"), cluster.worker(daemon, name="b").fetch("r", daemon))
    for name, count in (("kvxferd-queue", 2), ("kvxferd-data", 2), ("kvxferd-rank", 2)):
        daemon.threads(name, count)
    found = cpus_by_thread(daemon)
    for name in ("kvxferd-data", "kvxferd-rank", "kvxferd-queue"):
        assert found.pop(name) == {frozenset([last])}
    assert set.union(*found.values()) == {allowed}


def policies(daemon, name):
    return re.findall(
        rf"^\S+ (\S+) file=/memfd:kvxferd-{name}", daemon.proc("numa_maps").read_text(), re.M
    )


def test_the_pool_and_each_ranks_ring_go_to_their_nodes(cluster):
    if not Path("/sys/devices/system/node/node0").exists():
        pytest.skip("hardware: this kernel has no NUMA")
    pooled = cluster.daemon(affinity={"numa_node": 0}, pool={"host_bytes": "4MiB"})
    assert policies(pooled, "prefix-pool") == ["prefer:0"]
    daemon = cluster.daemon(affinity={"ring_nodes": [0]}, staging={"ring_bytes": "1MiB"})
    cluster.worker(daemon, Numpy(), shape=HALF, rank=Rank(1, 2))
    assert policies(daemon, "staging-ring") == ["default"]
    cluster.worker(daemon, Numpy(), shape=HALF, rank=Rank(0, 2))
    assert sorted(policies(daemon, "staging-ring")) == ["default", "prefer:0"]


@pytest.mark.parametrize(
    ("affinity", "problem"),
    [
        ({"cpus": ["8000-8001"]}, "affinity.cpus: this process may not run on CPU 8000"),
        ({"ring_nodes": [999]}, "affinity.ring_nodes: this host has no NUMA node 999"),
    ],
)
def test_what_the_host_lacks_stops_the_start(cluster, affinity, problem):
    assert problem in refused_start(cluster.folder, affinity=affinity)
