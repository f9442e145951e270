"""Prefill and decode for Llama-style transformers models, with their KV in kvxferd's paged cache.

See docs/transformers.md. Needs torch and transformers.
"""

import array
import hashlib
import inspect
import itertools
import reprlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

import kvxferd
from kvxferd.engines._transformers.attention import PagedAttention
from kvxferd.engines._transformers.cache import (
    PagedCache,
    checked_integer,
    layout_of,
    own_tensors,
    portable_part,
)
from kvxferd.engines._transformers.naming import Edits, load_model

__all__ = ["PagedModel", "Request", "load_model"]

_CHUNK_TOKENS = 2048


class PagedModel:
    """Gives `engine` a cache that fits `model`, and lends its blocks to requests.

    A `staged` cache is tensors on the model's device; otherwise it is host memory that the daemon
    maps. By default it is staged on a GPU or an NPU. With `reuse_prefixes`, requests use
    the daemon's prefix pool, if that has one.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        engine: kvxferd.Engine,
        blocks: int,
        block_size: int = 16,
        *,
        staged: bool | None = None,
        reuse_prefixes: bool = True,
    ) -> None:
        layout = layout_of(model, block_size)
        if staged or (staged is None and model.device.type in ("cuda", "npu")):
            cache = engine.register(layout, own_tensors(model, layout, blocks))
        else:
            cache = engine.allocate(layout, blocks)
        self._shared = _Shared(model, engine, cache, reuse_prefixes)

    @property
    def cache(self) -> kvxferd.Cache:
        return self._shared.cache

    @property
    def free_blocks(self) -> int:
        return len(self._shared.free)

    def request(self, id: str, prompt: Sequence[int]) -> "Request":
        """A request for these token ids. Use it in a `with`, which gives its blocks back."""
        return Request(self, id, prompt)


class _Shared:
    """What a model's requests have in common."""

    def __init__(
        self, model: PreTrainedModel, engine: kvxferd.Engine, cache: kvxferd.Cache, reuse: bool
    ) -> None:
        self.model, self.engine, self.cache, self.reuse_prefixes = model, engine, cache, reuse
        self.edits = Edits(model)
        # Newer releases of transformers call it `cache`.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if renamed else "past_key_values"
        self.slots = itertools.cycle(range(1 << 20))
        self.free = list(reversed(range(cache.blocks)))
        self._lock = threading.Lock()

    def take(self, count: int) -> list[int]:
        with self._lock:
            if count > len(self.free):
                raise MemoryError(
                    f"the request needs {count} more blocks, and {len(self.free)} of the cache's "
                    f"{self.cache.blocks} are free"
                )
            return [self.free.pop() for _ in range(count)]

    def give_back(self, blocks: list[int]) -> None:
        with self._lock:
            self.free.extend(reversed(blocks))


