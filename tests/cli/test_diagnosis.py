"""`status` and `doctor` name the cause when transfers fail."""

import json
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.commands import run
from support.waiting import eventually, fail, succeed

from kvxferd._cli.doctor import engines, failures, host, logind
from kvxferd._cli.operator import advice
from kvxferd._cli.operator.status import fetch_overview
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import overview
from kvxferd._daemon.config.keys import AuthConfig, Config
from kvxferd._daemon.transfers.outcomes import Outcomes

MANUAL = Path(__file__).parents[2] / "docs/diagnosis.md"


def doctor(daemon, *flags):
    config = daemon.log_path.with_suffix(".yaml")
    command = [sys.executable, "-m", "kvxferd", "doctor", "--config", config, *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=config.parent)
    return result.returncode, re.sub(" +", " ", result.stdout).replace("\n fix:", " fix:")


def recent(daemon):
    return fetch_overview(daemon.socket).details.failures


def compared(peer, local, config=None):
    found = engines.examine(
        config or Config(), Address.parse(peer.address), fetch_overview(local.socket)
    )
    return [f"{finding.verdict} {finding.text}" for finding in found]


def test_status_and_doctor_name_the_cause_when_every_transfer_fails(cluster):
    near, far = cluster.daemon(), cluster.daemon()
    prefill = cluster.worker(near, shape={"dtype": "float16"})
    decode = cluster.worker(far)
    for request in "abc":
        fail("mismatch", prefill.offer(request), decode.fetch(request, near))
    status, text = doctor(far, "--peer", near.address)
    assert status == 1
    for line in (
        r"FAIL transfers .* 3 receives failed as mismatch and 0 succeeded.*: dtype of k differs",
        rf"FAIL peer .* cannot receive from .* at {near.address}: dtype of k differs",
        rf"FAIL peer .* at {near.address}, 3 sends failed as mismatch and 0 succeeded",
    ):
        assert re.search(f"^{line}.* fix: ", text, re.M), text
    text = run("status", "--socket", near.socket)[1]
    assert re.search(r"3 sends failed as mismatch .*\n detail: dtype of k .*\n fix: Give", text)
    (found,) = json.loads(run("status", "--socket", near.socket, "--json")[1])["failures"]
    assert found.items() >= {"direction": "send", "count": 3, "successes": 0}.items()
    assert [name for name in found if f"`{name}`" not in MANUAL.read_text()] == []


def test_the_doctor_names_a_setting_before_any_transfer_fails(cluster):
    near, far = cluster.daemon(), cluster.daemon()
    assert compared(near, far)[0] == f"ok no engine here to compare with the 0 at {near.address}"
    cluster.worker(far, model="m@2", former_model="m", settings={"--dtype": "bfloat16"})
    assert compared(near, far)[0] == f"warn no engine is attached to {near.address}"
    cluster.worker(near, model="unrelated")
    cluster.worker(near, model="m@1", former_model="m", settings={"--dtype": "float32"})
    assert re.match(
        r"FAIL 'm@2' .* from 'm@1' .*--dtype.*float32.*bfloat16", compared(near, far)[0]
    )
    cluster.worker(near, model="m")  # as an earlier release names it
    cluster.worker(far, model="fetched elsewhere")
    fitting, stray, none_failed = compared(near, far)
    assert fitting == f"ok 'm@2' ('default') can receive from 'm' ('default') at {near.address}"
    assert stray.startswith("warn 'fetched elsewhere' ('default') cannot receive")
    assert none_failed.startswith("ok no transfer has failed")


def test_two_engines_on_one_daemon_are_compared_with_each_other(cluster):
    cluster.worker(daemon := cluster.daemon())
    cluster.worker(daemon, name="decode", shape={"head_dim": 64})
    assert re.match("FAIL .*head_dim of k differs", compared(daemon, daemon)[0])


def test_only_a_peer_that_authenticates_learns_the_engines(cluster):
    (secret := cluster.folder / "secret").touch(0o600)
    secret.write_text("a" * 32)
    far = cluster.daemon()
    cluster.worker(far, model="private")
    for tolerant in (False, True):
        near = cluster.daemon(auth={"secret_file": "secret"}, allow_unauthenticated_peers=tolerant)
        cluster.worker(near, model="private")
        (refusal,) = compared(near, far)
        assert re.match("warn .* did not describe itself.*authenticat", refusal)
        trusted = Config(auth=AuthConfig(secret_file=str(secret)))
        assert compared(near, far, trusted)[0].startswith("ok 'private'")


