"""The chart's pods, run with the walls that a pod has between its containers."""

import json
import os

import pytest
from support.waiting import eventually

from deploy.chart import render
from deploy.pods import Pod
from kvxferd._cli.child import Child

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")


def start(cleanup, folder, values):
    things = render(values)
    roles = ("prefill", "192.0.2.1"), ("decode", "192.0.2.2")
    prefill, decode = (Pod(cleanup, folder, things, *role) for role in roles)
    prefill.wire_to(decode)
    return prefill, decode


def engine_in(pod, cleanup, signals):
    pod.start_sidecar()
    pod.await_probes()
    with pod.in_engine():
        engine = cleanup.enter_context(Child("deploy.pod_engine:Engine", signals))
    engine.result()
    return engine


def test_kv_goes_from_pod_to_pod_on_an_engines_own_signals(cleanup, tmp_path):
    prefill, decode = start(cleanup, tmp_path, {"queueKeyPath": "/opt"})
    sender, receiver = engine_in(prefill, cleanup, "external"), engine_in(decode, cleanup, "client")
    user, process, address = sender.call("identity")
    assert (user, process, address) == (1000, 1, "192.0.2.1:7440")
    assert user != prefill.sidecar["securityContext"]["runAsUser"]
    eventually(
        lambda: not json.loads(prefill.kvxferd("status", "--json").stdout)["ranks"][0]["in_doubt"]
    )
    sender.call("begin")
    sender.call("signal", 4)
    receiver.call("fetch", address)
    sender.call("finish")
    checked = decode.kvxferd("doctor", "--peer", address)
    assert checked.returncode == 0, checked.stdout
    assert "over tcp, verified" in checked.stdout


def test_without_the_volume_the_keys_differ_and_the_doctor_says_so(cleanup, tmp_path):
    prefill, _ = start(cleanup, tmp_path, {})
    key = engine_in(prefill, cleanup, "external").call("signal", 2)
    checked = prefill.kvxferd("doctor")
    assert checked.returncode == 1
    assert (
        f"an engine has written 2 layer signals to queue 0x{key & 0xFFFFFFFF:08x}" in checked.stdout
    )
    assert "Mount one volume" in checked.stdout
