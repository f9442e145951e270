"""Upgrades of the chart, on a real API server."""

import pytest

from deploy.chart import helm, pod_of, render
from deploy.programs import CHART, ROOT, run

RELEASE = "e29c662"
ROLES = ("prefill", "decode")
RELEASED_VALUES = {
    "engine": {"image": "e", "extraArgs": ["-tp=2"], "extraEnv": [{"name": "A", "value": "b"}]},
    "pod": {"terminationGracePeriodSeconds": 90},
    "prefill": {"replicas": 3, "engine": {"args": ["$(MODEL)", "--kv-transfer-config", "{}"]}},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    run("git", "-C", ROOT, "archive", "--output", folder / "tar", f"{RELEASE}:deploy/chart")
    run("tar", "-xf", "tar", cwd=folder)
    return folder


def where(api):
    namespace = api.restricted_namespace()
    flags = "--kubeconfig", api.kubeconfig, "--namespace", namespace
    return flags, f"/apis/apps/v1/namespaces/{namespace}/deployments"


def replicas(api, path):
    return {d["metadata"]["name"]: d["spec"]["replicas"] for d in api.must("GET", path)["items"]}


@pytest.mark.parametrize("vendor", ["nvidia", "ascend"])
def test_the_released_values_give_the_same_engines(released, vendor):
    files = "--values", released / f"values-{vendor}.yaml"
    before = render(RELEASED_VALUES, None, *files, chart=released)
    for role in ROLES:
        old = pod_of(before, role)["spec"]
        new = pod_of(render(RELEASED_VALUES, None, *files), role)["spec"]
        del new["containers"][0]["lifecycle"]
        assert new["containers"] == old["containers"]
        others = old.keys() - {"initContainers"}  # the daemon's probes have changed
        assert {key: new[key] for key in others} == {key: old[key] for key in others}


def test_the_released_chart_can_be_upgraded_with_its_own_defaults_and_then_with_todays(
    api, released
):
    flags, path = where(api)
    nvidia = "--values", released / "values-nvidia.yaml"
    helm("install", "kv", released, *flags, *nvidia, values=RELEASED_VALUES)
    helm("upgrade", "kv", CHART, *flags, "--reuse-values")
    assert replicas(api, path) == {"kv-prefill": 3, "kv-decode": 1}
    helm("upgrade", "kv", CHART, *flags, "--reset-then-reuse-values")
    assert replicas(api, path) == {"kv-prefill": 3, "kv-decode": 1, "kv-router": 2}


def test_an_upgrade_keeps_an_autoscalers_numbers(api):
    flags, path = where(api)
    scaled = {"kv-prefill": 4, "kv-decode": 5, "kv-router": 6}
    helm("install", "kv", CHART, *flags, values={"router": {"replicas": None}})
    for name, count in scaled.items():
        api.must("PATCH", f"{path}/{name}/scale", {"spec": {"replicas": count}})
    helm("upgrade", "kv", CHART, *flags, values={"router": {"replicas": None}, "model": "next"})
    assert replicas(api, path) == scaled
