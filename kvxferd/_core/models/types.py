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
_LISTED = {"layer_types": ...}
_GEMMA_3 = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}

IN_TRANSFORMERS: dict[str | None, dict[str, Any]] = {
    "afmoe": _LISTED,
    "apertus": _PLAIN,
    "apertus1p5_text": _PLAIN,
    "arcee": _PLAIN,
    "aria_text": _PLAIN,
    "axk1": _MLA,
    "axk2": _DSA,
    "bamba": _EVEN | {"attn_layer_indices": None},
    "beam": _LISTED,
    "biogpt": _PLAIN,
    "bitnet": _EVEN | _FULL,
    "bloom": _PLAIN,
    "chameleon": _EVEN | _FULL,
    "codegen": _PLAIN,
    "cohere": _PLAIN,
    "cohere2": _MHA | _EVEN | {"sliding_window_pattern": 4},
    "cohere2_moe": _LISTED,
    "cosmos3_edge_text": _FULL,
    "ctrl": _PLAIN,
    "cwm": _LISTED,
    "dbrx": _EVEN | _FULL | {"attn_config": ...},
    "deepseek_ocr2_text": _EVEN | _FULL,
    "deepseek_v2": _MLA,
    "deepseek_v3": _MLA,
    "deepseek_v32": _DSA,
    "diffllama": _PLAIN,
    "dots1": _EVEN,
    "emu3_text_model": _EVEN | _FULL,
    "ergo": _EVEN | _LISTED,
    "ernie4_5": _FULL,
    "ernie4_5_moe": _EVEN | _FULL,
    "ernie4_5_vl_moe_text": _EVEN | _FULL,
    "exaone": _EVEN | _FULL,
    "exaone4": _EVEN | {"sliding_window_pattern": 4},
    "exaone_moe": _EVEN | {"sliding_window_pattern": 4},
    "falcon": _PLAIN | {"multi_query": True},
    "falcon_h1": _EVEN,
    "falcon_mamba": {},
    "flex_olmo": _PLAIN,
    "flint": _LISTED,
    "gemma": _FULL,
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA_3 | {"sliding_window_pattern": 6},
    "gemma3n_text": {"sliding_window_pattern": 5, "num_kv_shared_layers": ...},
    "gemma4_text": {"sliding_window_pattern": 6, "global_head_dim": 512},
    "gemma4_unified_text": {"sliding_window_pattern": 6, "global_head_dim": 512},
    "glm": _FULL,
    "glm4": _FULL,
    "glm4_moe": _EVEN | _FULL,
    "glm4_moe_lite": _MLA,
    "glm4v_moe_text": _EVEN | _FULL,
    "glm4v_text": _EVEN | _FULL,
    "glm_moe_dsa": _DSA,
    "glm_ocr_text": _EVEN | _FULL,
    "gpt2": _PLAIN,
    "gpt_bigcode": _PLAIN | {"multi_query": True},
    "gpt_neo": _PLAIN,
    "gpt_neox": _PLAIN,
    "gpt_neox_japanese": _PLAIN,
    "gpt_oss": {"sliding_window_pattern": 2},
    "gptj": _PLAIN,
    "granite": _PLAIN,
    "granite4_vision_text": _EVEN | _FULL,
    "granite_docling_text": _EVEN | _FULL,
    "granite_swa": _EVEN | _LISTED,
    "granitemoe": _PLAIN,
    "granitemoe_swa": _EVEN | _LISTED,
    "granitemoehybrid": _MHA | _EVEN | _LISTED,
    "granitemoeshared": _PLAIN,
    "helium": _FULL,
    "hrm_text": _FULL | {"num_layers_per_stack": ...} | _MHA,
    "hunyuan_v1_dense": _PLAIN,
    "hunyuan_v1_moe": _PLAIN,
    "hunyuan_vl_text": _PLAIN,
    "hy_v3": _FULL,
    "hy_v4": _DSA | {"indexer_types": ...},
    "hyperclovax": _PLAIN,
    "internlm3": _FULL,
    "iquestcoder": _FULL,
    "jais2": _PLAIN,
    "jamba": _EVEN,
    "jetmoe": _FULL,
    "kimi_linear": _MLA | {"linear_conv_kernel_dim": 4},
    "kolibri1": _LISTED,
    "laguna": _LISTED,
    "lara_mini": _LISTED,
    "lfm2": _EVEN,
    "lfm2_moe": _EVEN | _LISTED,
    "llama": _PLAIN,
    "llama4_text": {"attention_chunk_size": 8192, "no_rope_layer_interval": 4},
    "longcat_flash": _MLA,
    "mamba": {},
    "mamba2": {},
    "mellum": _LISTED,
    "mimo_v2_flash": {"v_head_dim": ...},
    "minicpm3": _MLA,
    "minicpm5_moe": _FULL,
    "minimax_m2": _FULL,
    "ministral": _EVEN,
    "ministral3": _FULL,
    "mistral": _EVEN,
    "mistral4": _MLA,
    "mixtral": _EVEN | _FULL,
    "molmo2_text": _FULL,
    "molmo3_text": _FULL,
    "mpt": _PLAIN,
    "muse_glimmer_text": _LISTED,
    "muse_spark_text": _LISTED,
    "nanochat": _PLAIN,
    "nemotron": _PLAIN,
    "nemotron_h": {},
    "olmo": _PLAIN,
    "olmo2": _PLAIN,
    "olmo3": _MHA | _EVEN | {"sliding_window_pattern": 4},
    "olmo_hybrid": _EVEN | _LISTED,
    "olmoe": _PLAIN,
    "opt": _PLAIN,
    "paddleocr_vl_text": _FULL,
    "param2moe": _FULL,
    "persimmon": _PLAIN,
    "phi": _PLAIN,
    "phi3": _PLAIN,
    "phi4_multimodal": _EVEN | _FULL,
    "phimoe": _EVEN | _FULL,
    "qwen2": _EVEN | _QWEN,
    "qwen2_5_omni_text": _EVEN | _QWEN,
    "qwen2_5_vl_text": _EVEN | _QWEN,
    "qwen2_moe": _EVEN | _QWEN,
    "qwen2_vl_text": _EVEN | _QWEN,
    "qwen3": _QWEN,
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _EVEN | _QWEN,
    "qwen3_next": _DELTA_NET,
    "qwen3_omni_moe_text": _EVEN | _FULL,
    "qwen3_vl_moe_text": _EVEN | _FULL,
    "qwen3_vl_text": _FULL,
    "sarvam_mla": _MLA,
    "sarvam_moe": _FULL,
    "seed_oss": _FULL,
    "smollm3": _EVEN | _QWEN | _FULL | {"no_rope_layer_interval": 4},
    "solar_open": _FULL,
    "stablelm": _EVEN | _FULL,
    "starcoder2": _EVEN | _FULL,
    "step3p5": _LISTED,
    "vaultgemma": {"sliding_window_pattern": 2},
    "xglm": _PLAIN,
    "youtu": _MLA,
}

