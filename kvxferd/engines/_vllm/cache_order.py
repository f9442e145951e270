"""The order of a block's axes that the connector asks vLLM for."""

from vllm.config import VllmConfig

# With any other, a block is packed and moves whole.
_PLAIN_DTYPES = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}


def preferred_layout(config: VllmConfig) -> str | None:
    """Heads first, so that a rank's share of a block is one piece between any TP sizes.

    MLA has one head. Blocks that move whole gain nothing either, and pair only with their own
    order, which an older connector leaves to vLLM. On an NPU, heads first would choose another form
    of the attention operator, which some models lack.
    """
    model = config.model_config
    if model is None or model.use_mla or model.is_hybrid or model.is_attention_free:
        return None
    is_plain = config.cache_config.cache_dtype in _PLAIN_DTYPES
    return "LBHNC" if is_plain and config.device_config.device_type != "npu" else None
