"""Layouts from model configs, against the caches that tiny random models really fill."""

import dataclasses
import importlib
import json

import pytest
import torch
import transformers

from kvxferd import Layout, Plane, Rank
from kvxferd._core.layout.layout import planes_of
from kvxferd._core.layout.segments import block_shape
from kvxferd._core.models.types import IN_TRANSFORMERS

TOKENS, WINDOW = 11, 7
SIZES = {
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 6),
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "attention_heads"], 4),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim"], 8),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 8),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "shared_intermediate_size"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 2),
    **dict.fromkeys(["moe_num_experts", "num_key_value_heads", "index_n_heads"], 2),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "n_group", "topk_group"], 1),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 32),
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], WINDOW),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_chunk_size", "chunk_size"], 8),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size"], 6),
    **dict.fromkeys(["mamba_n_groups", "n_groups", "linear_num_key_heads"], 2),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
} | {
    "head_dim": 24,
    "kv_channels": 24,
    "dff": 8,
    "n_shared_experts": 1,
    "linear_num_heads": 2,
    "linear_head_dim": 6,
    "v_head_dim": 12,
    "rotary_dim": 8,
    "hidden_size_per_layer_input": 8,
    "kv_lora_rank": 20,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 4,
    "index_head_dim": 16,
    "index_topk": 4,
    "mamba_head_dim": 10,
    "mamba_d_ssm": 32,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
MLA = {"num_key_value_heads": 4}
SLIDING = {"use_sliding_window": True, "max_window_layers": 3}
GEMMA_4 = {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
ALTERNATING = ["sliding_attention", "full_attention"] * 3


def rope(*sections):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    }


CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 3}
KIMI = {"full_attn_layers": [3, 6], "kda_layers": [1, 2, 4, 5], "num_heads": 2, "head_dim": 6}
VARIANTS = {
    "axk1": [MLA],
    "axk2": [MLA],
    "chameleon": [
        {
            "vocabulary_map": {"<image>": 1},
            "vq_config": {"base_channels": 32, "channel_multiplier": [1]},
        }
    ],
    "cosmos3_edge_text": [rope(4, 4, 4)],
    "dbrx": [
        {
            "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
            "ffn_config": {"ffn_hidden_size": 8, "hidden_size": 64},
        }
    ],
    "deepseek_ocr2_text": [{"mlp_layer_types": ["dense"] * 6}],
    "dots1": [{"max_window_layers": 3}],
    "ernie4_5_vl_moe_text": [{**rope(3, 3, 2), "moe_intermediate_size": [8, 8]}],
    "gemma4_unified_text": [{**GEMMA_4, "layer_types": ALTERNATING, "num_kv_shared_layers": 2}],
    "glm4v_text": [rope(2, 3, 3)],
    "glm4v_moe_text": [rope(2, 1, 1)],
    "glm_ocr_text": [rope(2, 3, 3)],
    "gpt_neo": [{"num_heads": 4, "attention_types": [[["global", "local"], 3]]}],
    "helium": [{"head_dim": 16}],
    "hrm_text": [{"num_layers_per_stack": 1, "num_hidden_layers": 8}],
    "hunyuan_vl_text": [rope(3, 3, 3, 3)],
    "jamba": [{"attn_layer_period": 3, "attn_layer_offset": 1, "use_mamba_kernels": False}],
    "jetmoe": [{"num_hidden_layers": 2}],
    "kimi_linear": [{**MLA, "linear_attn_config": KIMI}],
    "lfm2": [{"full_attn_idxs": [2, 4]}],
    "lfm2_moe": [CONVOLUTIONS],
    "llama4_text": [
        {"no_rope_layers": []},
        {"no_rope_layers": [1, 0, 1, 1, 0, 1]},
        {"attention_chunk_size": None},
    ],
    "longcat_flash": [
        {
            **MLA,
            "num_layers": 2,
            "head_dim": 8,
            "ffn_hidden_size": 8,
            "expert_ffn_hidden_size": 8,
            "moe_topk": 1,
        }
    ],
    "mimo_v2_flash": [{}, {"hybrid_layer_pattern": [0, 1, 1, 1, 1, 0], "sliding_window_size": 6}],
    "minicpm3": [MLA],
    "mistral4": [MLA],
    "paddleocr_vl_text": [rope(4, 4, 4)],
    "phi4_multimodal": [
        {
            "vision_config": {"num_hidden_layers": 2, "hidden_size": 16},
            "audio_config": {
                "num_blocks": 1,
                "hidden_size": 16,
                "nemo_conv_channels": 16,
                "ext_pw_out_channel": 16,
                "depthwise_separable_out_channel": 16,
            },
        }
    ],
    "qwen2_vl_text": [rope(2, 3, 3) | SLIDING],
    "qwen2_5_vl_text": [rope(2, 3, 3) | SLIDING],
    "qwen2_5_omni_text": [rope(2, 3, 3) | SLIDING],
    "sarvam_mla": [MLA],
    "youtu": [MLA],
    "bamba": [{"attn_layer_indices": [1, 4]}],
    "deepseek_v2": [MLA],
    "deepseek_v3": [MLA],
    "deepseek_v32": [MLA],
    "falcon": [{}, {"multi_query": False}, {"new_decoder_architecture": True, "num_kv_heads": 2}],
    "gemma3_text": [{"sliding_window_pattern": 3}],
    "gemma3n_text": [{"num_kv_shared_layers": 1}],
    "gemma4_text": [{**GEMMA_4, "layer_types": ALTERNATING, "num_kv_shared_layers": 2}],
    "glm4_moe_lite": [MLA],
    "glm_moe_dsa": [{**MLA, "index_topk_freq": 2}, {**MLA, "index_topk_pattern": "FSSFFS"}],
    "gpt_bigcode": [{}, {"multi_query": False}],
    "granitemoehybrid": [{"layer_types": ["mamba", "attention"] * 3}],
    "mamba2": [{"num_heads": 8, "head_dim": 16}],
    "nemotron_h": [{"hybrid_override_pattern": "M-*EM*"}],
    "phimoe": [{"num_experts_per_tok": 2}],
    "qwen2": [{}, SLIDING],
    "qwen2_moe": [SLIDING],
    "qwen3": [SLIDING],
    "qwen3_moe": [{}, SLIDING],
    "qwen3_next": [{"full_attention_interval": 3}],
    "smollm3": [{"use_sliding_window": True}],
}
CASES = [
    pytest.param(name, keys, id=f"{name}-{number}")
    for name in IN_TRANSFORMERS
    for number, keys in enumerate(VARIANTS.get(name, [{}]))
]
LLAMA = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "dtype": "float16"}