class Request:
    """One prompt on one side: call `prefill`, or `receive` and then `generate`.

    The KV of all but the prompt's last token travels. Decode runs that token itself, which gives it
    the logits for the first new one.
    """

    def __init__(self, owner: PagedModel, id: str, prompt: Sequence[int]) -> None:
        self._shared = shared = owner._shared  # noqa: SLF001 - this signature is released
        self._id = id
        self._prompt = _checked_prompt(prompt, shared.model)
        self._tokens, self._in_chunks = portable_part(shared.model, len(self._prompt))
        self._tag = hashlib.sha256(array.array("q", self._prompt)).digest()
        self._weights = shared.edits.digest()
        self._inputs = {"version of the weights": self._weights}
        self._kv = PagedCache(shared.cache, shared.take, PagedAttention(shared.model))
        self._using_kv: dict[str, Any] = {shared.cache_keyword: self._kv, "use_cache": True}
        self._slot = next(shared.slots)
        self._transfer: kvxferd.Transfer | None = None
        self._load: kvxferd.Transfer | None = None
        self._save: kvxferd.Transfer | None = None
        self._keys: list[bytes] | None = None  # None until the prefix pool has been asked
        self._reused_blocks = 0
        self._from_store = False  # whether the load needs the cluster store
        self._closed = False

    @property
    def blocks(self) -> list[int]:
        """The request's block table."""
        return list(self._kv.table)

    @property
    def reused_tokens(self) -> int:
        """How many of the prompt's tokens come from the prefix pool."""
        return self._reused_blocks * self._shared.cache.layout.block_size

    def load_prefix(self) -> kvxferd.Transfer | None:
        """Starts to load what the prefix pool has of the prompt. None if it has nothing.

        `prefill` and `generate` do this themselves; call it earlier to load while a request queues.
        """
        if self._keys is None:
            self._reserve()
            engine, self._keys = self._shared.engine, self._block_keys()
            hits, local = engine.locate(self._keys)
            if hits:
                self._load = engine.load(self._keys[:hits], blocks=self.blocks[:hits])
                self._reused_blocks, self._from_store = hits, local < hits
        return self._load

    def prefill(
        self,
        *,
        chunk_tokens: int = _CHUNK_TOKENS,
        timeout: float | None = None,
        on_layer: Callable[[int], None] | None = None,
    ) -> kvxferd.Send:
        """Computes the prompt, and offers each layer of each chunk as soon as it is written.

        Returns when the computing is over. `on_layer(layer)` is called just before each signal.
        """
        chunk_tokens = checked_integer("chunk_tokens", chunk_tokens, 1, (1 << 31) - 1)
        self._reserve()
        self._secure_prefix()
        self._transfer = send = self._shared.engine.send(
            self._id,
            blocks=self.blocks,
            tokens=self._tokens,
            slot=self._slot,
            written=self.reused_tokens,
            tag=self._tag,
            inputs=self._inputs,
            timeout=timeout,
        )
        self._compute(chunk_tokens, on_layer)
        return send

    def receive(
        self, source: str | Sequence[str], *, timeout: float | None = None
    ) -> kvxferd.Transfer:
        """Starts to fetch the prompt's KV from the prefill side's daemon."""
        self._reserve()
        if self._load is not None:
            self._secure_prefix()
        self._transfer = self._shared.engine.receive(
            self._id,
            source=source,
            blocks=self.blocks,
            tokens=self._tokens,
            have=self.reused_tokens,
            tag=self._tag,
            inputs=self._inputs,
            timeout=timeout,
        )
        return self._transfer

    def generate(self, **options: Any) -> list[int]:
        """Waits for the KV and returns the new tokens. `options` go to the model's `generate`.

        Raises TransferError if the KV did not come. Without `receive`, computes the prompt here.
        """
        self._check_open()
        changing = _options_that_change_kv(options)
        if self._transfer is None and changing:
            _end(self._save, self._load)
            self._keys, self._load, self._reused_blocks = [], None, 0
            self._kv.set_length(0)
        elif self._transfer is None:
            self._kv.set_length(self._compute_alone())
        elif changing:
            raise ValueError(f"the prompt's KV was computed without this {changing[0]}")
        else:
            for transfer in filter(None, (self._transfer, self._load)):
                transfer.result()
            self._kv.set_length(self._tokens)
        model: Any = self._shared.model
        ids = torch.tensor([self._prompt], device=model.device)
        options = {"attention_mask": torch.ones_like(ids), **options, **self._using_kv}
        output = model.generate(ids, **options | {"cache_implementation": None})
        return list(getattr(output, "sequences", output)[0, len(self._prompt) :].tolist())

    def close(self) -> None:
        """Cancels its transfers that are open, and gives the blocks back."""
        self._closed = True
        _end(self._transfer, self._save, self._load)
        self._shared.give_back(self._kv.release())

    def __enter__(self) -> "Request":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        """Unless an exception is on its way, a send and a save are first seen to their ends."""
        try:
            if kind is None and not self._closed:
                if self._save is not None:
                    self._save.wait()  # its failure costs only a later miss
                if isinstance(self._transfer, kvxferd.Send):
                    self._transfer.result()
        finally:
            self.close()

    def _block_keys(self) -> list[bytes]:
        """There are none where the KV depends on the whole prompt's length."""
        shared, size = self._shared, self._shared.cache.layout.block_size
        if not (shared.reuse_prefixes and shared.engine.has_prefix_pool and self._in_chunks):
            return []
        keys, key = [], self._weights
        for end in range(size, self._tokens + 1, size):
            block = array.array("q", self._prompt[end - size : end])
            key = hashlib.sha256(key + block.tobytes()).digest()
            keys.append(key)
        return keys

    def _secure_prefix(self, can_start_over: bool = False) -> None:
        """Once its first layer is there, a load can no longer lose its blocks to eviction. But the
        cluster store may fail it in any layer, and a send or receive cannot start over."""
        if (load := self.load_prefix()) is not None:
            try:
                load.wait_layer(0)
                if self._from_store and not can_start_over:
                    load.result()
            except kvxferd.TransferError:
                self._load, self._reused_blocks = None, 0

    def _compute(self, chunk_tokens: int, on_layer: Callable[[int], None] | None = None) -> None:
        """Runs the tokens that the prefix pool did not have, and saves their full blocks to it."""
        engine, model, first = self._shared.engine, self._shared.model, self._reused_blocks
        if keys := (self._keys or [])[first:]:
            blocks = self.blocks[first : first + len(keys)]
            self._save = engine.save(keys, blocks=blocks, first_block=first, slot=self._slot)

        def before_attention(layer: int) -> None:
            if on_layer is not None:
                on_layer(layer)
            step.layer_written(layer)
            if self._load is not None:
                self._load.wait_layer(layer)
            step.attention_start(layer)

        chunk_tokens = chunk_tokens if self._in_chunks else len(self._prompt)
        self._kv.set_length(self.reused_tokens)
        self._kv.before_attention = before_attention
        try:
            for cached in range(self.reused_tokens, self._tokens, chunk_tokens):
                if self._transfer is not None and self._transfer.done():
                    self._transfer.result()  # nobody waits for the rest of a failed request
                chunk = self._prompt[cached : min(cached + chunk_tokens, self._tokens)]
                with torch.no_grad(), engine.step([(self._slot, cached, len(chunk))]) as step:
                    ids = torch.tensor([chunk], device=model.device)
                    model.base_model(input_ids=ids, **self._using_kv)
        except BaseException:
            _end(self._save)  # no step will write the rest of it
            raise
        finally:
            self._kv.before_attention = None

    def _compute_alone(self) -> int:
        """For a request that is neither sent nor received. Returns the tokens that have KV."""
        self._secure_prefix(can_start_over=True)
        if not self._keys:
            return 0
        _end(self._save)  # of an earlier call: its blocks are about to be written again
        try:
            self._compute(_CHUNK_TOKENS)
            if self._load is not None:
                self._load.result()
        except kvxferd.TransferError:
            _end(self._save)  # it may have been waiting for the load
            self._load, self._reused_blocks = None, 0
            return 0
        return self._tokens

    def _reserve(self) -> None:
        self._check_open()
        if self._transfer is not None:
            raise RuntimeError("a request is prefilled or received once; make a new one")
        self._kv.reserve(self._tokens)
        self._kv.set_length(0)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the request is closed")
        if self._shared.edits.digest() != self._weights:
            raise RuntimeError("the model's weights have changed since the request was made")


def _options_that_change_kv(options: dict[str, Any]) -> list[str]:
    names = ("position_ids", "token_type_ids", "inputs_embeds")
    found = [name for name in names if options.get(name) is not None]
    mask = options.get("attention_mask")
    return (
        found if mask is None or bool(torch.as_tensor(mask).all()) else ["attention_mask", *found]
    )


def _end(*transfers: kvxferd.Transfer | None) -> None:
    for transfer in filter(None, transfers):
        transfer.cancel()
        transfer.wait()


def _checked_prompt(prompt: Any, model: PreTrainedModel) -> list[int]:
    tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(tokens, list | tuple) or not tokens:
        raise ValueError(
            f"prompt must be a non-empty list of token ids, not {reprlib.repr(prompt)}"
        )
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return [checked_integer("a token id", token, 0, vocabulary - 1) for token in tokens]
