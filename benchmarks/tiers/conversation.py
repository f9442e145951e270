"""A conversation's fifth turn in vLLM after a restart, and in an engine that still holds it."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from serving.processes import connector
from serving.stepped import MODELS, Stepped, prompt_of

from benchmarks.cluster_load import await_uploads
from benchmarks.rows import Series, row
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.launch import LocalDaemon

_QUESTION, _ANSWER, _LAST_QUESTION, _LAYERS = 392, 9, 200, 6
# The layers of SmolLM2-135M, with random weights.
_SHAPE = {
    "vocab_size": 256,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "full attention": ("plain", {}),
    "sliding windows": ("windows", {"sliding_window": 512}),
    "a hybrid model": ("state", {"conv_dim": 576, "block_dim": 576}),
}
_ENGINE = {"max_model_len": 2048, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 512 << 20}


def rows(folder: Path, rounds: int) -> Iterator[str]:
    for what, (kind, options) in _KINDS.items():
        ours, theirs = _measure(folder, _save_model(folder / kind, options), rounds)
        held = Series("The prefix in the engine", theirs, "ms")
        yield row(f"Fifth turn after a restart, {what}", Series("", ours, "ms"), held, high=1.2)


def _save_model(path: Path, options: dict[str, Any]) -> str:
    model_type, small = MODELS[path.name]
    if types := small.get("layer_types"):
        options = options | {"layer_types": types[:2] * (_LAYERS // 2)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SHAPE | options)
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    model.save_pretrained(path)
    return str(path)


def _measure(folder: Path, model: str, rounds: int) -> tuple[list[float], list[float]]:
    with contextlib.closing(Stepped(model, None, **_ENGINE)) as holder:
        with _pooled(folder, model) as engine:
            histories = [_converse(engine, holder) for _ in range(1 + rounds)]
        with _pooled(folder, model) as engine:
            turns = [_last_turn(engine, holder, history) for history in histories][1:]
    return [ours for ours, _ in turns], [theirs for _, theirs in turns]


@contextlib.contextmanager
def _pooled(folder: Path, model: str) -> Iterator[Any]:
    pool = {"host_bytes": "512MiB", "disk_path": str(folder / "pool"), "disk_bytes": "4GiB"}
    with (
        LocalDaemon(folder, "daemon", pool=pool) as daemon,
        contextlib.closing(Stepped(model, connector("kv_both", daemon), **_ENGINE)) as engine,
    ):
        yield engine
        engine.drain()
        await_uploads(daemon, "disk")


def _converse(engine: Any, holder: Any) -> list[int]:
    history: list[int] = []
    for _ in range(4):
        history += prompt_of(_QUESTION)
        for each in (engine, holder):
            each.add("turn", history, _ANSWER)
        history += _same(engine.finish("turn")[0], holder.finish("turn")[0])
    return history


def _last_turn(engine: Any, holder: Any, history: list[int]) -> list[float]:
    prompt, times, outcomes = history + prompt_of(_LAST_QUESTION), [], []
    for each in (engine, holder):
        each.ready()
        began = time.monotonic()
        each.add("turn", prompt, 1)
        outcomes.append(each.finish("turn")[:2])
        times.append((time.monotonic() - began) * 1e3)
        each.drain()
    (ours, found), (theirs, held) = outcomes
    _same(ours, theirs)
    if not found >= held >= len(history) - 2 * _ANSWER - 32:
        raise RuntimeError(f"of {len(history)} tokens, {found} were found and {held} held")
    return times


def _same(ours: list[int], theirs: list[int]) -> list[int]:
    if ours != theirs:
        raise WrongBytesError("the two engines give different tokens")
    return ours
