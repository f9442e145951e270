"""What the connector cannot serve, as far as the engine's config tells before anything loads."""

from vllm.config import VllmConfig

from kvxferd.engines._vllm import ascend
from kvxferd.engines._vllm.options import Options

_UNSUPPORTED = "kvxferd: the connector does not support {}; drop it"
_OTHER_SCHEDULER = "kvxferd: --scheduler-cls must be a subclass of vLLM's own scheduler"
NO_POOL = (
    "kvxferd: the prefix pool takes no recurrent state without prefix caching, no circular "
    "buffer and no drafter that needs more than whole blocks; "
    'drop "prefix_pool" from kv_connector_extra_config'
)
NO_BOOTSTRAP_RANKS = (
    'kvxferd: add "bootstrap_ranks" to kv_connector_extra_config, with the number of '
    "DP ranks behind this server"
)
NO_SOURCES = (
    'kvxferd: the DP ranks span nodes; list their daemons under "sources" in '
    "kv_connector_extra_config"
)


def refuse_unsupported(config: VllmConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    dcp_size = parallel.decode_context_parallel_size
    flags = {
        "--decode-context-parallel-size with vllm-ascend": (
            dcp_size > 1 and config.device_config.device_type == "npu"
        ),
        "a --decode-context-parallel-size above the number of ranks that share a KV head": (
            dcp_size > 1
            and not model.use_mla
            and dcp_size * model.get_total_num_kv_heads() > parallel.tensor_parallel_size
        ),
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "hisparse_config in --attention-config": config.attention_config.hisparse_config,
        "enable_kv_checksum, since it checks the KV itself": getattr(  # from 0.36 on
            config.kv_transfer_config, "enable_kv_checksum", False
        ),
        "enable_kv_nz in --additional-config": ascend.additional(config).get("enable_kv_nz"),
    }
    for flag, is_set in flags.items():
        if is_set:
            raise ValueError(_UNSUPPORTED.format(flag))
    if config.cache_config.kv_offloading_size is not None:  # which would replace the connector
        raise ValueError(
            "kvxferd: drop --kv-offloading-size, and list OffloadingConnector beside "
            "KvxferdConnector in a MultiConnector"
        )
    ascend.check(config)


def refuse_scheduler(scheduler: object) -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    if not isinstance(scheduler, Scheduler):
        raise ValueError(_OTHER_SCHEDULER)


def refuse_foreseen(config: VllmConfig, options: Options) -> None:
    """For the whole server's config. Each engine checks these again, against its own cache."""
    model, parallel = config.model_config, config.parallel_config
    scheduler = config.scheduler_config
    if scheduler.scheduler_cls is not None:
        from vllm.v1.core.sched.scheduler import Scheduler  # slow, and seldom needed here

        if not issubclass(scheduler.get_scheduler_cls(), Scheduler):
            raise ValueError(_OTHER_SCHEDULER)
    has_state = model.is_hybrid or model.is_attention_free
    if options.prefix_pool and (
        config.num_reprefillable_tokens
        or (has_state and not config.cache_config.enable_prefix_caching)
    ):
        raise ValueError(NO_POOL)
    if options.bootstrap and parallel.data_parallel_size > 1 and not parallel.data_parallel_rank:
        if model.is_moe:
            spans = parallel.data_parallel_size > parallel.data_parallel_size_local
            if spans and not (parallel.local_engines_only or options.sources):
                raise ValueError(NO_SOURCES)
        elif not (parallel.data_parallel_external_lb or options.bootstrap_ranks):
            raise ValueError(NO_BOOTSTRAP_RANKS)
