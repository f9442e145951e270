"""The chart's values for SGLang: its real router follows pods on a real API server, and real
servers run with the pods' arguments."""

import contextlib
import sys

from deploy.api_server import ApiServer
from deploy.programs import CHART, patiently

from deploy.chart import command_of, helm
from sglang_serving.models import prompt
from sglang_serving.processes import Generating

PORT = 18000
HOSTS = {"prefill": "127.0.0.2", "decode": "127.0.0.3"}


def test_a_request_goes_through_the_charts_router_and_servers(site, llama):
    stack = site.started(contextlib.ExitStack())
    api = ApiServer(site.folder, stack)
    namespace = api.restricted_namespace()
    flags = "--kubeconfig", api.kubeconfig, "--namespace", namespace
    values = {"model": str(llama), "enginePort": PORT}
    helm("install", "kv", CHART, *flags, "--values", CHART / "values-sglang.yaml", values=values)
    found = api.must("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments")["items"]
    things = {("Deployment", thing["metadata"]["name"]): thing for thing in found}
    pods, servers = f"/api/v1/namespaces/{namespace}/pods", {}
    for role, host in HOSTS.items():
        command, subcommand, *words = command_of(things, role)
        assert (command, subcommand) == ("sglang", "serve")
        words = " ".join(words).replace("0.0.0.0", host)
        servers[role] = site.server(llama, role, words, site.daemon(listen=f"{host}:7440"))
    for role, host in HOSTS.items():
        patiently(lambda role=role: "ready to roll" in servers[role].log())
        template = things["Deployment", f"kv-{role}"]["spec"]["template"]
        api.must("POST", pods, template | {"metadata": template["metadata"] | {"name": role}})
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIP": host, "conditions": ready}
        api.must("PATCH", f"{pods}/{role}/status", {"status": status})

    account = things["Deployment", "kv-router"]["spec"]["template"]["spec"]["serviceAccountName"]
    api.write_kubeconfig(config := site.folder / "router.yaml", api.token_of(namespace, account))
    python, *words = command_of(things, "router")
    assert python == "python3"
    router = Generating(site.folder, 8000, [sys.executable, *words], {"KUBECONFIG": str(config)})
    site.started(router)
    patiently(lambda: router.call("GET", "/readiness")[0] == 200, "both pods in the router")
    router.check(llama, prompt(100))
    assert servers["decode"].daemon.metric("bytes_total", direction="receive") == 100 * 1024
