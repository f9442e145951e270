"""What the unit and the chart rely on in systemd and Kubernetes."""

import re

import pytest

from deploy.chart import TP8, pod_of, render
from deploy.unit import SETTINGS, allowed_calls
from kvxferd._daemon.config.keys import Config

ROLES = ("prefill", "decode")


def deadlines(things):
    specs = (things["Deployment", f"kv-{role}"]["spec"] for role in ROLES)
    return [spec.get("progressDeadlineSeconds", 600) for spec in specs]


def test_private_devices_alone_keeps_devices_away_and_the_clock_is_still_safe():
    """An allow-list of devices would outlast the manual's PrivateDevices=no."""
    assert not {"ProtectClock", "DeviceAllow", "DevicePolicy", "RootImage"} & SETTINGS.keys()
    assert SETTINGS["CapabilityBoundingSet"] == ""
    assert not {"clock_settime", "clock_adjtime", "settimeofday", "adjtimex"} & allowed_calls()


def test_systemd_waits_for_the_drain():
    assert int(SETTINGS["TimeoutStopSec"]) >= Config().drain_timeout_seconds + 5


@pytest.mark.parametrize("vendor", ["nvidia", "ascend"])
def test_kubernetes_waits_for_a_slow_start_a_busy_server_and_both_drains(vendor):
    things = render(vendor=vendor)
    for role, deadline in zip(ROLES, deadlines(things), strict=True):
        pod = pod_of(things, role)["spec"]
        (sidecar,), (engine,) = pod["initContainers"], pod["containers"]
        starts = [container["startupProbe"] for container in (sidecar, engine)]
        assert deadline > sum(p["periodSeconds"] * p["failureThreshold"] for p in starts)
        probes = [v for c in (sidecar, engine) for k, v in c.items() if k.endswith("Probe")]
        assert min(probe.get("timeoutSeconds", 1) for probe in probes) >= 3
        engine_drain = int(re.search(r"--shutdown-timeout=(\d+)", " ".join(engine["args"]))[1])
        program, leaving = engine["lifecycle"]["preStop"]["exec"]["command"]
        assert program == "sleep"
        stop = int(leaving) + engine_drain + Config().drain_timeout_seconds
        assert pod["terminationGracePeriodSeconds"] == stop + 10


def test_the_grace_period_follows_each_step_of_a_stop_unless_it_is_given():
    def periods(*given):
        things = render(*given)
        return [pod_of(things, role)["spec"]["terminationGracePeriodSeconds"] for role in ROLES]

    assert periods({}, "nvidia", *TP8) == [75, 165]
    slow = {"extraArgs": ["--shutdown_timeout", "100"]}
    prefill = {"engine": slow, "config": {"drain_timeout_seconds": 0.5}}
    decode = {"pod": {"terminationGracePeriodSeconds": 7}}
    assert periods({"leaveSeconds": 0, "prefill": prefill, "decode": decode}, "nvidia") == [111, 7]


def test_the_progress_deadline_follows_a_roles_probes_unless_it_is_given():
    assert deadlines(render()) == [1200, 1200]  # an engine without a probe
    slow = {"startupProbe": {"failureThreshold": 100_000, "initialDelaySeconds": 7}}
    values = {"prefill": {"engine": slow}, "decode": {"progressDeadlineSeconds": 2_000_000}}
    assert deadlines(render(values, "nvidia")) == [1_001_207, 2_000_000]
