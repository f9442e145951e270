"""A release's real vllm-router, with its pod's arguments and account, and a kubelet's part for the
engines' pods."""

import contextlib
import http.client
import json
import subprocess

from deploy.chart import command_of, helm
from deploy.programs import CHART, own_loopback, patiently, program
from deploy.stand_in import StandIn
from kvxferd._cli.launch import die_with_parent

_ENGINE_PORT = 18000


class FrontDoor:
    def __init__(self, api, folder, stack):
        self._api, self._stack, self._host = api, stack, own_loopback()
        self.namespace = namespace = api.restricted_namespace()
        flags = "--kubeconfig", api.kubeconfig, "--namespace", namespace
        helm("install", "kv", CHART, *flags, values={"enginePort": _ENGINE_PORT})
        found = api.must("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments")["items"]
        self._things = {("Deployment", thing["metadata"]["name"]): thing for thing in found}
        self.pods = f"/api/v1/namespaces/{namespace}/pods"
        pod = self._template("router")["spec"]
        (self._container,) = pod["containers"]
        self.token = api.token_of(namespace, pod["serviceAccountName"])
        api.write_kubeconfig(folder / "kubeconfig", self.token)
        patiently(lambda: api.call("GET", self.pods, token=self.token)[0] == 200, "the role")
        name, *words = (
            w.replace("0.0.0.0", self._host) for w in command_of(self._things, "router")
        )
        self.process = subprocess.Popen(
            [program(name), *words],
            env={"KUBECONFIG": str(folder / "kubeconfig")},
            preexec_fn=die_with_parent,
        )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        patiently(lambda: self.process.poll() is not None or self.probe("startupProbe"))
        assert self.probe("livenessProbe")

    def add(self, role, name, ready=True, labels=None):
        engine = self._stack.enter_context(contextlib.closing(StandIn(name, _ENGINE_PORT)))
        template = self._template(role)
        metadata = {"name": name, "labels": template["metadata"]["labels"] | (labels or {})}
        spec = {**template["spec"], "nodeName": "node"}  # a pod on no node is deleted at once
        self._api.must("POST", self.pods, {"metadata": metadata, "spec": spec})
        self.mark(engine, ready)
        return engine

    def mark(self, engine, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": engine.address, "conditions": conditions}
        self._api.must("PATCH", f"{self.pods}/{engine.name}/status", {"status": status})

    def delete(self, engine, **options):
        return self._api.must("DELETE", f"{self.pods}/{engine.name}", options or None)

    def await_engines(self, *engines):
        urls = {f"http://{engine.address}:{_ENGINE_PORT}" for engine in engines}
        patiently(lambda: set(json.loads(self.call("/list_workers")[1])["urls"]) == urls, urls)

    def ask(self):
        """The names of the prefill and the decode that served a request, or the error's status."""
        status, text = self.call("/v1/completions", {"model": "m", "prompt": "Hello"})
        return tuple(json.loads(text)["choices"][0]["text"].split()) if status == 200 else status

    def probe(self, name):
        get = self._container[name]["httpGet"]
        return self.call(get["path"], port=get["port"])[0] == 200

    def call(self, path, body=None, port="router"):
        (number,) = (p["containerPort"] for p in self._container["ports"] if p["name"] == port)
        connection = http.client.HTTPConnection(self._host, number, timeout=60)
        with contextlib.closing(connection):
            method, headers = "POST" if body else "GET", {"Content-Type": "application/json"}
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def _template(self, role):
        return self._things["Deployment", f"kv-{role}"]["spec"]["template"]
