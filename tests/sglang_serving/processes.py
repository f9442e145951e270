"""Real SGLang servers and routers, as child processes. The benchmark uses them too."""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import sys
from pathlib import Path

import psutil
from serving.processes import Process
from support.private_network import is_private

from benchmarks.ports import free_port

_HERE = Path(__file__).parent
PATCHED = _HERE / "serve_patched.py"
SHIMS = _HERE / "shims"
_SGLANG = Path(importlib.util.find_spec("sglang").origin).parent
_MODELS = {"deepseek_v2", "gemma3_causal", "lfm2", "llama", "qwen2"}
ENVIRONMENT = {
    # Or each process would import hundreds.
    "SGLANG_DISABLED_MODEL_ARCHS": ",".join(
        path.stem for path in (_SGLANG / "srt/models").glob("*.py") if path.stem not in _MODELS
    ),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join([str(SHIMS), *filter(None, [os.getenv("PYTHONPATH")])]),
}
FLAGS = (
    "--device cpu --host 127.0.0.1 --dtype float32 --attention-backend torch_native "
    "--sampling-backend pytorch --grammar-backend none --page-size 16 --max-total-tokens 4096 "
    "--max-running-requests 8 --sleep-on-idle --admin-api-key tests"
)
INTERPRETED = {"TRITON_INTERPRET": "1"}  # runs SGLang's Triton kernels on a CPU
LINKER = (
    "--enable-unified-cache-external-linker --unified-cache-external-linker-backend dynamic "
    "--unified-cache-external-linker-config "
    '{"linker":"KvxferdLinker","linker_module_path":"kvxferd.engines.sglang"}'
)


class Generating(Process):
    def generate(self, prompt, tokens=6, **fields):
        """The status, and the reply of /generate for these token ids."""
        status, text = self.call("POST", "/generate", body_of(prompt, tokens, **fields))
        return status, json.loads(text)

    def check(self, model, prompt, tokens=6, **fields):
        status, reply = self.generate(prompt, tokens, **fields)
        assert status == 200, reply
        assert len(reply["output_ids"]) == tokens
        model.check(prompt, reply)
        return reply

    def _ready_at(self, path):
        while super().ready() and self.call("GET", path)[0] != 200:
            with contextlib.suppress(psutil.TimeoutExpired):
                psutil.Process(self.process.pid).wait(0.1)
        return self


def body_of(prompt, tokens=6, **fields):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **fields}


class Server(Generating):
    """`mode` is "prefill", "decode" or None. `flags` is one string."""

    can_flush = True

    def __init__(
        self,
        folder,
        model,
        mode=None,
        daemon=None,
        flags="",
        environment=(),
        backend="kvxferd",
        launcher=_HERE / "serve.py",
        port=None,
    ):
        assert is_private(), "SGLang listens on every address"
        self.daemon, port = daemon, port or free_port()
        flags = flags.split()
        command = [sys.executable, launcher, "serve", "--model-type", "llm", "--model-path", model]
        command += ["--port", port, "--nccl-port", free_port(), *FLAGS.split()]
        if mode:
            command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", backend]
        if mode == "decode":  # the default pins host memory through CUDA
            command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        cores = sorted(os.sched_getaffinity(0))
        own = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, (cores * 8)[: _ranks(flags)]))}
        own = own if _ranks(flags) > 1 else {}
        own |= {"XDG_CACHE_HOME": str(folder), "HF_HOME": _hub_home()}
        own |= {"KVXFERD_SOCKET": daemon.socket} if daemon else {}
        super().__init__(folder, port, [*command, *flags], ENVIRONMENT | own | dict(environment))

    def open(self, method, path, body=None, headers=(), port=None):
        return super().open(method, path, body, {"Authorization": "Bearer tests"}, port)

    def ready(self):
        """Once it has warmed up."""
        return self._ready_at("/health")

    def is_idle(self):
        """SGLang flushes its cache only if no request is left. Once idle, it also checks that every
        page is free or cached, and stops if one is not."""
        return self.call("POST", "/flush_cache")[0] == 200

    def used_tokens(self):
        loads = json.loads(self.call("GET", "/v1/loads")[1])["loads"]
        return sum(load["num_used_tokens"] for load in loads)

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                server = psutil.Process(self.process.pid)
                for process in [*server.children(recursive=True), server]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
        self.process.wait()
        print(self.log().partition("Scheduler hit an exception")[2][:20000], end="")


class SglangRouter(Generating):
    def __init__(self, folder, prefill, decode, bootstrap_port):
        port = free_port()
        command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        command += ["--prefill", prefill.url, bootstrap_port, "--decode", decode.url]
        command += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        super().__init__(folder, port, [*command, "--worker-startup-check-interval", 1])

    def ready(self):
        return self._ready_at("/readiness")


class Router(Generating):
    def __init__(self, folder, prefill, decode):
        port = free_port()
        command = [sys.executable, "-m", "kvxferd", "route", "--engine", "sglang"]
        command += ["--listen", f"127.0.0.1:{port}", "--drain-seconds", 0]
        command += ["--prefill", *(s.url for s in prefill), "--decode", *(s.url for s in decode)]
        super().__init__(folder, port, command)

    def ready(self):
        while super().ready() and not re.search(r"info ready", self.log()):
            pass
        return self


def _ranks(flags):
    sizes = dict(itertools.pairwise(flags))
    return int(sizes.get("--tp-size", 1)) * int(sizes.get("--pp-size", 1))


def _hub_home():
    return os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface")