def tiny(name, keys):
    """The keys of a small model's config.json, and the config object that is made from them."""
    kind = transformers.CONFIG_MAPPING[name]
    fields = {field.name for field in dataclasses.fields(kind)}
    keys = {key: size for key, size in SIZES.items() if key in fields} | keys
    return {"model_type": name, **keys}, kind(**json.loads(json.dumps(keys)))


def model_class(config):
    """The auto classes leave out some models that are only ever a part of another."""
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)]
    module = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    stem = type(config).__name__.removesuffix("TextConfig")
    return getattr(module, f"{stem}ThinkerTextModel", None) or getattr(module, f"{stem}TextModel")


def read(config):
    return Layout.from_config(config, block_size=TOKENS, dtype="bfloat16", order="HND")


def read_or_none(config):
    try:
        return read(config)
    except ValueError:
        return None


def tensors_in(layer):
    """As (shape of one request's, dtype, window), in the order of the layout's planes."""
    found, window = [], getattr(layer, "sliding_window", None)
    if getattr(layer, "keys", None) is not None:
        for tensor in (layer.keys, layer.values):
            _, heads, tokens, size = tensor.shape
            assert tokens == (window - 1 if window else TOKENS)
            found.append(((heads, TOKENS, size), tensor.dtype, window))
    for tensor in getattr(layer, "compressed_states", {}).values():
        found.append(((1, *tensor.shape[-2:]), tensor.dtype, None))
    for states in ("conv_states", "recurrent_states"):
        tensors = getattr(layer, states, {}).values()
        found += [(tuple(t.shape[1:]), t.dtype, None) for t in tensors if t is not None]
    return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "keys"), CASES)
def test_the_layout_is_that_of_the_models_own_cache(name, keys):
    _, config = tiny(name, keys)
    layout = read(config)
    model = model_class(config)._from_config(config, dtype=torch.bfloat16).eval()
    makes_none = name == "granite4_vision_text"
    given = {"past_key_values": transformers.DynamicCache(config=config)} if makes_none else {}
    with torch.no_grad():
        output = model(input_ids=torch.arange(TOKENS)[None], use_cache=True, **given)
    cache = output.get("cache_params") or output.past_key_values
    assert [tensors_in(layer) for layer in cache.layers] == [
        [
            (block_shape(plane, Rank(), TOKENS), getattr(torch, plane.dtype), plane._window)
            for plane in planes_of(layout, layer)
        ]
        for layer in range(layout.layers)
    ]
    assert read(json.loads(config.to_json_string())) == layout


