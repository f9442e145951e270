"""The Hugging Face model types whose caches are known, and what each implies by leaving out a key.

A config does not say all: a model's code has defaults and rules of its own. So any other type is
refused, and so is a config that lacks a key for which nothing stands here.
"""

from typing import Any

_MHA = {"num_key_value_heads": None}  # as many as attention heads
_EVEN = {"head_dim": None}  # the hidden size over the attention heads
_FULL = {"sliding_window": None}
_PLAIN = _MHA | _EVEN | _FULL
_QWEN = {"use_sliding_window": False}
_MLA = _FULL | {"kv_lora_rank": ...}  # an ellipsis marks a key that has to be given
_DSA = _MLA | {"index_head_dim": ...}
_DELTA_NET = {"full_attention_interval": 4, "linear_num_value_heads": ...}
_GEMMA_3 = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}

IMPLIED: dict[str | None, dict[str, Any]] = {
    None: _PLAIN,
    "bamba": _EVEN | {"attn_layer_indices": None},
    "bloom": _PLAIN,
    "codegen": _PLAIN,
    "cohere": _PLAIN,
    "cohere2": _MHA | _EVEN | {"sliding_window_pattern": 4},
    "deepseek_v2": _MLA,
    "deepseek_v3": _MLA,
    "deepseek_v32": _DSA,
    "ernie4_5": _FULL,
    "ernie4_5_moe": _EVEN | _FULL,
    "exaone4": _EVEN | {"layer_types": ...},
    "falcon": _PLAIN | {"multi_query": True},
    "falcon_h1": _EVEN,
    "gemma": _FULL,
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA_3 | {"sliding_window_pattern": 6},
    "gemma3n_text": {"sliding_window_pattern": 5, "num_kv_shared_layers": ...},
    "gemma4_text": {"layer_types": ..., "global_head_dim": 512},
    "glm": _FULL,
    "glm4": _FULL,
    "glm4_moe": _EVEN | _FULL,
    "glm4_moe_lite": _MLA,
    "glm_moe_dsa": _DSA,
    "gpt2": _PLAIN,
    "gpt_bigcode": _PLAIN | {"multi_query": True},
    "gpt_neox": _PLAIN,
    "gpt_oss": {"sliding_window_pattern": 2},
    "gptj": _PLAIN,
    "granite": _PLAIN,
    "granitemoe": _PLAIN,
    "granitemoehybrid": _MHA | _EVEN | {"layer_types": ...},
    "llama": _PLAIN,
    "llama4_text": {"layer_types": ...},
    "mamba2": {},
    "mimo_v2_flash": {"layer_types": ..., "v_head_dim": ...},
    "minimax_m2": _FULL,
    "mistral": _EVEN,
    "mixtral": _EVEN | _FULL,
    "nemotron_h": {},
    "olmo": _PLAIN,
    "olmo2": _PLAIN,
    "olmo3": _MHA | _EVEN | {"sliding_window_pattern": 4},
    "olmoe": _PLAIN,
    "opt": _PLAIN,
    "phi": _PLAIN,
    "phi3": _PLAIN,
    "phimoe": _EVEN | _FULL,
    "qwen2": _EVEN | _QWEN,
    "qwen2_moe": _EVEN | _QWEN,
    "qwen3": _QWEN,
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _EVEN | _QWEN,
    "qwen3_next": _DELTA_NET,
    "seed_oss": _FULL,
    "smollm3": _EVEN | _QWEN | {"layer_types": ...},
    "stablelm": _EVEN | _FULL,
    "starcoder2": _EVEN | _FULL,
}

# Without a list of layer types or a pattern, a window is that of every layer.
ALL_SLIDING = (None, "mistral", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2")

SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "n_head_kv"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "layer_types": ("layers_block_type",),
    "dtype": ("torch_dtype",),
    "mamba_ssm_cache_dtype": ("mamba_ssm_dtype",),
}

# These shape the cache of types that are not known, so a config without a type may not have them.
FOREIGN_KEYS = (
    "attn_layer_period",
    "block_configs",
    "compress_ratios",
    "hybrid_layer_pattern",
    "kv_channels",
    "linear_attn_config",
    "multi_query_attention",
    "state_size",
)

# Heads, their size, groups, the state's size and the convolution's.
MAMBA_KEYS: dict[str | None, tuple[str, ...]] = {
    None: ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"),
    "mamba2": ("num_heads", "head_dim", "n_groups", "state_size", "conv_kernel"),
    "nemotron_h": (
        "mamba_num_heads",
        "mamba_head_dim",
        "n_groups",
        "ssm_state_size",
        "conv_kernel",
    ),
}
