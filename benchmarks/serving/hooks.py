"""The time inside the connector's hooks, on a prefill server."""

import contextlib
import json
import secrets
from pathlib import Path
from typing import Any

from serving.processes import Server, connector

from benchmarks.serving import calls
from kvxferd._cli.launch import LocalDaemon

_REQUESTS, _TOKENS = 20, 64


def measure(folder: Path, rounds: int) -> dict[str, list[float]]:
    """Each step's seconds, for "prefill" and "idle" steps."""
    log, flags = folder / "prefill.steps", ("--max-model-len", 256)
    timed = {"kv_connector": "Timed", "kv_connector_module_path": "benchmarks.serving.timed"}
    with contextlib.ExitStack() as stack:

        def server(transfer: dict[str, Any], **options: Any) -> Any:
            return stack.enter_context(
                contextlib.closing(Server(folder, transfer, *flags, **options))
            )

        near, far = (stack.enter_context(LocalDaemon(folder, n, transport="tcp")) for n in "ab")
        environment = {"KVXFERD_BENCH_STEPS": str(log)}
        prefill = server(connector("kv_producer", near) | timed, environment=environment)
        decode = server(connector("kv_consumer", far))
        prefill.ready()
        decode.ready()
        for _ in range(rounds * _REQUESTS):
            prompt = calls.new_prompt(_TOKENS)
            first, second = calls.both_params(secrets.token_hex(8), f"kvxferd1@{near.address}")
            stream = calls.ask(decode, prompt, 1, second)
            calls.whole(calls.ask(prefill, prompt, 1, first, stream=False))
            calls.streamed(stream)
        calls.streamed(calls.ask(prefill, calls.new_prompt(1), 100))
    steps: dict[str, list[float]] = {}
    for line in log.read_text().splitlines():
        kind, spent = json.loads(line)
        steps.setdefault(kind, []).append(sum(spent.values()) / 1e9)
    return steps
