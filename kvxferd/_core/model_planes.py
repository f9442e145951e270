"""The planes of each of a model's layers, from its Hugging Face config."""

from functools import partial
from typing import Any

from kvxferd._core.model_config import ModelConfig
from kvxferd._core.model_layers import Kind, layers_of
from kvxferd._core.model_types import MAMBA_KEYS
from kvxferd._core.planes import DTYPE_BYTES, Plane

_ATTENTION = Kind.FULL | Kind.SLIDING | Kind.CHUNKED


def planes_from(source: Any, dtype: Any, order: str) -> list[list[Plane]]:
    config = ModelConfig.of(source)
    if dtype is None and (dtype := config.get("dtype")) is None:
        raise ValueError("the config lacks dtype: give one")
    layers = layers_of(config)
    windows = [_window(kind, layer) for kind, layer in layers]
    several = len(set(windows) - {None}) > 1
    found = []
    for (kind, layer), window in zip(layers, windows, strict=True):
        group = f"window {window}" if window and several else None
        paged = partial(Plane.per_token, dtype=dtype, order=order, window=window, group=group)
        planes = [paged(name, kv_heads=n, head_dim=size) for name, n, size in _paged(kind, layer)]
        found.append(planes + _states(layer, dtype) if Kind.STATE in kind else planes)
    return found


def _window(kind: Kind, config: ModelConfig) -> int | None:
    if Kind.SLIDING in kind:
        if config.get("use_sliding_window") is False:
            config.refuse("use_sliding_window", "and its layer_types have windows")
        if config.get("sliding_window_size") is not None and config.type == "mimo_v2_flash":
            return config.size("sliding_window_size") + 1
        return config.size("sliding_window")
    return config.size("attention_chunk_size") if Kind.CHUNKED in kind else None


def _paged(kind: Kind, config: ModelConfig) -> list[tuple[str, int, int]]:
    """The name, the heads and the head size of each plane that has a row for each token."""
    if not kind & _ATTENTION:
        return []
    indexer = [("indexer", 1, config.size("index_head_dim"))] if Kind.INDEXER in kind else []
    if config.get("kv_lora_rank") is not None:
        latent, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
        return [("latent", 1, latent), ("rope", 1, rope), *indexer]
    heads = _kv_heads(config)
    if config.type == "mimo_v2_flash" and Kind.SLIDING in kind:
        heads *= 2
    k_dim = config.size_or_none("head_dim") or _share(config.size("hidden_size"), config)
    v_dim = k_dim if config.get("v_head_dim") is None else config.size("v_head_dim")
    return [("k", heads, k_dim), ("v", heads, v_dim), *indexer]


def _share(hidden_size: int, config: ModelConfig) -> int:
    size, rest = divmod(hidden_size, config.size("num_attention_heads"))
    if rest:
        config.refuse("num_attention_heads", "which does not divide hidden_size")
    return size


def _kv_heads(config: ModelConfig) -> int:
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return 1
    if config.type == "falcon":  # its code reads only num_kv_heads
        config = config.with_keys({"num_key_value_heads": None})
    return config.size_or_none("num_key_value_heads") or config.size("num_attention_heads")


def _states(config: ModelConfig, dtype: Any) -> list[Plane]:
    """The convolution's last inputs, whose parts are split as heads are, and the recurrence."""
    if config.get("linear_num_value_heads") is not None:
        key = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
        value = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
        parts, shape = [key, key, value], (value[0], key[1], value[1])
        kernel = config.size("linear_conv_kernel_dim")
    else:
        heads, head_dim, groups, state, kernel = _mamba_sizes(config)
        parts = [(heads, head_dim), (groups, state), (groups, state)]
        shape = heads, head_dim, state
    if DTYPE_BYTES.get(str(dtype).removeprefix("torch.")) == 1:  # only KV is quantised
        dtype = config.get("dtype") or config.refuse("dtype", "so that of the state is not known")
    ssm_dtype = config.get("mamba_ssm_cache_dtype") or "float32"
    channels = sum(heads * width for heads, width in parts)
    return [
        Plane.state("conv", shape=(channels, kernel), dtype=dtype, parts=parts),
        Plane.state("ssm", shape=shape, dtype=ssm_dtype),
    ]


def _mamba_sizes(config: ModelConfig) -> list[int]:
    if config.get("mamba_d_head") == "auto":
        inner = config.size_or_none("mamba_d_ssm") if config.type == "falcon_h1" else None
        inner = inner or config.size("mamba_expand") * config.size("hidden_size")
        config = config.with_keys({"mamba_d_head": inner // config.size("mamba_n_heads")})
    return [config.size(key) for key in MAMBA_KEYS.get(config.type, MAMBA_KEYS[None])]
