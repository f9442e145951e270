"""A transformers Cache for one sequence, whose K and V live in blocks of a kvxferd cache."""

import operator
import reprlib
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin

import kvxferd
from kvxferd.engines._transformers.attention import PagedAttention

_NOT_LLAMA_STYLE = "the adapter needs a decoder whose layers all keep K and V of one shape"


def layout_of(model: PreTrainedModel, block_size: int) -> kvxferd.Layout:
    config = model.config.get_text_config(decoder=True)
    # A sliding-window layer keeps all its tokens here; the model's own mask hides the old ones.
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        kinds - {"full_attention", "sliding_attention"}
        or model.config.is_encoder_decoder
        or getattr(config, "kv_lora_rank", None)
        or not getattr(config, "num_attention_heads", None)
    ):
        raise ValueError(f"{_NOT_LLAMA_STYLE}, and {config.model_type} is not one")
    kv_heads, head_dim = _heads(model)
    return kvxferd.Layout.attention(
        layers=config.num_hidden_layers,
        kv_heads=kv_heads,
        head_dim=head_dim,
        block_size=block_size,
        dtype=model.dtype,
    )


def portable_part(model: PreTrainedModel, prompt_tokens: int) -> tuple[int, bool]:
    """How many tokens prefill can compute as a pass over the whole prompt would, and whether it may
    do so in chunks. Some kinds of RoPE change their frequencies with the length of the pass."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    tokens, in_chunks = prompt_tokens - 1, True
    for kind in [entry for entry in rope.values() if isinstance(entry, dict)] or [rope]:
        name = str(kind.get("rope_type"))
        if "dynamic" in name and prompt_tokens > config.max_position_embeddings:
            return 0, False
        if name == "longrope" and tokens >= (switch := kind["original_max_position_embeddings"]):
            if tokens == switch:
                return 0, False
            in_chunks = False
    return tokens, in_chunks


def own_tensors(
    model: PreTrainedModel, layout: kvxferd.Layout, blocks: int
) -> list[dict[str, torch.Tensor]]:
    """A cache for `register`, on the model's device."""
    shape = checked_integer("blocks", blocks, 1, 1 << 28), layout.block_size, *_heads(model)
    with torch.inference_mode(False):  # they may be written in any mode
        return [
            {name: torch.zeros(shape, dtype=model.dtype, device=model.device) for name in "kv"}
            for _ in range(layout.layers)
        ]


def checked_integer(name: str, value: Any, low: int, high: int) -> int:
    try:
        if low <= (number := operator.index(value)) <= high and not isinstance(value, bool):
            return number
    except TypeError:
        pass
    raise ValueError(f"{name} must be an integer from {low} to {high}, not {reprlib.repr(value)}")


def _heads(model: PreTrainedModel) -> tuple[int, int]:
    """How many K and V have, and their size."""
    config = model.config.get_text_config(decoder=True)
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


class PagedCache(Cache):
    def __init__(
        self,
        paged: kvxferd.Cache,
        take_blocks: Callable[[int], list[int]],
        attention: PagedAttention,
    ) -> None:
        self.table: list[int] = []
        self.attention = attention
        # Called between the writing of a layer's new KV and the reading of all of it.
        self.before_attention: Callable[[int], None] | None = None
        self._device = paged[paged.layers[0]]["k"].device
        self._block_size = paged.layout.block_size
        self._take_blocks = take_blocks
        self._rows = torch.empty(0, dtype=torch.long, device=self._device)
        self._paged_layers = [_PagedLayer(self, layer, paged[layer]) for layer in paged.layers]
        super().__init__(layers=list(self._paged_layers))

    def reserve(self, tokens: int) -> torch.Tensor:
        """Grows the table if need be. Returns each token's row in a plane seen as [tokens, ...]."""
        size = self._block_size
        if (missing := -(-tokens // size) - len(self.table)) > 0:
            self.table += self._take_blocks(missing)
            rows = torch.tensor(self.table)[:, None] * size + torch.arange(size)
            self._rows = rows.flatten().to(self._device)
        return self._rows[:tokens]

    def set_length(self, tokens: int) -> None:
        for layer in self._paged_layers:
            layer.length = tokens

    def release(self) -> list[int]:
        table, self.table = self.table, []
        return table


class _PagedLayer(CacheLayerMixin):
    is_sliding = False

    def __init__(self, cache: PagedCache, index: int, planes: dict[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized = True
        self.length = 0
        self._cache = cache
        self._index = index
        self._paged = planes["k"], planes["v"]
        self._planes = [plane.flatten(0, 1) for plane in self._paged]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """States are [batch, heads, tokens, head size]. Returns those of the whole sequence."""
        new = key_states.shape[-2]
        expected = (1, self._planes[0].shape[1], new, self._planes[0].shape[2])
        if key_states.shape[0] != 1:
            raise ValueError("a request is one sequence: beams and batches are not supported")
        if key_states.shape != expected or value_states.shape != expected:
            raise ValueError(
                f"{_NOT_LLAMA_STYLE}: layer {self._index} gave K {tuple(key_states.shape)} and "
                f"V {tuple(value_states.shape)}, not {expected}"
            )
        rows = self._cache.reserve(self.length + new)
        for plane, states in zip(self._planes, (key_states, value_states), strict=True):
            plane.index_copy_(0, rows[self.length :], states[0].transpose(0, 1).to(plane))
        self.length += new
        if self._cache.before_attention is not None:
            self._cache.before_attention(self._index)
        return self._cache.attention.states(self._paged, self._cache.table, rows, key_states)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The blocks exist before the first token."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1