@pytest.mark.parametrize(("name", "keys"), CASES)
def test_a_key_that_is_left_out_is_never_guessed(name, keys):
    """With any one key missing, a dict is either refused or read as transformers completes it."""
    given, config = tiny(name, keys)
    whole = json.loads(config.to_json_string()) | given
    older = {key: value for key, value in whole.items() if key != "layer_types"}
    whole = older if "layer_types" not in given and read_or_none(older) else whole
    assert read(whole) == read(config)
    for missing in sorted(whole.keys() - {"model_type"}):
        rest = json.dumps({key: value for key, value in whole.items() if key != missing})
        if (layout := read_or_none(json.loads(rest))) is None:
            continue
        try:
            completed = type(config)(**json.loads(rest))
        except Exception:  # noqa: BLE001 - no model has such a config
            continue
        assert layout == read(completed), missing


def test_a_plain_model_gives_the_plain_layout():
    expected = Layout.attention(layers=2, kv_heads=4, head_dim=16, dtype="float16")
    older = {"n_layer": 2, "n_embd": 64, "n_head": 4, "torch_dtype": "float16"}
    assert Layout.from_config(LLAMA) == Layout.from_config(older) == expected


def test_the_language_model_of_a_larger_one():
    text = {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 1024}
    keys = {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text}
    kv = lambda window: [  # noqa: E731
        Plane.per_token(name, kv_heads=4, head_dim=256, dtype="bfloat16", window=window)
        for name in "kv"
    ]
    expected = Layout.of([kv(1024)] * 5 + [kv(None)])
    assert Layout.from_config(keys) == expected
    assert Layout.from_config(transformers.Gemma3Config(**keys)) == expected


def test_head_sizes_by_kind_of_layer():
    keys, config = tiny("gemma4_text", VARIANTS["gemma4_text"][0])
    assert read(keys) == read(config)


def test_windows_of_two_sizes_have_a_group_each():
    keys = {**LLAMA, "sliding_window": 8, "per_layer_config": {"1": {"sliding_window": 32}}}
    assert Layout.from_config(keys).groups == ("window 8", "window 32")


def test_a_pattern_of_letters_repeats():
    keys = {**LLAMA, "num_hidden_layers": 6, "sliding_window": 8}
    assert read({**keys, "sliding_window_pattern": "LG"}) == read(
        keys | {"layer_types": ALTERNATING}
    )


@pytest.mark.parametrize(
    ("name", "conv", "ssm"),
    [("qwen3_next", (6 + 6 + 10, 4), (1, 6, 10)), ("bamba", (44, 4), (2, 16, 6))],
)
def test_ranks_hold_whole_heads_of_a_state_which_is_not_quantised(name, conv, ssm):
    config = tiny(name, {"dtype": "float16"})[1]
    planes = planes_of(Layout.from_config(config, dtype=torch.float8_e4m3fn), 0)
    found = [(block_shape(plane, Rank(3, 4), 1), plane.dtype) for plane in planes]
    assert found == [(conv, "float16"), (ssm, "float32")]


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "rwkv"},
        {"model_type": ["llama"]},
        {"dtype": None},
        {"num_hidden_layers": 513},
        {"num_attention_heads": 5},
        {"num_key_value_heads": 0},
        {"head_dim": "16"},
        {"n_layer": 3},
        {"is_encoder_decoder": True},
        {"is_encoder_decoder": True, "text_config": {**LLAMA, "is_encoder_decoder": False}},
        {"model_type": "llava", "text_config": LLAMA},
        {"use_bidirectional_attention": True},
        {"layer_types": ["full_attention"]},
        {"layer_types": ["full_attention", "compressed_sparse_attention"]},
        {"sliding_window": 8, "model_type": "llama"},
        {"sliding_window_pattern": "LX", "sliding_window": 8},
        {"attention_chunk_size": 8},
        {"mamba_d_state": 16},
        {"multi_query_attention": True},
        {"num_key_value_heads": 2, "model_type": "gpt2"},
        {"head_dim": 24, "model_type": "internlm2"},
        {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "model_type": "llama"},
        {"compress_ratios": [4, 128], "model_type": "deepseek_v4"},
        {"sparse_config": {"kernel_size": 32}, "model_type": "minicpm"},
        {"use_cla": True, "model_type": "hunyuan_v1_moe"},
        {"attn_config": {"attn_type": "multiquery_attention"}, "model_type": "mpt"},
        {"block_configs": [{"attention": {"window_length": 8}}] * 2, "model_type": "nemotron-nas"},
        {"no_rope_layers": [1, 2], "model_type": "llama4_text"},
        {"attn_layer_indices": [2]},
        {"qk_rope_head_dim": None, "kv_lora_rank": 8},
        {"num_kv_shared_layers": 2},
        {"per_layer_config": {"2": {}}},
        {"per_layer_config": {"1": {"skip": ["attention"]}}},
    ],
    ids=str,
)
def test_what_cannot_be_described_is_refused_by_its_key(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        Layout.from_config(LLAMA | keys)


def test_a_name_is_no_config():
    with pytest.raises(ValueError, match="config must be"):
        Layout.from_config("org/name")
