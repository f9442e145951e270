"""The Helm chart, against a real API server."""

import json
from importlib.metadata import version

import pytest
import yaml

from deploy.chart import TP8, command_of, helm, pod_of, render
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
    "router": {"service": {"type": "NodePort", "port": 80}, "podLabels": {"team": "1"}},
    "disruptionBudget": {"minAvailable": "50%"},
    "modelVolume": {"source": {"emptyDir": {}}, "readOnly": False},
}


def named(pod, name):
    return {**pod, "metadata": {**pod["metadata"], "name": name}}


@pytest.mark.parametrize("given", [({}, "nvidia", *TP8), ({}, "ascend"), (UNUSUAL,)])
def test_the_api_takes_every_object_and_the_pods_are_restricted(api, given):
    things, namespace = render(*given), api.restricted_namespace()
    pods = [named(pod_of(things, role), role) for role in ROLES]
    assert {"ConfigMap", "Deployment", "NetworkPolicy", "Service"} <= {kind for kind, _ in things}
    for thing in (*things.values(), *pods, named(pod_of(things, "router"), "router")):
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
        words = command_of(things, role)
        assert {"--host=::", "--port=9000", "--kv-transfer-config", "-tp=2"} <= set(words)
        assert {"HOME", "A"} <= {entry["name"] for entry in engine["env"]}


def admitted(things):
    """Who may reach what, as (source, role, port). A source outside the release is its selector."""

    def chosen(selector):
        for role in (*ROLES, "router"):
            labels = pod_of(things, role)["metadata"]["labels"]
            rules = selector.get("matchExpressions", [])
            assert all(rule["operator"] == "NotIn" for rule in rules)
            barred = any(labels[rule["key"]] in rule["values"] for rule in rules)
            if selector["matchLabels"].items() <= labels.items() and not barred:
                yield role

    def sources(peer):
        return chosen(peer["podSelector"]) if "podSelector" in peer else [peer["ipBlock"]["cidr"]]

    policies = [thing["spec"] for (kind, _), thing in things.items() if kind == "NetworkPolicy"]
    assert sorted(r for p in policies for r in chosen(p["podSelector"])) == [
        *sorted(ROLES),
        "router",
    ]
    return {
        (source, role, port["port"])
        for policy in policies
        for role in chosen(policy["podSelector"])
        for rule in policy["ingress"] or []
        for peer in rule["from"]
        for source in sources(peer)
        for port in rule["ports"]
    }


def test_each_port_admits_only_whom_it_should_and_an_empty_list_admits_nobody():
    def policy(monitoring=None, **lists):
        peers = {key: [{"ipBlock": {"cidr": name}}] for key, name in lists.items()}
        values = {"networkPolicy": {"engineFrom": [], "metricsFrom": [], **peers}}
        return admitted(render({**values, "enginePort": 9000, "monitoring": monitoring or {}}))

    def to_engines(source, port):
        return {(source, role, port) for role in ROLES}

    own = to_engines("decode", 7440) | to_engines("router", 9000)
    assert policy() == own
    assert policy(engineFrom="a") == own | to_engines("a", 9000) | {("a", "router", 8000)}
    scraped = own | to_engines("m", 9440) | {("m", "router", 29000)}
    assert policy(routerFrom="c", metricsFrom="m") == scraped | {("c", "router", 8000)}
    assert policy({"podMonitor": True}, metricsFrom="m") == scraped | to_engines("m", 9000)
    assert policy({"podMonitor": True, "engineMetrics": False}, metricsFrom="m") == scraped


def test_the_monitor_scrapes_daemons_engines_and_routers_as_three_jobs():
    things, found = render({"monitoring": {"podMonitor": True}}), set()
    monitor = things["PodMonitor", "kv"]["spec"]
    for role in (*ROLES, "router"):
        pod = pod_of(things, role)
        labels = pod["metadata"]["labels"]
        assert monitor["selector"]["matchLabels"].items() <= labels.items()
        containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
        ports = {p["name"]: p["containerPort"] for c in containers for p in c["ports"]}
        for endpoint in (e for e in monitor["podMetricsEndpoints"] if e["port"] in ports):
            new = {r["targetLabel"]: r.get("replacement") for r in endpoint.get("relabelings", [])}
            found.add((role, ports[endpoint["port"]], new.get("job", labels[monitor["jobLabel"]])))
    engines = {(r, *target) for r in ROLES for target in ((9440, "kvxferd"), (8000, "vllm"))}
    assert found == engines | {("router", 29000, "vllm-router")}


def test_the_monitoring_objects_hold_the_files():
    things = render({"monitoring": {"alerts": True, "dashboard": True}})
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
        ({"decode": {"engine": {"options": {"--seed": 1}}}}, "'--seed' not allowed"),
        ({"decode": {"engine": {"options": ["seed"]}}}, "/decode/engine/options"),
        ({"decode": {"engine": {"options": {"port": 1}}}}, "use enginePort"),
        ({"router": {"options": {"kv-connector": "mooncake"}}}, "router.options.kv-connector"),
        ({"router": {"service": {"type": "Ingress"}}}, "/router/service/type"),
        ({"podLabels": {"app.kubernetes.io/component": "x"}}, "/podLabels/app.kubernetes.io"),
        ({"modelVolume": {"source": {"claimName": "x"}}}, "/modelVolume/source/claimName"),
        ({"disruptionBudget": {"minAvailable": 1, "maxUnavailable": 1}}, "not both"),
        ({"leaveSeconds": "15s"}, "/leaveSeconds"),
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
