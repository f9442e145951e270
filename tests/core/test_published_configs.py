"""Layouts from config.json files in the forms in which models publish them."""

import copy

import pytest
import transformers

from kvxferd import Layout, Plane


def sizes(layers, hidden, heads, kv_heads=None):
    keys = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return keys | ({"num_key_value_heads": kv_heads} if kv_heads else {})


def paged(name, heads, size, window=None):
    return Plane.per_token(name, kv_heads=heads, head_dim=size, dtype="bfloat16", window=window)


def kv(heads, size=128, window=None):
    return [paged(name, heads, size, window) for name in "kv"]


def whole(outer, key, inner, keys):
    return {"model_type": outer, key: {"model_type": inner, **keys}}


def block(group):
    return {"attention": {"n_heads_in_group": group, "no_op": group is None}}


INTERNLM2 = sizes(32, 4096, 32, 8)
KIMI = sizes(61, 7168, 64, 64) | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
LATENT = [[paged("latent", 1, 512), paged("rope", 1, 64)]] * 61
QWEN2 = sizes(28, 3584, 28, 4) | {"use_sliding_window": False, "sliding_window": 32768}
CHATGLM = {"model_type": "chatglm", "num_layers": 40, "num_attention_heads": 32, "kv_channels": 128}
MIMO = {
    **sizes(3, 4096, 64, 4),
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window_size": 128,
    "hybrid_layer_pattern": [0, 1, 0],
    "swa_num_key_value_heads": 4,
}
OWN_CODE = {
    "internlm": ({"model_type": "internlm", **sizes(32, 4096, 32)}, [kv(32)] * 32),
    "internlm2": ({"model_type": "internlm2", **INTERNLM2}, [kv(8)] * 32),
    "internvl": (whole("internvl_chat", "llm_config", "internlm2", INTERNLM2), [kv(8)] * 32),
    "minicpm": ({"model_type": "minicpm", **sizes(40, 2304, 36, 36)}, [kv(36, 64)] * 40),
    "minicpmv": ({"model_type": "minicpmv", **QWEN2}, [kv(4)] * 28),
    "kimi-k2": ({"model_type": "kimi_k2", **KIMI}, LATENT),
    "chatglm": (
        CHATGLM | {"multi_query_attention": True, "multi_query_group_num": 2},
        [kv(2)] * 40,
    ),
    "chatglm-mha": (
        CHATGLM | {"multi_query_attention": False, "multi_query_group_num": 1},
        [kv(32)] * 40,
    ),
    "qwen": ({"model_type": "qwen", **sizes(24, 2048, 16), "kv_channels": 128}, [kv(16)] * 24),
    "nemotron-nas": (
        {
            "model_type": "nemotron-nas",
            **sizes(3, 8192, 64),
            "block_configs": [block(8), block(None), block(32)],
        },
        [kv(8), [], kv(2)],
    ),
    "mimo-v2": (
        {"model_type": "mimo_v2_flash", **MIMO},
        [[paged("k", 4, 192, window), paged("v", 4, 128, window)] for window in (None, 129, None)],
    ),
}
IN_TRANSFORMERS = {
    "qwen3-vl": (
        whole(
            "qwen3_vl", "text_config", "qwen3_vl_text", sizes(36, 2560, 32, 8) | {"head_dim": 128}
        ),
        [kv(8)] * 36,
    ),
    "qwen2-vl-flat": ({"model_type": "qwen2_vl", **QWEN2}, [kv(4)] * 28),
    "qwen-omni": (
        {
            "model_type": "qwen2_5_omni",
            "thinker_config": whole(
                "qwen2_5_omni_thinker", "text_config", "qwen2_5_omni_text", QWEN2
            ),
        },
        [kv(4)] * 28,
    ),
    "kimi-k2.5": (whole("kimi_k25", "text_config", "kimi_k2", KIMI), LATENT),
    "llama-4": (
        whole(
            "llama4",
            "text_config",
            "llama4_text",
            sizes(48, 5120, 40, 8) | {"head_dim": 128, "no_rope_layers": []},
        ),
        ([kv(8, window=8192)] * 3 + [kv(8)]) * 12,
    ),
    "llava-sparse": (whole("llava", "text_config", "llama", {}), [kv(32)] * 32),
    "llava-mistral-sparse": (
        whole("llava_next", "text_config", "mistral", {"sliding_window": None}),
        [kv(8)] * 32,
    ),
}


def read(config):
    return Layout.from_config(config, dtype="bfloat16")


@pytest.mark.parametrize(("keys", "layers"), OWN_CODE.values(), ids=OWN_CODE)
def test_a_model_that_comes_with_its_own_code(keys, layers):
    assert read(keys) == Layout.of(layers)


@pytest.mark.parametrize(("keys", "layers"), IN_TRANSFORMERS.values(), ids=IN_TRANSFORMERS)
def test_a_dict_reads_as_its_object_does(keys, layers):
    assert read(keys) == Layout.of(layers)
    assert read(transformers.AutoConfig.for_model(**copy.deepcopy(keys))) == Layout.of(layers)


def test_a_dict_that_needs_its_object_says_so():
    keys = whole("qwen3_vl", "text_config", "qwen3_vl_text", {})
    with pytest.raises(ValueError, match=r"lacks num_hidden_layers.* as a transformers object"):
        read(keys)
    assert read(transformers.AutoConfig.for_model(**keys)) == Layout.of([kv(32)] * 32)


def test_a_prompt_that_attends_both_ways_is_refused_though_the_dict_does_not_say_so():
    keys = whole("paligemma", "text_config", "gemma", sizes(18, 2048, 8, 1) | {"head_dim": 256})
    with pytest.raises(ValueError, match="use_bidirectional_attention"):
        read(keys)
