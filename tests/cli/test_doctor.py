"""`kvxferd doctor`, on nodes with one fault each."""

import datetime
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import sysv_ipc
import trustme
import yaml
from support.kv import TOKENS
from support.private_network import OVER_TCP, network_for
from support.waiting import eventually, fail, succeed

import kvxferd
from kvxferd._cli.doctor import host, peer, queues, round_trip
from kvxferd._cli.operator.status import fetch_overview
from kvxferd._client.step import Step
from kvxferd._core.address import Address
from kvxferd._core.protocol import pattern
from kvxferd._daemon.config.keys import Config
from kvxferd._devices import Device

FREE = {"listen": "127.0.0.1:0", "metrics": {"listen": "127.0.0.1:0"}}


@pytest.fixture
def doctor(cluster):
    """Returns the exit status and the findings, each with its fix on the same line."""

    def run(*flags, daemon=None, env=(), **settings):
        path = daemon.log_path.with_suffix(".yaml") if daemon else cluster.folder / "doctor.yaml"
        if daemon is None:
            path.write_text(
                yaml.safe_dump({"socket": str(cluster.folder / "s"), **FREE, **settings})
            )
        command = [sys.executable, "-m", "kvxferd", "doctor", "--config", path, *flags]
        options = {"cwd": cluster.folder, "env": {**os.environ, **dict(env)}, "text": True}
        result = subprocess.run(command, capture_output=True, **options)
        assert "Traceback" not in result.stderr, result.stderr
        text = re.sub(" +", " ", result.stdout).replace("\n fix:", " fix:")
        assert all(" fix: " in line for line in re.findall("^(?:warn|FAIL).*", text, re.M))
        return result.returncode, text

    return run


def secret(folder, name, letter):
    (folder / name).touch(0o600)
    (folder / name).write_text(letter * 32)
    return {"secret_file": name}


def test_a_sound_node_passes_every_check(cluster, doctor, unshared):
    """In an IPC namespace of its own, away from other tests' queues."""
    daemon = cluster.daemon()
    with unshared("--ipc"):
        status, text = doctor("--peer", daemon.address, "--device", "cpu", daemon=daemon)
    subjects = ["config", "daemon", "queues", "memory", "cpus", "devices", "credentials"]
    assert set(re.findall(r"^\w+ ([a-z]+) ", text, re.M)) >= {*subjects, "peer", "cpu"}
    assert (status, text.count("ok cpu ")) == (0, 3), text
    assert re.search(rf"peer {daemon.address} sends [\d.]+ GB/s over shm, verified", text)


def test_a_bad_config_is_the_only_finding(doctor):
    status, text = doctor(trnsport="tcp")
    assert (status, text.count("\n")) == (1, 1)
    assert "trnsport: unknown key; did you mean transport?" in text


def test_it_names_all_that_would_stop_a_start(cluster, doctor, unshared):
    taken = cluster.daemon().address
    limits = "echo 100 >/proc/sys/kernel/msgmax && echo 0 >/proc/sys/kernel/msgmni"
    with unshared("--ipc", setup=limits):
        status, text = doctor(
            env={"KVXFERD_LOG_LEVL": "debug", "KVXFERD_SERVICE_HOST": "x"},
            listen=taken,
            advertise="node7:7440",
            pool={"host_bytes": "1000TiB"},
            affinity={"numa_node": 999},
            auth={"secret_file": "absent"},
            queue={"path": "/absent"},
        )
    assert (status, "SERVICE_HOST" in text) == (1, False)
    for finding in (
        "warn config the variable KVXFERD_LOG_LEVL is ignored fix: Name it KVXFERD_LOG_LEVEL.",
        "warn config peers are sent to node7:7440",
        "warn daemon none is running",
        f"FAIL daemon cannot listen on {taken}",
        "warn queues kernel.msgmax is 100",
        "fix: Run `sysctl kernel.msgmax=8192`",
        "FAIL queues kernel.msgmni is 0",
        "warn queues queue.path /absent gives no key",
        "FAIL memory the config needs 1000.0TiB",
        "FAIL cpus affinity.numa_node: this host has no NUMA node 999",
        "FAIL credentials auth.secret_file: absent: No such file",
    ):
        assert finding in text


