"""What the connector makes of vLLM's own configuration."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

import kvxferd
from kvxferd.engines._naming.names import as_settings
from kvxferd.engines._vllm import ascend, refusals
from kvxferd.engines._vllm.media import Media
from kvxferd.engines._vllm.naming import ModelName, Naming
from kvxferd.engines._vllm.options import parse_options
from kvxferd.engines._vllm.weight_updates import WeightUpdates

log = init_logger("vllm.kvxferd")

# The first three keep every block of a prompt.
MOVED_MANAGERS = {
    *("FullAttentionManager", "RSWAManager", "SinkFullAttentionManager"),
    *("SlidingWindowManager", "DFlashSlidingWindowManager", "MambaManager"),
    *("CircularBufferManager", "ChunkedLocalAttentionManager"),
}
# What these keep is not all that a longer prompt needs.
_NEVER_POOLED = {"CircularBufferManager", "DFlashSlidingWindowManager"}
_HISPARSE = "Device", "Host", "Hot", "Resident", "Source"
REFUSED_MANAGERS = {
    "CrossAttentionManager": "vLLM takes no connector for this model, so drop --kv-transfer-config",
    **{
        f"HiSparse{kind}Manager": "drop hisparse_config from --attention-config"
        for kind in _HISPARSE
    },
}


def prepare(engine: VllmConfig, config: VllmConfig) -> None:
    """Refuses what it can, and begins to name the model, while vLLM builds an engine's config.
    The connector's own `config` differs from that in a MultiConnector."""
    if config.model_config is not None and not Naming.has_begun(config):
        refusals.refuse_unsupported(engine)
        options = parse_options(config.kv_transfer_config.kv_connector_extra_config)
        refusals.refuse_foreseen(config, options)
        Naming.begin(config, options.model)


class Group(NamedTuple):
    """One of vLLM's cache groups."""

    number: int
    block_size: int  # the tokens of one entry of its table, over all DCP ranks
    window: int | None
    state: bool  # a request has one block that counts, which is right only where prefill stopped
    circular: bool  # that state is a circular buffer of its last tokens
    prefix_cached: bool  # or else a local prefix hit has nothing in this group
    dcp_size: int = 1
    chunked: bool = False  # its window starts at the last multiple of that size

    def first_token(self, tokens: int) -> int:
        """The first that it keeps of so many."""
        if self.window is None:
            return 0
        return max(0, tokens - (tokens % self.window if self.chunked else self.window))

    @property
    def name(self) -> str:
        return f"group {self.number}"


