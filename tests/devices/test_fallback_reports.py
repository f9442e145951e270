"""What a rank's device goes without reaches both logs, the metrics and `doctor`, once."""

import pytest
from support.devices import Cpu
from support.waiting import eventually

from kvxferd._cli.doctor import daemon as doctor
from kvxferd._daemon.config.keys import Config
from kvxferd._devices import Device

UNPACKED = "packing", "no kernel loads", "Upgrade the driver."


@pytest.fixture
def lacking(monkeypatch):
    found = []
    monkeypatch.setattr(Device, "fallbacks", lambda device: list(found))
    return found


def warnings_of(daemon):
    findings, _ = doctor.examine(Config(socket=daemon.socket))
    return [(finding.text, finding.fix) for finding in findings if finding.verdict != "ok"]


def test_a_fallback_is_told_once_and_again_to_a_new_daemon(cluster, lacking, caplog):
    daemon = cluster.daemon()
    worker = cluster.worker(daemon, Cpu())
    assert (daemon.metric("fallback_ranks"), warnings_of(daemon)) == (0, [])
    lacking.append(UNPACKED)
    daemon.await_metric("fallback_ranks", 1, feature="packing")
    assert warnings_of(daemon) == [
        ("1 of its ranks go without packing on the device: no kernel loads", "Upgrade the driver.")
    ]
    lacking.append(("unheard of", "x" * 9000, "Wait."))
    eventually(lambda: len(warnings_of(daemon)) == 2)
    assert daemon.metric("fallback_ranks") == 1
    assert daemon.log_path.read_text().count("no kernel loads") == 1

    daemon.kill()
    daemon.start()
    daemon.await_metric("fallback_ranks", 1, feature="packing")
    assert caplog.text.count("packing on the device: no kernel loads. Upgrade the driver.") == 1
    worker.engine.close()
    daemon.await_metric("fallback_ranks", 0)
