"""Which releases of vLLM the connector serves, and what it uses beyond the connector interface."""

import functools
import importlib.metadata
import importlib.resources
import logging

from kvxferd.engines import _internals

_OLDEST, _NEWEST = (0, 35), (0, 36)  # the series that the tests have run

# By class. vLLM may rename any of these in any release. internals.py changes their state.
INTERNALS = {
    "vllm.config:VllmConfig": (
        "_post_init_kv_transfer_config num_hash_lookahead_tokens num_reprefillable_tokens"
    ),
    "vllm.config:CacheConfig": "get_resolved_kv_cache_layout",
    "vllm.v1.worker.worker_base:WorkerBase": "get_model",
    "vllm.v1.engine.core:EngineCore": (
        "_set_kv_connector_handshake_metadata scheduler collective_rpc set_weight_version add_lora "
        "remove_lora"
    ),
    "vllm.v1.core.sched.scheduler:Scheduler": (
        "_refresh_queued_workload failed_recving_kv_req_ids grammar_compile_error_reqs "
        "kv_cache_manager kv_event_publisher pause_state running"
    ),
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "has_sync_kv_loads kv_connector_block_state num_scheduled_tokens preempted_req_ids"
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": (
        "allocate_slots block_pool coordinator evict_blocks free get_block_ids "
        "kv_cache_event_metadata"
    ),
    "vllm.v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": "single_type_managers",
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": "num_cached_block",
    "vllm.model_executor.layers.attention_layer_base:AttentionLayerBase": "is_draft_layer",
    "vllm.v1.core.block_pool:BlockPool": (
        "blocks free_blocks generate_event_extra_keys get_num_free_blocks touch"
    ),
    "vllm.v1.request:Request": (
        "_all_token_ids abort_immediately block_hashes num_computed_tokens num_in_flight_tokens "
        "num_preemptions num_prompt_tokens prefix_cache_hit_limit prompt_is_token_ids resumable "
        "skip_reading_external_kv truncate_block_hashes"
    ),
    "vllm.v1.kv_cache_interface:KVCacheConfig": (
        "hash_block_size needs_kv_cache_zeroing transfer_group_ids"
    ),
    "vllm.v1.kv_cache_interface:KVCacheGroup": (
        "block_size dcp_sharded kv_cache_specs manager_cls manager_config prefix_cacheable "
        "prefix_replay_tokens sliding_window_reach"
    ),
    "vllm.v1.kv_cache_interface:AttentionSpec": (
        "head_size kv_quant_mode max_tp_shards num_kv_heads state_content_bytes tokens_per_state"
    ),
    "vllm.model_executor.layers.mamba.abstract:MambaBase": "kv_cache",
    "vllm.v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager.Params": (
        "attention_chunk_size"
    ),
    "vllm.v1.kv_cache_interface:MambaSpec": "tp_replicated",
}


def check(release: str) -> None:
    """Raises ImportError for a release that is too old, or that lacks one of `INTERNALS`."""
    series = _internals.series(release)
    if _OLDEST <= series <= _NEWEST:
        return
    oldest, newest = (".".join(map(str, known)) for known in (_OLDEST, _NEWEST))
    advice = f"pip install 'vllm=={newest}.*'"
    if series < _OLDEST:
        raise ImportError(
            f"kvxferd's connector needs vLLM {oldest} or later, and this is {release}: {advice}"
        )
    if lacking := missing():
        raise ImportError(
            f"kvxferd's connector uses {', '.join(lacking)}, which vLLM {release} does not have. "
            f"Upgrade kvxferd, or {advice}"
        )
    logging.getLogger("vllm.kvxferd").warning(
        "kvxferd's connector was tested up to vLLM %s. This is %s, which has all that the "
        "connector uses. If you use a setting that is new in it and changes KV, set "
        '"model" in kv_connector_extra_config',
        newest,
        release,
    )


@functools.cache
def numbers_prompts() -> bool:
    """Whether vLLM adds "-n" to the transfer id of a list's n-th prompt, as it does from 0.36 on.
    That code is the HTTP server's, which an engine's process would take seconds to import.
    In a newer release it may have moved, and it does no harm to expect the ending."""
    if _internals.series(importlib.metadata.version("vllm")) > _NEWEST:
        return True
    source = importlib.resources.files("vllm") / "entrypoints/openai/completion/serving.py"
    return not source.is_file() or b"transfer_id" in source.read_bytes()


def missing() -> list[str]:
    return _internals.missing(INTERNALS)
