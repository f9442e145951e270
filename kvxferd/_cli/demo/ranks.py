"""The demo's two engines, each in its own process. Times are time.monotonic()."""

import time
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer

import kvxferd
from kvxferd.engines.transformers import PagedModel, load_model

_BLOCK_TOKENS = 16
_PROMPT_TOKENS_MAX = 32768


class _Rank:
    _staged = False

    def __init__(self, socket: str, name: str, prompts: list[str], new_tokens: int) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
        # CPUs without bfloat16 instructions are several times faster in float32.
        model, model_name = load_model(name, dtype=torch.float32)
        self._model: Any = model
        self._prompts = [self._encode(prompt) for prompt in prompts]
        longest = max(map(len, self._prompts))
        self._options = {"max_new_tokens": new_tokens, "do_sample": False}
        context = getattr(self._model.config, "max_position_embeddings", None) or _PROMPT_TOKENS_MAX
        if longest > (room := min(context - new_tokens, _PROMPT_TOKENS_MAX)):
            raise ValueError(f"the prompt has {longest} tokens, and {room} fit")
        blocks = (longest + new_tokens) // _BLOCK_TOKENS + 1
        engine = kvxferd.connect(socket, model=model_name)
        self._paged = PagedModel(self._model, engine, blocks, _BLOCK_TOKENS, staged=self._staged)

    def _encode(self, prompt: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return list(self._tokenizer(prompt)["input_ids"])
        chat = [{"role": "user", "content": prompt}]
        encoded = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True
        )
        return list(encoded["input_ids"])


class Prefill(_Rank):
    _staged = True  # its KV is in its own tensors, as on an accelerator

    def describe(self, index: int) -> dict[str, int]:
        cache, tokens = self._paged.cache, len(self._prompts[index])
        token_bytes = sum(plane[0, 0].nbytes for layer in cache for plane in layer.values())
        return {"tokens": tokens, "layers": len(cache), "bytes": token_bytes * (tokens - 1)}

    def run(self, index: int) -> dict[str, Any]:
        began = time.monotonic()
        written = [began] * len(self._paged.cache)

        def on_layer(layer: int) -> None:
            written[layer] = time.monotonic()

        with self._paged.request(f"demo-{index}", self._prompts[index]) as request:
            request.prefill(chunk_tokens=_PROMPT_TOKENS_MAX, on_layer=on_layer)
            ended = time.monotonic()
        return {"began": began, "written": written, "ended": ended, "reused": request.reused_tokens}


class Decode(_Rank):
    def ask(self, index: int, source: str) -> None:
        self._request = self._paged.request(f"demo-{index}", self._prompts[index])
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

    def answer_alone(self, index: int) -> list[int]:
        """Plain transformers, with its own cache and no kvxferd."""
        ids = torch.tensor([self._prompts[index]])
        output = self._model.generate(ids, attention_mask=torch.ones_like(ids), **self._options)
        return list(output[0, ids.shape[1] :].tolist())
