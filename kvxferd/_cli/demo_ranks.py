"""The demo's two engines, each in its own process. Times are time.monotonic()."""

import time
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvxferd
from kvxferd.engines.transformers import PagedModel

_BLOCK_TOKENS = 16
_PROMPT_TOKENS_MAX = 32768


class _Rank:
    def __init__(self, socket: str, name: str, prompt: str, new_tokens: int) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
        # CPUs without bfloat16 instructions are several times faster in float32.
        self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self._prompt = self._encode(prompt)
        self._options = {"max_new_tokens": new_tokens, "do_sample": False}
        context = getattr(self._model.config, "max_position_embeddings", None) or _PROMPT_TOKENS_MAX
        if len(self._prompt) > (room := min(context - new_tokens, _PROMPT_TOKENS_MAX)):
            raise ValueError(f"the prompt has {len(self._prompt)} tokens, and {room} fit")
        blocks = (len(self._prompt) + new_tokens) // _BLOCK_TOKENS + 1
        engine = kvxferd.connect(socket, model=name)
        self._paged = PagedModel(self._model, engine, blocks, _BLOCK_TOKENS)

    def _encode(self, prompt: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return list(self._tokenizer(prompt)["input_ids"])
        chat = [{"role": "user", "content": prompt}]
        encoded = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True
        )
        return list(encoded["input_ids"])


class Prefill(_Rank):
    def describe(self) -> dict[str, int]:
        cache, tokens = self._paged.cache, len(self._prompt)
        token_bytes = sum(plane[0, 0].nbytes for layer in cache for plane in layer.values())
        return {"tokens": tokens, "layers": len(cache), "bytes": token_bytes * (tokens - 1)}

    def run(self) -> dict[str, Any]:
        began = time.monotonic()
        written = [began] * len(self._paged.cache)

        def note(layer: int) -> None:
            written[layer] = time.monotonic()

        with self._paged.request("demo", self._prompt) as request:
            request.prefill(chunk_tokens=_PROMPT_TOKENS_MAX, on_layer=note)
            ended = time.monotonic()
        return {"began": began, "written": written, "ended": ended}


class Decode(_Rank):
    def ask(self, source: str) -> None:
        self._request = self._paged.request("demo", self._prompt)
        self._transfer = self._request.receive(source)

    def watch(self) -> list[float]:
        """When each layer had arrived."""
        arrived = []
        for layer in self._paged.cache.layers:
            self._transfer.wait_layer(layer)
            arrived.append(time.monotonic())
        return arrived

    def answer(self) -> dict[str, Any]:
        with self._request:
            tokens = self._request.generate(**self._options)
        return {"tokens": tokens, "text": self._tokenizer.decode(tokens, skip_special_tokens=True)}

    def answer_alone(self) -> list[int]:
        """Plain transformers, with its own cache and no kvxferd."""
        ids = torch.tensor([self._prompt])
        output = self._model.generate(ids, attention_mask=torch.ones_like(ids), **self._options)
        return list(output[0, len(self._prompt) :].tolist())