def test_a_source_counts_what_it_refused_without_a_send(cluster):
    near, far, prefill, decode = cluster.pair()
    decode.fetch("r", near)
    eventually(lambda: near.metric("peers"))
    succeed(prefill.offer("barrier"), decode.fetch("barrier", near, range(10, 17)))
    fail("taken", cluster.worker(far, name="second").fetch("r", near))
    assert [(f.direction, f.reason, f.count) for f in recent(near)] == [("fetch", "taken", 1)]


def test_failures_weigh_less_once_transfers_succeed_and_are_forgotten_in_time(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    outcomes = Outcomes()

    def verdicts_after(seconds, *reasons):
        for reason in reasons:
            now[0] += 0.001
            outcomes.add("send", "m", reason and Failure(reason, "why"))
        for _ in range(seconds):
            now[0] += 1
            outcomes.tick(now[0])
        return [finding.verdict for finding in failures.examine(outcomes.failures())]

    assert verdicts_after(0, None, Reason.CANCELLED) == ["ok"]
    assert verdicts_after(0, Reason.CANCELLED) == ["warn"]
    assert verdicts_after(overview.RECENT_SECONDS) == ["ok"]
    assert verdicts_after(0, None, Reason.TIMEOUT) == ["warn"]
    assert verdicts_after(300, Reason.TIMEOUT, Reason.TIMEOUT) == ["FAIL"]
    assert verdicts_after(0, None) == ["warn"]
    assert verdicts_after(300, Reason.TIMEOUT) == ["warn"]
    assert [(f.count, f.successes) for f in outcomes.failures()] == [(1, 1)]
    assert verdicts_after(overview.RECENT_SECONDS) == ["ok"]
    now[0] += 2 * overview.RECENT_SECONDS  # the daemon is stopped
    assert verdicts_after(1, Reason.PEER_LOST) == ["FAIL"]


def test_a_mismatch_of_prompts_is_not_blamed_on_a_setting(cluster):
    prefill = cluster.worker(daemon := cluster.daemon())
    decode = cluster.worker(daemon, name="decode")
    for sent, asked in (
        ({"tag": "a"}, {"tag": "b"}),
        ({"inputs": {"media": b"a"}}, {"inputs": {"media": b"b"}}),
        ({"tokens": 99}, {}),
    ):
        fail("mismatch", prefill.offer("r", **sent), decode.fetch("r", daemon, **asked))
        assert ["tokenizer" in advice.fix_for(found) for found in recent(daemon)] == [True, True]


def test_every_reason_has_a_fix():
    assert list(advice.FIXES) == [reason.value for reason in Reason]


def test_the_doctor_sees_a_daemon_run_out_of_descriptors(cluster):
    daemon = cluster.daemon()

    def verdict_with(limit):
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
        (finding,) = host.descriptors(fetch_overview(daemon.socket).details)
        assert f"of {limit}" in finding.text
        return finding.verdict, "LimitNOFILE" in finding.fix

    used = len(list(daemon.proc("fd").iterdir()))
    assert verdict_with(4096) == ("ok", False)
    assert verdict_with(1024) == ("warn", True)
    eventually(lambda: len(list(daemon.proc("fd").iterdir())) == used)
    assert verdict_with(used + 1) == ("FAIL", True)


@pytest.mark.parametrize(
    ("uid", "files", "warned"),
    [
        (1000, {}, True),
        (999, {}, False),
        (1000, {"etc/systemd/logind.conf": "[Login]\n#RemoveIPC=yes"}, True),
        (1000, {"etc/systemd/logind.conf": "[Login]\n#RemoveIPC=no"}, False),
        (1000, {"etc/systemd/logind.conf": "[Login]\n#RemoveIPC=yes\nRemoveIPC = off"}, False),
        (
            1000,
            {
                "etc/systemd/logind.conf": "[Login]\nRemoveIPC=no",
                "usr/lib/systemd/logind.conf.d/a.conf": "[Login]\nRemoveIPC=yes",
            },
            True,
        ),
    ],
)
def test_the_doctor_warns_where_logind_would_remove_queues(tmp_path, uid, files, warned):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert not list(logind.examine([uid], tmp_path))  # logind does not run
    (tmp_path / "run/systemd/seats").mkdir(parents=True)
    assert ["RemoveIPC=no" in f.fix for f in logind.examine([uid], tmp_path)] == [True] * warned
