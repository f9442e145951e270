"""What the connector makes of vLLM's own configuration."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.kv_cache_interface import KVCacheConfig

import kvxferd
from kvxferd.engines._vllm import ascend
from kvxferd.engines._vllm.callers import calling
from kvxferd.engines._vllm.options import parse_options


class Group(NamedTuple):
    """One of vLLM's cache groups."""

    number: int
    block_size: int
    window: int | None
    state: bool

    @property
    def name(self) -> str:
        return f"group {self.number}"


class Settings:
    """Raises ValueError, with what to change, for what the connector cannot serve."""

    def __init__(self, config: VllmConfig, caches: KVCacheConfig) -> None:
        self.config, self.caches = config, caches
        self.options = parse_options(config.kv_transfer_config.kv_connector_extra_config)
        _refuse_unsupported(config)
        ascend.check(config)
        self.groups = [_group(n, caches.kv_cache_groups[n]) for n in caches.transfer_group_ids]
        if not self.groups:
            raise ValueError("kvxferd: this model has no KV cache; drop --kv-transfer-config")
        # Decode computes the prompt's last token itself, for its logits. A drafter may need more.
        self.tokens_left_to_decode: int = max(1, config.num_reprefillable_tokens)
        # A state, a replayed window and a drafter's KV are right only where prefill stopped.
        self.has_state = any(group.state for group in self.groups)
        self.stops_short: bool = (
            self.has_state
            or any(group.prefix_replay_tokens for group in caches.transfer_groups)
            or config.num_reprefillable_tokens > 0
        )
        self.can_prefill = not ascend.drops_prefill_weights(config)
        self.uses_pool = self._uses_pool()
        self.bootstrap_ranks = self._bootstrap_ranks()

    def connect(self, tp: int | None) -> kvxferd.Engine:
        """As that TP rank, or else as the scheduler."""
        parallel = self.config.parallel_config
        dp_size, rank = parallel.data_parallel_size, None
        if tp is not None:
            tp_size, dp = parallel.tensor_parallel_size, parallel.data_parallel_rank
            rank = kvxferd.Rank(tp=tp, tp_size=tp_size, dp=dp, dp_size=dp_size)
        name = self.config.kv_transfer_config.engine_id
        return kvxferd.connect(
            self.options.socket,
            model=self.options.model or _model_name(self.config.model_config),
            rank=rank,
            name=_without_dp_rank(name) if dp_size > 1 else name,
        )

    def _uses_pool(self) -> bool:
        (first, *others), wanted = self.groups, self.options.prefix_pool
        possible = not (others or first.window or self.stops_short)
        if wanted and not possible:
            raise ValueError(
                "kvxferd: the prefix pool takes one cache group, without a window, a state or "
                'several draft modules; drop "prefix_pool" from kv_connector_extra_config'
            )
        if wanted is None:
            return possible and bool(self.config.cache_config.enable_prefix_caching)
        return wanted

    def _bootstrap_ranks(self) -> range:
        """The DP ranks behind this server, if this engine is the one that tells routers of them."""
        parallel, options = self.config.parallel_config, self.options
        first, local = parallel.data_parallel_index, parallel.local_engines_only
        if options.bootstrap is None or (parallel.data_parallel_rank_local if local else first):
            return range(0)
        count = parallel.data_parallel_size_local if local else parallel.data_parallel_size
        name = self.config.kv_transfer_config.engine_id
        # vLLM tells the DP ranks of a dense model nothing of each other.
        unknown = parallel.data_parallel_size == 1 and name != _without_dp_rank(name)
        if unknown and not parallel.data_parallel_external_lb and not options.bootstrap_ranks:
            raise ValueError(
                'kvxferd: add "bootstrap_ranks" to kv_connector_extra_config, with the number of '
                "DP ranks behind this server"
            )
        if count > parallel.data_parallel_size_local and not options.sources:
            raise ValueError(
                'kvxferd: the DP ranks span nodes; list their daemons under "sources" in '
                "kv_connector_extra_config"
            )
        return range(first, first + (options.bootstrap_ranks or count))


def _model_name(model: Any) -> str:
    """With the overrides, since one such as another RoPE gives the same weights other KV."""
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    text = json.dumps(model.hf_overrides, sort_keys=True, default=lambda _: "a function")
    overrides = model.hf_overrides and hashlib.sha256(text.encode()).hexdigest()[:16]
    return "@".join(filter(None, (model.model, revision, model.quantization, overrides)))


def _without_dp_rank(engine_id: str) -> str:
    return re.sub(r"(_dp\d+)+$", "", engine_id)


def _refuse_unsupported(config: VllmConfig) -> None:
    parallel = config.parallel_config
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    flags = {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        # Another's load may land, or turn out to have failed, after we have sent those blocks.
        "MultiConnector": calling(MultiConnector) is not None,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "enable_kv_nz in --additional-config": additional.get("enable_kv_nz"),
    }
    for flag, is_set in flags.items():
        if is_set:
            raise ValueError(f"kvxferd: the connector does not support {flag}; drop it")


def _group(number: int, group: Any) -> Group:
    """By the manager's exact class, since a subclass may free or reuse blocks by other rules."""
    kind = group.manager_cls.__name__
    if kind not in ("FullAttentionManager", "SlidingWindowManager", "MambaManager"):
        raise ValueError(
            f"kvxferd: the connector cannot move the cache of {group.layer_names[0]}, whose blocks "
            f"a {kind} keeps; try --disable-hybrid-kv-cache-manager"
        )
    window = max(1, group.sliding_window_reach) if kind == "SlidingWindowManager" else None
    return Group(number, group.block_size, window, kind == "MambaManager")
