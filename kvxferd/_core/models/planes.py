"""The planes of each of a model's layers, from its Hugging Face config."""

from functools import partial
from typing import Any

from kvxferd._core.models.config import ModelConfig
from kvxferd._core.models.layers import Kind, layers_of
from kvxferd._core.models.types import MAMBA_KEYS, ONLY_EVEN, ONLY_MHA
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
        found.append(planes + _states(kind, layer, dtype))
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
        own = {key: config.get(f"swa_{key}") for key in ("head_dim", "v_head_dim")}
        config = config.with_keys({key: size for key, size in own.items() if size is not None})
        doubled = config.get("swa_num_key_value_heads") is None
        heads = 2 * heads if doubled else config.size("swa_num_key_value_heads")
    k_dim = config.size_or_none("head_dim") or _share(config.size("hidden_size"), config)
    # A key that the model's usual code does not read may be left over, or be for other code.
    if config.type in ONLY_MHA and heads != config.size("num_attention_heads"):
        config.refuse("num_key_value_heads", f"which a {config.type} model does not read")
    if config.type in ONLY_EVEN and k_dim != _share(config.size("hidden_size"), config):
        config.refuse("head_dim", f"which a {config.type} model does not read")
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


def _states(kind: Kind, config: ModelConfig, dtype: Any) -> list[Plane]:
    """The convolution's last inputs, whose parts are split as heads are, and the recurrence."""
    if not kind & (Kind.STATE | Kind.CONVOLUTION):
        return []
    if DTYPE_BYTES.get(str(dtype).removeprefix("torch.")) == 1:  # only KV is quantised
        dtype = config.get("dtype") or config.refuse("dtype", "so that of the state is not known")
    if Kind.CONVOLUTION in kind:
        inputs = config.size("hidden_size"), config.size("conv_L_cache")
        return [Plane.state("conv", shape=inputs, dtype=dtype)]
    ssm_dtype = config.get("mamba_ssm_cache_dtype") or "float32"
    if config.type in ("mamba", "falcon_mamba", "jamba"):
        channels, state, kernel = _first_mamba_sizes(config)
        return [
            Plane.state("conv", shape=(channels, kernel), dtype=dtype),
            Plane.state("ssm", shape=(channels, state), dtype=ssm_dtype),
        ]
    if config.get("linear_num_value_heads") is not None:
        key = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
        value = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
        parts, shape = [key, key, value], (value[0], key[1], value[1])
        kernel = config.size("linear_conv_kernel_dim")
    else:
        heads, head_dim, groups, state, kernel = _mamba_sizes(config)
        parts = [(heads, head_dim), (groups, state), (groups, state)]
        shape = heads, head_dim, state
    channels = sum(heads * width for heads, width in parts)
    return [
        Plane.state("conv", shape=(channels, kernel), dtype=dtype, parts=parts),
        Plane.state("ssm", shape=shape, dtype=ssm_dtype),
    ]


def _first_mamba_sizes(config: ModelConfig) -> tuple[int, int, int]:
    """Channels, the state's size and the convolution's."""
    if config.type == "jamba":
        channels = config.size("mamba_expand") * config.size("hidden_size")
        return channels, config.size("mamba_d_state"), config.size("mamba_d_conv")
    return config.size("intermediate_size"), config.size("state_size"), config.size("conv_kernel")


def _mamba_sizes(config: ModelConfig) -> list[int]:
    if config.get("mamba_d_head") == "auto":
        inner = config.size_or_none("mamba_d_ssm") if config.type == "falcon_h1" else None
        inner = inner or config.size("mamba_expand") * config.size("hidden_size")
        config = config.with_keys({"mamba_d_head": inner // config.size("mamba_n_heads")})
    return [config.size(key) for key in MAMBA_KEYS.get(config.type, MAMBA_KEYS[None])]
