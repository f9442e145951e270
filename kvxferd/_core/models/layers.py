"""What kind of cache each of a model's layers has, from its config."""

import enum
from collections.abc import Mapping
from typing import Any

from kvxferd._core import checks, limits
from kvxferd._core.models.config import ModelConfig
from kvxferd._core.models.families import in_usual_keys
from kvxferd._core.models.types import ALL_SLIDING, LATE_SLIDING


class Kind(enum.Flag):
    NOTHING = 0
    FULL = enum.auto()
    SLIDING = enum.auto()
    CHUNKED = enum.auto()
    INDEXER = enum.auto()
    STATE = enum.auto()
    CONVOLUTION = enum.auto()


_NAMES = {
    "full_attention": Kind.FULL,
    "attention": Kind.FULL,
    "sliding_attention": Kind.SLIDING,
    "chunked_attention": Kind.CHUNKED,
    "indexed_attention": Kind.FULL | Kind.INDEXER,
    "deepseek_sparse_attention": Kind.FULL | Kind.INDEXER,
    "linear_attention": Kind.STATE,
    "mamba": Kind.STATE,
    "conv": Kind.CONVOLUTION,
    "hybrid": Kind.FULL | Kind.STATE,
    "moe": Kind.NOTHING,
    "mlp": Kind.NOTHING,
}
_HYBRID_LETTERS = {"*": Kind.FULL, "M": Kind.STATE, "E": Kind.NOTHING, "-": Kind.NOTHING}
_WINDOW_LETTERS = {"L": Kind.SLIDING, "G": Kind.FULL}
_OWN_INDEXER = {"full": True, "F": True, "shared": False, "S": False}


def layers_of(config: ModelConfig) -> list[tuple[Kind, ModelConfig]]:
    """Each layer's kind, and the config as that layer sees it."""
    config = in_usual_keys(config)
    kinds = _kinds(config)
    if config.type in ("gemma4_text", "gemma4_unified_text"):
        kinds[-1] = Kind.FULL
    if config.get("index_head_dim") is not None:
        owns = _own_indexers(config, len(kinds))
        kinds = [
            kind | Kind.INDEXER if own and Kind.FULL in kind else kind & ~Kind.INDEXER
            for kind, own in zip(kinds, owns, strict=True)
        ]
    shared = config.get("num_kv_shared_layers") or 0
    owners = len(kinds) - checks.integer("num_kv_shared_layers", shared, 0, len(kinds) - 1)
    overrides = _overrides(config, kinds)
    return [
        (kind if layer < owners else Kind.NOTHING, config.with_keys(overrides.get(layer, {})))
        for layer, kind in enumerate(kinds)
    ]


def _kinds(config: ModelConfig) -> list[Kind]:
    listed = config.get("layer_types")
    if config.type == "nemotron_h" and isinstance(listed, list) and listed:
        return config.per_layer("layer_types", len(listed), _NAMES)
    count = config.layer_count()
    if listed is not None:
        return config.per_layer("layer_types", count, _NAMES)
    if config.type == "nemotron_h" or config.get("hybrid_override_pattern") is not None:
        return config.per_layer("hybrid_override_pattern", count, _HYBRID_LETTERS)
    if config.type in ("mamba", "falcon_mamba", "mamba2"):
        return [Kind.STATE] * count
    if config.type == "falcon_h1":
        return [Kind.FULL | Kind.STATE] * count
    if config.type == "bamba" or config.get("attn_layer_indices") is not None:
        full = config.get("attn_layer_indices") or []
        if not isinstance(full, list | tuple) or any(layer not in range(count) for layer in full):
            config.refuse("attn_layer_indices", f"and the model has {count} layers")
        return [Kind.FULL if layer in full else Kind.STATE for layer in range(count)]
    if config.get("linear_num_value_heads") is not None:
        return _every(config.size("full_attention_interval"), count, Kind.STATE)
    for key in ("mamba_d_state", "attention_chunk_size"):
        if config.get(key) is not None:
            config.refuse(key, "and no layer_types say which layers it is for")
    return _windows(config, count)


def _windows(config: ModelConfig, count: int) -> list[Kind]:
    if config.get("use_sliding_window") is False or config.size_or_none("sliding_window") is None:
        return [Kind.FULL] * count
    if isinstance(pattern := config.get("sliding_window_pattern"), str) and pattern:
        repeated = config.with_keys({"sliding_window_pattern": (pattern * count)[:count]})
        return repeated.per_layer("sliding_window_pattern", count, _WINDOW_LETTERS)
    if pattern is not None:
        return _every(config.size("sliding_window_pattern"), count, Kind.SLIDING)
    first = config.get("max_window_layers")
    if config.type in LATE_SLIDING or (config.type is None and first is not None):
        first = checks.integer("max_window_layers", first, 0, limits.INT32_MAX)
        return [Kind.FULL if layer < first else Kind.SLIDING for layer in range(count)]
    if config.type not in ALL_SLIDING:
        config.refuse("sliding_window", "and no layer_types say which layers it is for")
    return [Kind.SLIDING] * count


def _every(period: int, count: int, between: Kind) -> list[Kind]:
    return [between if (layer + 1) % period else Kind.FULL for layer in range(count)]


def _own_indexers(config: ModelConfig, count: int) -> list[bool]:
    """The other layers use the tokens that an earlier one has picked."""
    for key in ("indexer_types", "index_topk_pattern"):
        if config.get(key) is not None:
            return config.per_layer(key, count, _OWN_INDEXER)
    if config.get("index_topk_freq") is None:
        return [True] * count
    period, offset = config.size("index_topk_freq"), config.get("index_skip_topk_offset")
    offset = checks.integer("index_skip_topk_offset", 2 if offset is None else offset, 0, count)
    return [max(layer + 1 - offset, 0) % period == 0 for layer in range(count)]


def _overrides(config: ModelConfig, kinds: list[Kind]) -> dict[int, Mapping[str, Any]]:
    if (given := config.get("per_layer_config")) is not None:
        if not isinstance(given, Mapping) or not all(
            str(layer).isdecimal() and int(layer) < len(kinds) and isinstance(keys, Mapping)
            for layer, keys in given.items()
        ):
            config.refuse("per_layer_config", "and not a dict of keys for each of some layers")
        if any(keys.get("skip") for keys in given.values()):
            config.refuse("per_layer_config", "and skips parts of layers")
        return {int(layer): keys for layer, keys in given.items()}
    if config.get("global_head_dim") is None:
        return {}
    keys = {"head_dim": config.size("global_head_dim")}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
        keys["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return {layer: keys for layer, kind in enumerate(kinds) if kind is Kind.FULL}
