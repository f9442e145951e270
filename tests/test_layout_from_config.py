"""Layouts from model configs, against the caches that tiny random models really fill."""

import dataclasses
import json

import pytest
import torch
import transformers

from kvxferd import Layout, Plane, Rank
from kvxferd._core.layout import planes_of
from kvxferd._core.model_types import IMPLIED
from kvxferd._core.strands import block_shape

TOKENS, WINDOW = 11, 7
SIZES = {
    **dict.fromkeys(["num_hidden_layers", "n_layer"], 6),
    **dict.fromkeys(["hidden_size", "n_embd", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["num_attention_heads", "n_head"], 4),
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
VARIANTS = {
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
    for name in filter(None, IMPLIED)
    for number, keys in enumerate(VARIANTS.get(name, [{}]))
]
LLAMA = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "dtype": "float16"}


def tiny(name, keys):
    """The keys of a small model's config.json, and the config object that is made from them."""
    kind = transformers.CONFIG_MAPPING[name]
    fields = {field.name for field in dataclasses.fields(kind)}
    keys = {key: size for key, size in SIZES.items() if key in fields} | keys
    return {"model_type": name, **keys}, kind(**json.loads(json.dumps(keys)))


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
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        output = model(torch.arange(TOKENS)[None], use_cache=True)
    cache = output.cache_params if name == "mamba2" else output.past_key_values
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
    whole = older if read_or_none(older) else whole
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
        {"model_type": "jamba"},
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