# These come with their own code, or have it in vLLM.
_ELSEWHERE: dict[str | None, dict[str, Any]] = {
    "baichuan": _PLAIN,
    "bailing_moe": _EVEN | _FULL,
    "chatglm": _FULL | {"multi_query_attention": ...},
    "deepseek": _EVEN | _FULL,
    "internlm": _PLAIN,
    "internlm2": _PLAIN,
    "mimo": _EVEN | _QWEN,
    "minicpm": _PLAIN,
    "minicpmo": _EVEN | _FULL,
    "minicpmv": _EVEN | _FULL,
    "molmo": _EVEN | _FULL,
    "nemotron-nas": _EVEN | {"block_configs": ...},
    "orion": _EVEN | _FULL,
    "qwen": _MHA | _FULL,
    "solar": _PLAIN,
}
IMPLIED: dict[str | None, dict[str, Any]] = {None: _PLAIN, **IN_TRANSFORMERS, **_ELSEWHERE}

# Types whose language model is another's, and whose configs may not say so.
SAME_AS = {
    "ernie4_5_moe_vl": "ernie4_5_vl_moe_text",
    "ernie4_5_vl_moe": "ernie4_5_vl_moe_text",
    "gemma3": "gemma3_text",
    "glm4v": "glm4v_text",
    "glm4v_moe": "glm4v_moe_text",
    "hunyuan_vl": "hunyuan_vl_text",
    "kimi_k2": "deepseek_v3",
    "llama4": "llama4_text",
    "paddleocr_vl": "paddleocr_vl_text",
    "phi3_v": "phi3",
    "phi4mm": "phi3",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "step3p7": "step3p5",
}

