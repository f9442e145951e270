"""What the adapter uses of SGLang beyond the back end's and the linker's base classes."""

import importlib.metadata
import logging

from kvxferd.engines._internals import missing, series

log = logging.getLogger("sglang.kvxferd")

_TESTED = "1.0"  # the series that the tests have run

# By class or module. SGLang may rename any of these in any release.
INTERNALS = {
    "sglang.srt.managers.scheduler:Scheduler": (
        "_run_lora_update checkpoint_disagg_prefill disagg_metadata_buffers draft_worker "
        "forward_stream get_internal_state model_worker optimistic_release_and_requeue "
        "record_weight_version_change req_to_token_pool request_retirer "
        "token_to_kv_pool_allocator tp_worker tree_cache"
    ),
    "sglang.srt.managers.scheduler_components.request_retirer:RequestRetirer": (
        "release retire_unadmitted"
    ),
    "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager": (
        "_observe_weight_load begin_weight_update"
    ),
    "sglang.srt.managers.req:Req": (
        "bidir_prefix_len bootstrap_host bootstrap_port bootstrap_room disagg_kv_sender finished "
        "input_embeds lora_id multimodal_inputs origin_input_ids positional_embed_overrides"
    ),
    "sglang.srt.managers.schedule_batch:ScheduleBatch": (
        "extend_lens global_num_tokens prefix_lens req_pool_indices reqs"
    ),
    "sglang.srt.managers.tp_worker:TpModelWorker": "forward_batch_generation",
    "sglang.srt.layers.attention.base_attn_backend:AttentionBackend": "forward",
    "sglang.srt.disaggregation.prefill:PrefillBootstrapQueue": "add kv_manager",
    "sglang.srt.disaggregation.decode:DecodePreallocQueue": (
        "_uses_swa_tail_prealloc add kv_manager"
    ),
    "sglang.srt.disaggregation.common.conn": "KVTransferError",
    "sglang.srt.disaggregation.utils": "ABORT_REASON_DECODE ABORT_REASON_REQUEST prepare_abort",
    "sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache": (
        "apply_deferred_frees checkpoint defer_device_frees insert kv_storage"
    ),
    "sglang.srt.mem_cache.static_kv_storage:StaticKVStorage": (
        "release_rehomed_owner_rows retained_window_lengths"
    ),
    "sglang.srt.mem_cache.unified_cache.cache_action": "FreeDeviceKVFullOnly",
    "sglang.srt.mem_cache.memory_pool:MambaPool": "_iter_transfer_state_entries",
    "sglang.srt.mem_cache.memory_pool:HybridLinearKVPool": "full_attention_layer_id_mapping",
    "sglang.srt.mem_cache.swa_memory_pool:SWAKVPool": "layers_mapping",
    "sglang.srt.runtime_context": "get_parallel get_server_args",
    "sglang.srt.arg_groups.model_override_base": "resolved_view",
}


def moved(names: str) -> str:
    release = importlib.metadata.version("sglang")
    return (
        f"kvxferd uses {names}, which it cannot find or hook in SGLang {release}. "
        f"Upgrade kvxferd, or pip install 'sglang=={_TESTED}.*'"
    )


def check() -> None:
    if lacking := missing(INTERNALS):
        raise ImportError(moved(", ".join(lacking)))
    if series(release := importlib.metadata.version("sglang")) != series(_TESTED):
        log.warning(
            "kvxferd was tested with SGLang %s. This is %s, which has all that kvxferd uses. If "
            'you use a setting that is new in it and changes KV, set "model" in KVXFERD_SGLANG',
            _TESTED,
            release,
        )
