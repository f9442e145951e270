"""Prefill and decode for Llama-style transformers models, with their KV in kvxferd's paged pool.

See docs/transformers.md. Needs the `transformers` extra.
"""

import array
import hashlib
import inspect
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

import kvxferd
from kvxferd._core import checks, limits
from kvxferd.engines._transformers_cache import PagedCache, layout_of, portable_part

__all__ = ["PagedModel", "Request"]


class PagedModel:
    """Allocates `engine`'s pool to fit `model`, and lends its blocks to requests."""

    def __init__(
        self, model: PreTrainedModel, engine: kvxferd.Engine, blocks: int, block_size: int = 16
    ) -> None:
        self._model = model
        self._engine = engine
        self._cache = engine.allocate(layout_of(model, block_size), blocks)
        # Newer releases of transformers call it `cache`.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_keyword = "cache" if renamed else "past_key_values"
        self._lock = threading.Lock()
        self._free = list(reversed(range(blocks)))
        self._slots = itertools.cycle(range(1 << 20))

    @property
    def cache(self) -> kvxferd.Cache:
        return self._cache

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def request(self, id: str, prompt: Sequence[int]) -> "Request":
        """A request for these token ids. Use it in a `with`, which gives its blocks back."""
        return Request(self, id, prompt)

    def _take(self, count: int) -> list[int]:
        with self._lock:
            if count > len(self._free):
                raise MemoryError(
                    f"the request needs {count} more blocks, and {len(self._free)} of the pool's "
                    f"{self._cache.blocks} are free"
                )
            return [self._free.pop() for _ in range(count)]

    def _give_back(self, blocks: list[int]) -> None:
        with self._lock:
            self._free.extend(reversed(blocks))


class Request:
    """One prompt on one side: call `prefill`, or `receive` and then `generate`.

    The KV of all but the prompt's last token travels. Decode runs that token itself, which gives it
    the logits for the first new one.
    """

    def __init__(self, owner: PagedModel, id: str, prompt: Sequence[int]) -> None:
        self._owner = owner
        self._id = id
        self._prompt = _checked_prompt(prompt, owner._model)
        self._tokens, self._in_chunks = portable_part(owner._model, len(self._prompt))
        self._tag = hashlib.sha256(array.array("q", self._prompt)).digest()
        self._kv = PagedCache(owner.cache, owner._take)
        self._using_kv: dict[str, Any] = {owner._cache_keyword: self._kv, "use_cache": True}
        self._transfer: kvxferd.Transfer | None = None
        self._closed = False

    @property
    def blocks(self) -> list[int]:
        """The request's block table."""
        return list(self._kv.table)

    def prefill(
        self,
        *,
        chunk_tokens: int = 2048,
        timeout: float | None = None,
        on_layer: Callable[[int], None] | None = None,
    ) -> kvxferd.Send:
        """Computes the prompt, and offers each layer of each chunk as soon as it is written.

        Returns when the computing is over. `on_layer(layer)` is called just before each signal.
        """
        chunk_tokens = checks.integer("chunk_tokens", chunk_tokens, 1, limits.INT32_MAX)
        if not self._in_chunks:
            chunk_tokens = len(self._prompt)
        self._reserve()
        engine, model, slot = self._owner._engine, self._owner._model, next(self._owner._slots)
        self._transfer = send = engine.send(
            self._id,
            blocks=self.blocks,
            tokens=self._tokens,
            slot=slot,
            tag=self._tag,
            timeout=timeout,
        )

        def layer_written(layer: int) -> None:
            if on_layer is not None:
                on_layer(layer)
            step.layer_written(layer)

        self._kv.on_written = layer_written
        try:
            for cached in range(0, self._tokens, chunk_tokens):
                if send.done():
                    send.result()  # nobody waits for the rest of a failed request
                chunk = self._prompt[cached : min(cached + chunk_tokens, self._tokens)]
                with torch.no_grad(), engine.step([(slot, cached, len(chunk))]) as step:
                    ids = torch.tensor([chunk], device=model.device)
                    model.base_model(input_ids=ids, **self._using_kv)
        finally:
            self._kv.on_written = None
        return send

    def receive(
        self, source: str | Sequence[str], *, timeout: float | None = None
    ) -> kvxferd.Transfer:
        """Starts to fetch the prompt's KV from the prefill side's daemon."""
        self._reserve()
        self._transfer = self._owner._engine.receive(
            self._id,
            source=source,
            blocks=self.blocks,
            tokens=self._tokens,
            tag=self._tag,
            timeout=timeout,
        )
        return self._transfer

    def generate(self, **options: Any) -> list[int]:
        """Waits for the KV and returns the new tokens. `options` go to the model's `generate`.

        Raises TransferError if the KV did not come. Without `receive`, computes the prompt here.
        """
        self._check_open()
        if self._transfer is not None:
            self._transfer.result()
        self._kv.set_length(0 if self._transfer is None else self._tokens)
        model: Any = self._owner._model
        ids = torch.tensor([self._prompt], device=model.device)
        options = {"attention_mask": torch.ones_like(ids), **options, **self._using_kv}
        output = model.generate(ids, **options | {"cache_implementation": None})
        return list(getattr(output, "sequences", output)[0, len(self._prompt) :].tolist())

    def close(self) -> None:
        """Cancels the transfer if it is open, and gives the blocks back."""
        self._closed = True
        if self._transfer is not None:
            self._transfer.cancel()
            self._transfer.wait()
        self._owner._give_back(self._kv.release())

    def __enter__(self) -> "Request":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        """Unless an exception is on its way, a send is first seen to its end."""
        try:
            if kind is None and not self._closed and isinstance(self._transfer, kvxferd.Send):
                self._transfer.result()
        finally:
            self.close()

    def _reserve(self) -> None:
        self._check_open()
        if self._transfer is not None:
            raise RuntimeError("a request is prefilled or received once; make a new one")
        self._kv.reserve(self._tokens)
        self._kv.set_length(0)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the request is closed")


def _checked_prompt(prompt: Any, model: PreTrainedModel) -> list[int]:
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(tokens, list | tuple) or not tokens:
        raise ValueError(
            f"prompt must be a non-empty list of token ids, not {checks.brief(prompt)}"
        )
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return [checks.integer("a token id", token, 0, vocabulary - 1) for token in tokens]
