"""Real vLLM servers and routers, as child processes. The benchmark uses them too."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.ports import free_port
from kvxferd._cli.launch import die_with_parent
from serving import install

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",  # some layers would compile even in eager mode
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONSAFEPATH": "1",  # the checkout's kvxferd has no native module
}
_BIN = Path(sys.executable).parent
_START_SECONDS = 400


def connector(role, daemon, policy="fail", **options):
    return {
        "kv_connector": "KvxferdConnector",
        "kv_connector_module_path": "kvxferd.engines.vllm",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"socket": daemon.socket, **options},
    }


def multi(*children):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": list(children)},
    }


class Process:
    """It serves HTTP on `port`, once `ready` has returned."""

    health = "/health"

    def __init__(self, folder, port, command, environment=()):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.log_path = folder / f"{port}.log"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                cwd=folder,
                env={**os.environ, **ENVIRONMENT, **dict(environment)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )

    def ready(self):
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.call("GET", self.health)
            except ConnectionError:
                time.sleep(0.1)
            else:
                return self
        raise RuntimeError(f"{self.process.args} did not start:\n{self.log()[-4000:]}")

    def log(self):
        return self.log_path.read_text()

    def open(self, method, path, body=None, headers=(), port=None):
        connection = http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            method, path, data, {"Content-Type": "application/json", **dict(headers)}
        )
        return connection

    def call(self, method, path, body=None, headers=(), port=None):
        connection = self.open(method, path, body, headers, port)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1])
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def close(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.returncode > 0 or "EngineDeadError" in self.log():
            print(self.log()[-60000:])


class Server(Process):
    def __init__(
        self, folder, transfer, *flags, model=MODEL, cache_mib=256, environment=(), under=()
    ):
        port = free_port()
        command = [*under, _BIN / "vllm", "serve", model, "--host", "127.0.0.1", "--port", port]
        command += ["--dtype", "float32", "--enforce-eager", "-cc", '{"custom_ops":["none"]}']
        command += ["--block-size", BLOCK, "--kv-cache-memory-bytes", cache_mib << 20]
        command += ["--max-num-seqs", 8, "--enable-prompt-tokens-details", *flags]
        if transfer is not None:
            command += ["--kv-transfer-config", json.dumps(transfer)]
        super().__init__(folder, port, command, environment)


class Router(Process):
    def __init__(self, folder, prefill, decode, *flags):
        port = free_port()
        command = [_BIN / "kvxferd", "route", "--listen", f"127.0.0.1:{port}", *flags]
        command += ["--prefill", *(s.url for s in prefill), "--decode", *(s.url for s in decode)]
        super().__init__(folder, port, command)

    def ready(self):
        while super().ready() and not re.search(r"info ready", self.log()):
            time.sleep(0.01)
        return self


class VllmRouter(Process):
    """vllm-router calls prefill and then decode. As for "nixl", decode gets the params of prefill's
    reply. As for "mooncake", the router makes them up, with what the bootstrap port tells it."""

    def __init__(self, folder, kind, prefill, decode, bootstrap_port):
        port = free_port()
        command = [sys.executable, "-m", "vllm_router.launch_router", "--kv-connector", kind]
        command += ["--vllm-pd-disaggregation"]
        command += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--prefill", prefill.url, bootstrap_port, "--decode", decode.url]
        super().__init__(folder, port, [*command, "--worker-startup-check-interval", 1])


class ExampleProxy(Process):
    """One of vLLM's own, unchanged. It calls both servers "together" or "in turn"."""

    def __init__(self, folder, kind, prefill, decode, bootstrap_port=None):
        port, script = free_port(), install.EXAMPLES / Path(install.PROXIES[kind]).name
        command = [sys.executable, script, "--host", "127.0.0.1", "--port", port]
        self._greets = kind == "together"
        if self._greets:
            command += ["--prefill", prefill.url, bootstrap_port, "--decode", decode.url]
        else:
            command += ["--prefiller-host", "127.0.0.1", "--prefiller-port", prefill.port]
            command += ["--decoder-host", "127.0.0.1", "--decoder-port", decode.port]
        super().__init__(folder, port, command, {"PYTHONUNBUFFERED": "1"})

    def ready(self):
        deadline = time.monotonic() + 30
        while super().ready() and self._greets and "are ready" not in self.log():
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.05)
        return self


class AscendProxy(Process):
    """One of vllm-ascend's own, unchanged: "ascend" calls in turn, "layerwise" is called back."""

    health = "/healthcheck"

    def __init__(self, folder, kind, prefill, decode, port):
        command = [sys.executable, install.EXAMPLES / Path(install.ASCEND_PROXIES[kind]).name]
        command += ["--host", "127.0.0.1", "--port", port, "--workers", 1]
        command += ["--prefiller-hosts", "127.0.0.1", "--prefiller-ports", prefill.port]
        command += ["--decoder-hosts", "127.0.0.1", "--decoder-ports", decode.port]
        super().__init__(folder, port, command, {"TMPDIR": str(folder)})