class Settings:
    """Raises ValueError, with what to change, for what the connector cannot serve."""

    def __init__(self, config: VllmConfig, caches: KVCacheConfig) -> None:
        self.config, self.caches = config, caches
        refusals.refuse_unsupported(config)
        self.options = parse_options(config.kv_transfer_config.kv_connector_extra_config)
        parallel = config.parallel_config
        self.groups = [
            _group(number, caches.kv_cache_groups[number], parallel.decode_context_parallel_size)
            for number in caches.transfer_group_ids
        ]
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
        last = self.options.draft_layers_last
        self.draft_layers_last: bool = parallel.pipeline_parallel_size > 1 if last is None else last
        self.can_prefill = not ascend.drops_prefill_weights(config)
        self._kinds = {caches.kv_cache_groups[g.number].manager_cls.__name__ for g in self.groups}
        self.uses_pool = self._uses_pool()
        # That manager attends to an answer otherwise than to the same tokens in a prompt.
        self.saves_answers = self.options.save_answers and "RSWAManager" not in self._kinds
        paged = [group for group in self.groups if not group.state] or self.groups
        self.key_tokens = math.lcm(*(group.block_size for group in paged))  # in the prefix pool
        self.bootstrap_ranks = self._bootstrap_ranks()
        self.name: ModelName | None = None  # a worker finds it, and tells the scheduler
        self.updates, self.media = WeightUpdates(config), Media()

    def agree(self, names: Iterable[ModelName], engine_core: Any) -> None:
        """In the scheduler, with each worker's name for the model."""
        name, *others = set(names)
        if others:
            raise ValueError(
                f"kvxferd: the workers have loaded different weights, {name.model} and "
                f"{others[0].model}; give every node the same files"
            )
        if self.name is not None:  # vLLM repeats the handshake after restoring a checkpoint
            return
        self.name = name
        self.updates.follow(engine_core, name.weights)
        log.info("kvxferd calls this model %s", name.model)
        if not name.is_certain:
            self.uses_pool = False
            log.warning(
                "kvxferd cannot read these weights, so it names them by their address and leaves "
                'the prefix pool alone. Set "model" in kv_connector_extra_config to a name that '
                "changes with them"
            )

    def connect(self, rank: kvxferd.Rank | None) -> kvxferd.Engine:
        """As that rank, or else as the scheduler."""
        dp_size = self.config.parallel_config.data_parallel_size
        if self.name is None:
            self.name = Naming.of(self.config, self.options.model).finish_in_worker(self.config)
        name = self.config.kv_transfer_config.engine_id
        return kvxferd.connect(
            self.options.socket,
            model=self.name.model,
            former_model=self.name.former,
            settings=None if rank is None else self._described(),
            announces=rank is not None,
            wait_seconds=self.options.daemon_wait_seconds,
            rank=rank,
            name=_without_dp_rank(name) if dp_size > 1 else name,
        )

    def _described(self) -> dict[str, str]:
        """What the model's name and the layout come from, in vLLM's words."""
        config = self.config
        found = dict(Naming.of(config, self.options.model).parts)
        found["--block-size"] = config.cache_config.block_size
        layers = config.compilation_config.static_forward_context.values()
        backends = {s.get_attn_backend() for s in layers if hasattr(s, "get_attn_backend")}
        found["--attention-backend"] = ", ".join(sorted(b.get_name() for b in backends))
        found["the number of cache groups (--disable-hybrid-kv-cache-manager)"] = len(self.groups)
        if self.has_state:
            found['"reshard_state" in kv_connector_extra_config'] = self.options.reshard_state
            found["--tensor-parallel-size"] = config.parallel_config.tensor_parallel_size
        if config.speculative_config is not None:
            found['"draft_layers_last" in kv_connector_extra_config'] = self.draft_layers_last
        if by_role := ascend.kv_by_role(config):
            found[f"the KV's dtype, which with {by_role[0]} follows kv_role,"] = by_role[1]
        return as_settings(found)

    def _uses_pool(self) -> bool:
        config, wanted = self.config, self.options.prefix_pool
        possible = (
            not (config.num_reprefillable_tokens or self._kinds & _NEVER_POOLED)
            and not any(group.prefix_replay_tokens for group in self.caches.transfer_groups)
            and all(group.prefix_cached or not group.window for group in self.groups)
            # Only then does vLLM keep the state at a block's end.
            and (config.cache_config.enable_prefix_caching or not self.has_state)
        )
        if wanted and not possible:
            raise ValueError(refusals.NO_POOL)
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
            raise ValueError(refusals.NO_BOOTSTRAP_RANKS)
        if count > parallel.data_parallel_size_local and not options.sources:
            raise ValueError(refusals.NO_SOURCES)
        return range(first, first + (options.bootstrap_ranks or count))


def _without_dp_rank(engine_id: str) -> str:
    return re.sub(r"(_dp\d+)+$", "", engine_id)


def _group(number: int, group: Any, dcp_size: int) -> Group:
    """By the manager's exact class, since a subclass may free or reuse blocks by other rules."""
    kind = group.manager_cls.__name__
    if kind not in MOVED_MANAGERS:
        advice = REFUSED_MANAGERS.get(kind, "upgrade kvxferd, or drop --kv-transfer-config")
        raise ValueError(
            f"kvxferd: the connector cannot move a cache whose blocks a {kind} keeps; {advice}"
        )
    window, chunked = None, kind == "ChunkedLocalAttentionManager"
    if chunked:
        window = group.manager_config.params.attention_chunk_size
    elif kind == "SlidingWindowManager":
        window = max(1, group.sliding_window_reach)
    elif kind == "DFlashSlidingWindowManager":
        # It reads, and a prefix hit has, only the window behind the whole prompt's last token.
        window = max(1, group.sliding_window_reach - 1)
    circular = kind == "CircularBufferManager"
    state = circular or kind == "MambaManager"
    ranks = dcp_size if group.dcp_sharded and not state else 1
    size = group.block_size * ranks
    return Group(number, size, window, state, circular, group.prefix_cacheable, ranks, chunked)