def test_it_spots_an_engine_that_writes_to_another_key(cluster, doctor, queue, sender, cleanup):
    ours = sysv_ipc.MessageQueue(None, sysv_ipc.IPC_CREX, 0o666)
    cleanup.callback(ours.remove)
    daemon, key = cluster.daemon(), f"0x{queue.key:08x}"
    cluster.worker(daemon, signals="external", queue_key=ours.key)
    sender.do("queue", queue.key)
    sender.signal(0, 1, (0, 0, TOKENS))
    status, text = doctor(daemon=daemon)
    assert status == 1
    assert (
        f"FAIL queues process {sender.process.pid} has written 2 layer signals to queue {key}, "
        f"which nobody reads; the daemon reads 0x{ours.key:08x} (tp0 pp0 dp0) fix: "
    ) in text
    cluster.worker(daemon, name="right", signals="external", queue_key=queue.key)
    assert f"to queue {key}" not in doctor(daemon=daemon)[1]
    assert "were removed" not in doctor(daemon=daemon)[1]


def test_it_spots_a_queue_that_the_daemon_has_not_replaced(cluster, doctor, queue, cleanup):
    daemon = cluster.daemon()
    cluster.worker(daemon, signals="external", queue_key=queue.key)
    cluster.worker(daemon, name="other")
    ranks = fetch_overview(daemon.socket).details.ranks
    present = {rank.queue_key: None for rank in ranks if rank.queue_key != queue.key}
    found = [str(finding) for finding in queues._keys(Config(), ranks, present)]
    assert f"queues were removed: 0x{queue.key:08x}" in "".join(found)


@pytest.mark.parametrize(
    ("days", "finding"),
    [
        (3.5, "warn credentials tls.crt expires in 3 days"),
        (90.5, "ok credentials tls.crt is valid for 90 more days"),
        (-1, "FAIL credentials auth.tls_cert_file: tls.crt: peers would refuse it"),
    ],
)
def test_it_reads_a_certificates_end(cluster, doctor, days, finding):
    authority, end = (
        trustme.CA(),
        datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days),
    )
    certificate = authority.issue_cert("node", not_after=end)
    (cluster.folder / "tls.key").touch(0o600)
    certificate.private_key_pem.write_to_path(cluster.folder / "tls.key")
    certificate.cert_chain_pems[0].write_to_path(cluster.folder / "tls.crt")
    authority.cert_pem.write_to_path(cluster.folder / "ca.crt")
    files = {"tls_cert_file": "tls.crt", "tls_key_file": "tls.key", "tls_ca_file": "ca.crt"}
    assert finding in doctor(auth=files)[1]


def test_a_driver_that_does_not_load_is_named(monkeypatch, tmp_path):
    (node := tmp_path / "davinci_manager").touch()
    drivers = [("npu", node, "libabsent.so", "Install it."), ("cuda", node, "libm.so.6", "")]
    monkeypatch.setattr(host, "_DRIVERS", drivers)
    lacking, loaded = host.drivers()
    assert (lacking.verdict, "libabsent.so" in lacking.text, loaded.verdict) == ("warn", True, "ok")


def test_each_peer_gets_its_own_verdict(cluster, doctor, cleanup):
    ours, other = secret(cluster.folder, "ours", "a"), secret(cluster.folder, "other", "b")
    slow = cluster.daemon(auth=ours, send_rate_bytes_per_second="10MB")
    stranger = cluster.daemon(auth=other)
    closed = cleanup.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    nobody = f"127.0.0.1:{closed.getsockname()[1]}"
    peers = (f"--peer={a}" for a in (slow.address, stranger.address, nobody, "127.0.0.2:1"))
    status, text = doctor(*peers, auth=ours, transport="tcp", allowed_sources=["127.0.0.1"])
    findings = re.findall(r"^\w+ peer .*", text, re.M)
    assert (status, [line[:4] for line in findings]) == (1, ["warn", "warn", "ok p", *["FAIL"] * 3])
    assert re.search(r"sends 0\.0[01] GB/s over tcp.*send_rate_bytes_per_second", findings[0])
    assert "were not compared with this node's" in findings[1]
    assert "Give both daemons the same secret" in findings[3]
    assert "the connection was refused" in findings[4]
    assert "allowed_sources does not list 127.0.0.2:1" in findings[5]


