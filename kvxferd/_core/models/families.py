"""The model types that describe their layers in a way of their own, put into the usual keys."""

from collections.abc import Callable, Mapping
from typing import Any

from kvxferd._core import checks, limits
from kvxferd._core.models.config import ModelConfig, missing

_Keys = dict[str, Any]
_FULL = "full_attention"


def in_usual_keys(config: ModelConfig) -> ModelConfig:
    if config.type in _SIZES:
        config = config.with_keys(_SIZES[config.type](config))
    if config.type in _LAYER_TYPES and config.get("layer_types") is None:
        config = config.with_keys({"layer_types": _LAYER_TYPES[config.type](config)})
    return config


def _full_at(config: ModelConfig, key: str, others: str, first: int = 0) -> list[str]:
    """From a list of the layers with attention, which are numbered from `first`."""
    numbers = range(first, first + config.layer_count())
    if (full := config.get(key)) is None:
        raise missing("layer_types")
    if not isinstance(full, list | tuple) or any(layer not in numbers for layer in full):
        config.refuse(key, f"and the model has {len(numbers)} layers")
    return [_FULL if layer in full else others for layer in numbers]


def _has_rope(config: ModelConfig) -> list[bool]:
    if config.get("no_rope_layers"):  # despite its name, 1 is a layer that has it
        return config.per_layer("no_rope_layers", config.layer_count(), {0: False, 1: True})
    period = config.size("no_rope_layer_interval")
    return [(layer + 1) % period > 0 for layer in range(config.layer_count())]


def _llama4(config: ModelConfig) -> list[str]:
    chunked = config.get("attention_chunk_size") is not None
    return ["chunked_attention" if chunked and rope else _FULL for rope in _has_rope(config)]


def _smollm3(config: ModelConfig) -> list[str]:
    sliding = config.get("use_sliding_window") and config.get("sliding_window") is not None
    return ["sliding_attention" if sliding and not rope else _FULL for rope in _has_rope(config)]


def _mimo_v2(config: ModelConfig) -> list[str]:
    if config.get("hybrid_layer_pattern") is None:
        raise missing("layer_types")
    kinds = {0: _FULL, 1: "sliding_attention"}
    return config.per_layer("hybrid_layer_pattern", config.layer_count(), kinds)


def _jamba(config: ModelConfig) -> list[str]:
    period = config.size("attn_layer_period")
    if (offset := config.get("attn_layer_offset")) is None:
        raise missing("attn_layer_offset")
    offset = checks.integer("attn_layer_offset", offset, 0, period - 1)
    return [_FULL if layer % period == offset else "mamba" for layer in range(config.layer_count())]


def _chatglm(config: ModelConfig) -> _Keys:
    key = "multi_query_group_num" if config.get("multi_query_attention") else "num_attention_heads"
    return {"num_key_value_heads": config.size(key)}


def _deepseek_ocr2(config: ModelConfig) -> _Keys:
    return {"head_dim": None}  # its config class overwrites the given one


def _mpt(config: ModelConfig) -> _Keys:
    if config.get("attn_config.attn_type") not in (None, "multihead_attention"):
        config.refuse("attn_config.attn_type", "whose cache depends on the code that runs it")
    return {}


def _kimi_linear(config: ModelConfig) -> _Keys:
    heads, size = config.size("linear_num_heads"), config.size("linear_head_dim")
    return {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }


def _longcat(config: ModelConfig) -> _Keys:
    """Each of its layers attends twice."""
    count = 2 * config.size("num_layers", limits.LAYERS_MAX // 2)
    return {"num_hidden_layers": count, "num_layers": count}


def _step3p5(config: ModelConfig) -> _Keys:
    """Its list may go on with the draft layers."""
    listed, count = config.get("layer_types"), config.layer_count()
    drafts = config.get("num_nextn_predict_layers")
    padded = isinstance(listed, list) and len(listed) - count == drafts
    return {"layer_types": listed[:count]} if padded else {}


def _nemotron_nas(config: ModelConfig) -> _Keys:
    """Each layer has its own number of KV heads, or no attention."""
    blocks, heads = config.get("block_configs"), config.size("num_attention_heads")
    if not isinstance(blocks, list) or len(blocks) != config.layer_count():
        config.refuse("block_configs", f"and the model has {config.layer_count()} layers")
    own = {}
    for layer, block in enumerate(blocks):
        attention = block.get("attention") if isinstance(block, Mapping) else None
        if not isinstance(attention, Mapping) or attention.get("window_length"):
            config.refuse("block_configs", f"and the attention of layer {layer} is not known")
        if not (attention.get("no_op") or attention.get("replace_with_linear")):
            group = checks.integer("n_heads_in_group", attention.get("n_heads_in_group"), 1, heads)
            own[layer] = {"num_key_value_heads": heads // group}
    kinds = [_FULL if layer in own else "mlp" for layer in range(len(blocks))]
    return {"layer_types": kinds, "per_layer_config": own}


_SIZES: dict[str | None, Callable[[ModelConfig], _Keys]] = {
    "chatglm": _chatglm,
    "deepseek_ocr2_text": _deepseek_ocr2,
    "kimi_linear": _kimi_linear,
    "longcat_flash": _longcat,
    "mpt": _mpt,
    "nemotron-nas": _nemotron_nas,
    "step3p5": _step3p5,
}
# For a config without that list.
_LAYER_TYPES: dict[str | None, Callable[[ModelConfig], list[str]]] = {
    "jamba": _jamba,
    "kimi_linear": lambda c: _full_at(
        c, "linear_attn_config.full_attn_layers", "linear_attention", first=1
    ),
    "lfm2": lambda c: _full_at(c, "full_attn_idxs", "conv"),
    "llama4_text": _llama4,
    "mimo_v2_flash": _mimo_v2,
    "smollm3": _smollm3,
}
