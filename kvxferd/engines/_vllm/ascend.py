"""What vllm-ascend does differently once an engine is prefill or decode."""

from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

log = init_logger("vllm.kvxferd")

_MLAPO_TOKENS_MAX = 1024  # with a larger batch, it keeps the weights
_KEEP = "mlapo_keep_prefill_weights"


def additional(config: VllmConfig) -> dict[str, Any]:
    return config.additional_config if isinstance(config.additional_config, dict) else {}


def check(config: VllmConfig) -> None:
    if drops_prefill_weights(config):
        problem = (
            "vllm-ascend's MLA decode drops its prefill weights, and then crashes on any prompt "
            "that it must compute itself, as after a failed transfer or a preemption, or for beam "
            f'search or prompt logprobs. Set "{_KEEP}": true in --additional-config'
        )
        if _KEEP not in additional(config):
            raise ValueError(f"kvxferd: {problem}, or false to take that risk")
        log.warning_once("kvxferd: %s", problem)
    if config.kv_transfer_config.kv_role != "kv_both" and (found := kv_by_role(config)):
        log.warning_once(
            "kvxferd: with vllm-ascend's %s, prefill holds bf16 and decode holds int8. kvxferd "
            "does not convert KV, so transfers between the two fail. Use a checkpoint without KV "
            'quantisation, or "kv_role": "kv_both" on both sides',
            found[0],
        )


def drops_prefill_weights(config: VllmConfig) -> bool:
    roles, model, options = config.kv_transfer_config, config.model_config, additional(config)
    sparse = any(hasattr(model.hf_text_config, key) for key in ("index_topk", "compress_ratios"))
    return bool(
        config.device_config.device_type == "npu"
        and not roles.is_kv_producer
        and model.use_mla
        and model.quantization
        and not sparse
        and options.get("enable_mlapo", True)
        and not options.get(_KEEP)
        and config.scheduler_config.max_num_batched_tokens <= _MLAPO_TOKENS_MAX
        and not _has_fp8_attention()
    )


def kv_by_role(config: VllmConfig) -> tuple[str, str] | None:
    """The quantisation under which the role decides the KV's dtype, and what this engine holds."""
    roles = config.kv_transfer_config
    if config.device_config.device_type != "npu":
        return None
    if getattr(config.quant_config, "enable_c8_quant", False):
        return "C8 quantisation", "bf16" if roles.is_kv_producer else "int8"
    if (
        getattr(config.quant_config, "enable_fa_quant", False)
        and config.model_config.use_mla
        and config.cache_config.cache_dtype in ("fp8", "int8")
        and not _has_fp8_attention()
    ):
        return "FA quantisation", "int8" if roles.is_kv_consumer else "bf16"
    return None


def _has_fp8_attention() -> bool:
    from vllm_ascend.device import hardware_profile as hardware  # type: ignore[import-not-found]

    profile = hardware.get_current_hardware_profile()
    return bool(profile.supports(hardware.HardwareCapability.FP8_ATTENTION))
