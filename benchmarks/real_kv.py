"""The bfloat16 KV that real models make of this project's manual, and the codec's speed on it."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kvxferd import _native
from kvxferd._cli.bench.rig import WrongBytesError

MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "Pythia": "EleutherAI/pythia-160m",
}
_TOKENS = 1000
_TEXT = Path(__file__).parents[1] / "docs/reliability.md"
_FOLDER = Path(__file__).parents[1] / "build/bench/kv"
_REPEATS = 9


def planes(model: str) -> list[bytes]:
    """K and V of each layer in turn, as [tokens, heads, head_dim]."""
    return [plane.tobytes() for plane in np.load(_FOLDER / f"{model}.npy")]


def codec(model: str, kernel: str) -> dict[str, float]:
    """One plane at a time, on one core, with the checksum. The KV comes from memory."""
    pairs = [(kv, bytearray(len(kv))) for kv in planes(model)]
    encoded = [room[: _native.encode_kv(kv, room, kernel)] for kv, room in pairs]
    total, room = sum(len(kv) for kv, _ in pairs), pairs[0][1]

    def rate(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(_REPEATS):
            began = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - began)
        return total / 1e9 / statistics.median(seconds)

    for code, (kv, _) in zip(encoded, pairs, strict=True):
        if not _native.decode_kv(code, room, kernel) or room != kv:
            raise WrongBytesError(f"{kernel} does not give back {model}'s KV")
    return {
        "gain": total / sum(map(len, encoded)),
        "encode": rate(lambda: [_native.encode_kv(kv, room, kernel) for kv, _ in pairs]),
        "decode": rate(lambda: [_native.decode_kv(code, room, kernel) for code in encoded]),
    }


def _compute(name: str) -> Any:
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(_TEXT.read_text(), truncation=True, max_length=_TOKENS)["input_ids"]
    with torch.inference_mode():
        layers = model.base_model(torch.tensor([ids]), use_cache=True).past_key_values.layers
    kv = torch.cat([plane for layer in layers for plane in (layer.keys, layer.values)])
    return kv.transpose(1, 2).contiguous().view(torch.int16).numpy()


if __name__ == "__main__":  # fetches the models, since the benchmarks have no network
    _FOLDER.mkdir(parents=True, exist_ok=True)
    for title, name in MODELS.items():
        if not (path := _FOLDER / f"{title}.npy").exists():
            np.save(path, _compute(name))
