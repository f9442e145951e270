"""What naming a model adds to its load: .venv-vllm/bin/python -m benchmarks.serving.naming

The load runs from the making of the engine's config until the engine is ready, with vLLM already
imported. The time added is what the engine spends inside naming, waits for its thread included.
The whole load also shows what that thread takes from the load, within the noise between two loads.
"""

import argparse
import functools
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from serving.processes import ENVIRONMENT, MODEL, connector

from benchmarks.rows import HEAD, Series, row
from kvxferd._cli.launch import LocalDaemon


def _load(source: str, transfer: dict[str, Any], results: Any) -> None:
    from serving.stepped import _Driver

    from kvxferd.engines._vllm.naming import Naming

    inside = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = method(*arguments)
            inside.append(time.perf_counter() - began)
            return result

        return call

    for name in ("__init__", "finish"):
        setattr(Naming, name, timed(getattr(Naming, name)))
    began = time.perf_counter()
    _Driver(source, transfer, kv_cache_memory_bytes=256 << 20)
    results.send((sum(inside), time.perf_counter() - began))
    os._exit(0)


def _measure(source: str, transfer: dict[str, Any]) -> tuple[float, float]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["serving.stepped"])
    ours, theirs = context.Pipe()
    process = context.Process(target=_load, args=(source, transfer, theirs))
    process.start()
    theirs.close()
    naming, load = ours.recv()
    process.join()
    return naming, load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    snapshot = snapshot_download(options.model, allow_patterns=["*.safetensors", "*.json"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cache = folder / "cache"
        os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=str(cache), VLLM_LOGGING_LEVEL="ERROR")
        copy = str(shutil.copytree(snapshot, folder / "copy"))
        daemon = LocalDaemon(folder, "naming")
        try:
            named, by_hand = connector("kv_both", daemon), connector("kv_both", daemon, model="m")
            cases = {
                "by hand": (copy, by_hand),
                "From the Hub's cache": (snapshot, named),
                "A folder, the first time": (copy, named),
                "A folder, again": (copy, named),
            }
            _measure(copy, by_hand)  # fills vLLM's own caches
            found: dict[str, list[tuple[float, float]]] = {case: [] for case in cases}
            for _ in range(options.rounds):
                shutil.rmtree(cache / "kvxferd", ignore_errors=True)
                for case, arguments in cases.items():
                    found[case].append(_measure(*arguments))
        finally:
            daemon.stop()
    plain = Series("a load with a name by hand", [load for _, load in found.pop("by hand")], "s")
    print(*HEAD, sep="\n")
    for case, times in found.items():
        inside, whole = (Series("", list(values), "s") for values in zip(*times, strict=True))
        print(row(f"{case}: inside naming", inside, plain, high=0.02))
        print(row(f"{case}: the whole load", whole, plain))


if __name__ == "__main__":
    main()
