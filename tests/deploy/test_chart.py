"""The Helm chart, against a real API server."""

import contextlib
import json
import re
from importlib.metadata import version

import pytest
import yaml

from deploy.api_server import ApiServer
from deploy.chart import helm, pod_of, render
from deploy.programs import CHART
from kvxferd._daemon.config.file import load_config

ROLES = ("prefill", "decode")
UNUSUAL = {
    "auth": {"existingSecret": "certificates", "tls": True},
    "ipv6": True,
    "queueKeyPath": "/opt",
    "config": {"pool": {"host_bytes": 68719476736}, "gate": {"saves": True}},
    "prefill": {
        "replicas": 0,
        "config": {"gate": {"saves": False}, "queue": {"scheme": "custom"}},
        "sidecar": {"env": [{"name": "KVXFERD_DATA_THREADS", "value": "4"}]},
        "pod": {"nodeSelector": {"role": "prefill"}},
    },
    "networkPolicy": {"allPortsBetweenPods": True, "metricsFrom": []},
    "monitoring": {"dashboard": True, "labels": {"release": "1"}},
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield ApiServer(tmp_path_factory.mktemp("api"), stack)


def named(pod, name):
    return {**pod, "metadata": {**pod["metadata"], "name": name}}


@pytest.mark.parametrize(("vendor", "values"), [("nvidia", {}), ("ascend", {}), (None, UNUSUAL)])
def test_the_api_takes_every_object_and_the_pods_are_restricted(api, vendor, values):
    things, namespace = render(values, vendor), api.restricted_namespace()
    pods = [named(pod_of(things, role), role) for role in ROLES]
    assert {"ConfigMap", "Deployment", "NetworkPolicy", "Service"} <= {kind for kind, _ in things}
    for thing in (*things.values(), *pods):
        status, text = api.create(thing, namespace)
        assert status == 201, text
    for pod in pods:
        assert [c["restartPolicy"] for c in pod["spec"]["initContainers"]] == ["Always"]
        assert "sysctls" not in pod["spec"]["securityContext"]


@pytest.mark.parametrize(
    ("values", "refusal"),
    [({"pod": {"hostIPC": True}}, "violates PodSecurity"), ({"sidecar": {"imgae": "x"}}, "imgae")],
)
def test_the_api_would_refuse_a_wrong_pod(api, values, refusal):
    pod = named(pod_of(render(values), "prefill"), "wrong")
    status, text = api.create(pod, api.restricted_namespace())
    assert status >= 400
    assert refusal in text


def test_an_upgrade_keeps_the_secret_that_the_install_made(api):
    namespace, secrets = api.restricted_namespace(), []
    for verb in ("install", "upgrade"):
        where = "--kubeconfig", api.kubeconfig, "--namespace", namespace
        helm(verb, "kv", CHART, *where, values={"decode": {"replicas": len(secrets)}})
        _, text = api.call("GET", f"/api/v1/namespaces/{namespace}/secrets/kv-auth")
        secrets.append(json.loads(text)["data"])
    assert secrets[0] == secrets[1] != render()["Secret", "kv-auth"]["data"]


def test_a_roles_config_is_merged_over_the_common_one(tmp_path):
    things, configs = render(UNUSUAL), []
    for role in ROLES:
        (tmp_path / role).write_text(things["ConfigMap", f"kv-{role}"]["data"]["kvxferd.yaml"])
        configs.append(load_config(tmp_path / role))
    found = [(c.pool.host_bytes, c.gate.saves, c.queue.scheme, str(c.listen)) for c in configs]
    assert found == [
        (64 << 30, False, "custom", "[::]:7440"),
        (64 << 30, True, "ftok", "127.0.0.1:7440"),
    ]
    assert all(config.auth.tls_ca_file for config in configs)


@pytest.mark.parametrize("vendor", ["nvidia", "ascend"])
def test_the_engine_gets_its_address_and_what_is_added(vendor):
    extra = {"image": "e", "extraArgs": ["-tp=2"], "extraEnv": [{"name": "A", "value": "b"}]}
    things = render({"engine": extra, "enginePort": 9000, "ipv6": True}, vendor)
    for role in ROLES:
        (engine,) = pod_of(things, role)["spec"]["containers"]
        variables = {entry["name"]: entry["value"] for entry in engine["env"]}
        words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], w) for w in engine["args"]]  # noqa: B023
        assert {"--host=::", "--port=9000", "--kv-transfer-config", "-tp=2"} <= set(words)
        assert {"HOME", "A"} <= variables.keys()


def test_only_decode_pods_reach_the_kv_port_and_an_empty_list_admits_nobody():
    things = render({"networkPolicy": {"engineFrom": [], "metricsFrom": []}})
    policy = things["NetworkPolicy", "kv"]["spec"]
    (rule,) = policy["ingress"]
    (source,) = rule["from"]

    def chosen(selector):
        wanted = selector["matchLabels"].items()
        return [r for r in ROLES if wanted <= pod_of(things, r)["metadata"]["labels"].items()]

    assert chosen(policy["podSelector"]) == list(ROLES)
    assert (chosen(source["podSelector"]), rule["ports"]) == (["decode"], [{"port": 7440}])


def test_the_monitoring_objects_fit_the_pods_and_hold_the_files():
    things = render({"monitoring": dict.fromkeys(("podMonitor", "alerts", "dashboard"), True)})
    monitor = things["PodMonitor", "kv"]["spec"]
    for pod in (pod_of(things, role) for role in ROLES):
        labels = pod["metadata"]["labels"]
        assert monitor["selector"]["matchLabels"].items() <= labels.items()
        assert labels[monitor["jobLabel"]] == "kvxferd"
        ports = {p["name"]: p["containerPort"] for p in pod["spec"]["initContainers"][0]["ports"]}
        assert ports[monitor["podMetricsEndpoints"][0]["port"]] == 9440
    rules, dashboard = (
        (CHART / "monitoring" / n).read_text() for n in ("alerts.yaml", "dashboard.json")
    )
    assert things["PrometheusRule", "kv"]["spec"] == yaml.safe_load(rules)
    assert things["ConfigMap", "kv-dashboard"]["data"] == {"kvxferd.json": dashboard}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"engine": {}}, "set engine.image"),
        ({"model": ""}, "set model"),
        ({"auth": {"tls": True}}, "auth.tls needs auth.existingSecret"),
        ({"prefil": {}}, "prefil"),
    ],
)
def test_wrong_values_are_named(values, message):
    nvidia = "--values", CHART / "values-nvidia.yaml"
    result = helm("template", CHART, *nvidia, values=values, check=False)
    assert result.returncode
    assert message in result.stderr


def test_the_chart_is_for_this_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == version("kvxferd")