# Where a model of several parts keeps the config of its language model.
TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")

# transformers 4 saved only those keys of a text_config that differ from its type's defaults.
_7B = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
TEXT_DEFAULTS: dict[str | None, dict[str, Any]] = {
    "cohere2": {"sliding_window": 4096},
    "gemma3_text": {"num_hidden_layers": 26, "sliding_window": 4096},
    "llama": _7B,
    "mistral": _7B | {"num_key_value_heads": 8, "sliding_window": 4096},
    "opt": {"num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12},
    "qwen2": _7B | {"num_key_value_heads": 32},
}

# The code of these reads no number of KV heads, and that of the next no head size.
ONLY_MHA = (
    "baichuan",
    "biogpt",
    "bloom",
    "codegen",
    "ctrl",
    "gpt2",
    "gpt_neo",
    "gpt_neox",
    "gpt_neox_japanese",
    "gptj",
    "hrm_text",
    "internlm",
    "mpt",
    "opt",
    "persimmon",
    "qwen",
    "xglm",
)
ONLY_EVEN = {*ONLY_MHA, "dbrx", "gpt_bigcode", "internlm2", "minicpm", "molmo", "orion"} - {
    "hrm_text",
    "qwen",
}

# Without a list of layer types or a pattern, a window is that of every layer.
ALL_SLIDING = (
    None,
    "ministral",
    "ministral3",
    "mistral",
    "mixtral",
    "phi3",
    "phi4_multimodal",
    "phimoe",
    "qwen3_moe",
    "qwen3_omni_moe_text",
    "starcoder2",
)
# Or that of the layers from max_window_layers on.
LATE_SLIDING = ("dots1", "qwen2", "qwen2_5_omni_text", "qwen2_5_vl_text", "qwen2_vl_text", "qwen3")

SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "n_head_kv"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "layer_types": ("layers_block_type",),
    "dtype": ("torch_dtype",),
    "mamba_ssm_cache_dtype": ("mamba_ssm_dtype",),
}

# Those of one type. A dot leads into a nested dict.
OWN_SPELLINGS: dict[str | None, dict[str, str]] = {
    "chatglm": {"head_dim": "kv_channels"},
    "dbrx": {"num_key_value_heads": "attn_config.kv_n_heads"},
    "gpt_neo": {"num_attention_heads": "num_heads"},
    "hunyuan_vl_text": {"head_dim": "attention_head_dim"},
    "jetmoe": {"head_dim": "kv_channels"},
    "kimi_linear": {
        "linear_num_heads": "linear_attn_config.num_heads",
        "linear_head_dim": "linear_attn_config.head_dim",
        "linear_conv_kernel_dim": "linear_attn_config.short_conv_kernel_size",
    },
    "nemotron_h": {"head_dim": "attention_head_dim"},
    "qwen": {"head_dim": "kv_channels"},
    "step3p5": {"num_key_value_heads": "num_attention_groups"},
    "xglm": {"num_attention_heads": "attention_heads"},
}

# A config of any type is refused if it sets one of these.
REFUSED_KEYS = {
    "is_encoder_decoder": "and cross-attention has another cache",
    "add_cross_attention": "and cross-attention has another cache",
    "cross_attention_layers": "and cross-attention has another cache",
    "compress_ratios": "and a compressed cache has no row for each token",
    "sparse_config": "and such attention also keeps compressed keys",
    "use_cla": "and layers that share KV in that way are not known",
    "attn_config.prefix_lm": "so earlier tokens' KV is not final",
}

# These shape the cache of types that are not known, so a config without a type may not have them.
FOREIGN_KEYS = (
    "attn_layer_period",
    "block_configs",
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