def test_a_peer_is_timed_over_the_transport_of_the_config(cluster, doctor):
    settings = {"transport": "mooncake", "mooncake": OVER_TCP}
    with network_for("mooncake"):
        _, text = doctor("--peer", cluster.daemon(**settings).address, **settings)
    assert "GB/s over mooncake, verified" in text


def test_wrong_bytes_from_a_peer_are_a_failure(cluster, monkeypatch):
    address, content = Address.parse(cluster.daemon().address), pattern.content
    monkeypatch.setattr(pattern, "content", lambda layer, plane: content(min(layer, 6), plane))
    (finding,) = peer.examine(Config(), address)
    assert (finding.verdict, "wrong bytes" in finding.text) == ("FAIL", True)


def test_the_pattern_is_bounded_and_leaves_nothing_behind(cluster, cleanup):
    near, far = cluster.daemon(send_rate_bytes_per_second=4096), cluster.daemon()
    fail("mismatch", cluster.worker(far, model=pattern.MODEL, name="other").fetch("r", near))
    engine = cleanup.enter_context(kvxferd.connect(far.socket, model=pattern.MODEL))
    engine.allocate(pattern.LAYOUT, 5)
    *served, refused = (
        engine.receive(f"r{n}", source=near.address, blocks=[n], tokens=16) for n in range(5)
    )
    fail("overloaded", refused, naming="4 peers at a time")
    for transfer in served:
        transfer.cancel()
    mapped = lambda d: "kvxferd-pattern" in d.proc("maps").read_text()  # noqa: E731
    eventually(lambda: not mapped(near) and not mapped(far))
    assert near.metric("open_transfers") == near.metric("ranks") == 0
    succeed(engine.receive("again", source=near.address, blocks=[0], tokens=0))


def verdicts(device):
    return [(f.verdict, f.text) for f in round_trip.examine_device(Config(), device)]


def test_the_round_trip_passes_on_a_device_that_runs_late(late_device, monkeypatch):
    monkeypatch.setattr(Device, "fallbacks", lambda device: [])  # other tests have caused some
    assert [verdict for verdict, _ in verdicts(late_device)] == ["ok"] * 4


def test_it_fails_when_a_write_comes_after_its_event(monkeypatch):
    device, late = round_trip.TorchMemory("cpu"), []
    write = device.write

    def one_behind(*arguments):
        late.append(arguments)
        if len(late) > 1:
            write(*late.pop(0))

    monkeypatch.setattr(device, "write", one_behind)
    assert verdicts(device)[-1] == (
        "FAIL",
        "a transfer failed: the cache holds other bytes than were written",
    )


def test_it_fails_when_the_gate_opens_early(monkeypatch):
    monkeypatch.setattr(Step, "attention_end", lambda step, layer: step.attention_start(layer + 1))
    assert "layer 1 was loaded before its window" in verdicts(round_trip.TorchMemory("cpu"))[-1][1]


def test_it_passes_on_a_vendors_message(late_device):
    with late_device.broken():
        ((verdict, text),) = verdicts(late_device)
    assert (verdict, text.startswith("registering its tensors failed: ")) == ("FAIL", True)


def test_a_missing_framework_is_named(doctor):
    if Path("/dev/davinci_manager").exists():
        pytest.skip("hardware: this machine has an NPU")
    status, text = doctor("--device", "npu")
    assert status == 1
    assert re.search("FAIL npu .*torch_npu.* fix: Run this where the engine runs", text)
