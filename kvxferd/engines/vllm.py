"""The KV connector that `vllm serve --kv-transfer-config` loads; see docs/vllm.md.

vLLM makes one in its scheduler and one in each worker. Only the class's name and its options are
public: its methods are vLLM's contract, and change with that.
"""

import contextlib
from typing import Any

# First, since the package checks vLLM's release.
from kvxferd.engines._vllm import children, internals, metadata, refusals, stats

# isort: split

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

import kvxferd
from kvxferd.engines._vllm.cache_order import preferred_layout
from kvxferd.engines._vllm.forward import Layers
from kvxferd.engines._vllm.scheduler import ConnectorScheduler
from kvxferd.engines._vllm.settings import Settings, prepare
from kvxferd.engines._vllm.worker import ConnectorWorker

__all__ = ["KvxferdConnector"]


class KvxferdConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    _scheduler: ConnectorScheduler
    _worker: ConnectorWorker

    def __init__(self, vllm_config: Any, role: base.KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings(vllm_config, kv_cache_config)
        self._drafts = vllm_config.speculative_config is not None
        self._step: kvxferd.Step | None = None  # while the layers' hooks count
        self._layers: Layers = {}
        self._unwritten: tuple[int, bool] | None = None  # between its hooks, until it is signalled

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """vLLM sleeps once no transfer has blocks, and keeps the tensors at their addresses."""
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return preferred_layout(vllm_config)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> stats.Stats:
        return stats.Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> stats.PromMetrics:
        return stats.PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler"):
            self._scheduler.close()
        if hasattr(self, "_worker"):
            self._worker.engine.close()

    # In the scheduler.

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # a send holds its own blocks, so a late preemption takes nothing from it

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler = ConnectorScheduler(self._settings, kv_cache_manager)
        self._engine_core = internals.watch_engine_core()

    def set_xfer_handshake_metadata_pp_aware(
        self, handshakes: dict[tuple[int, int], metadata.HandshakeMetadata]
    ) -> None:
        core, workers = self._engine_core(), handshakes.values()
        refusals.refuse_scheduler(core.scheduler)
        self._settings.agree((worker.name for worker in workers), core)
        self._scheduler.start(core.scheduler, (worker.address for worker in workers))

    def on_new_request(self, request: Request) -> None:
        self._scheduler.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        missing = self._scheduler.num_matched_tokens(request, num_computed_tokens)
        return missing, bool(missing)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(group.number for group in self._settings.groups)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        if not num_external_tokens:
            return {}
        if self._scheduler.from_peer(request):
            return {CacheHitSource.P2P: num_external_tokens}
        return self._scheduler.prefixes.sources(request, num_external_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> metadata.ConnectorMetadata:
        return self._scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.update_connector_output(connector_output)

    def request_finished(
        self, request: Request, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.request_finished(request)

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_pending_push_work()

    def reset_cache(self) -> bool:
        self._scheduler.prefixes.reset()
        return True

    # In a worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker = ConnectorWorker(self._settings, kv_caches, children.is_child(self))
        self._layers = self._worker.layers

    def get_handshake_metadata(self) -> metadata.HandshakeMetadata:
        return metadata.HandshakeMetadata(self._worker.engine.address, self._settings.name)

    def bind_connector_metadata(self, connector_metadata: metadata.ConnectorMetadata) -> None:
        self._connector_metadata = connector_metadata
        self._step, self._unwritten = self._worker.begin(connector_metadata), None

    def has_connector_metadata(self) -> bool:
        """Each layer asks, and leaves out its hooks if not."""
        return self._step is not None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """This may come after the forward pass, so loads have started with the binding."""

    # A layer's work leaves the processor's caches cold, so these three call the step themselves.

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No request runs before its load is whole, so there is nothing to wait for."""
        self._unwritten = None
        if self._step is not None and (layer := self._layers.get(layer_name)) is not None:
            self._step.attention_start(layer[0], written=layer[1])
            if not layer[1]:
                self._unwritten = layer

    def on_kv_cache_written(self, layer_name: str = "") -> None:
        """vllm-ascend's hook. Some backends give no name, and mean the layer that they are in."""
        layer = self._layers.get(layer_name) if layer_name else self._unwritten
        if self._step is not None and layer is not None:
            self._step.layer_written(layer[0])
            if layer is self._unwritten:
                self._unwritten = None

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        if self._step is not None and (layer := self._layers.get(layer_name)) is not None:
            self._step.attention_end(layer[0], written=layer is self._unwritten)
        self._unwritten = None

    def finish_forward(self) -> None:
        """A drafter runs after this, several times. Its layers count when the step ends."""
        self._step = None
        if not self._drafts:
            self._worker.end()

    def wait_for_save(self) -> None:
        self._step = None
        self._worker.end()

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        return self._worker.results()

    def build_connector_worker_meta(self) -> metadata.WorkerMetadata | None:
        report, self._worker.report = self._worker.report, None
        return report

    def get_kv_connector_stats(self) -> stats.Stats | None:
        if self.role is base.KVConnectorRole.SCHEDULER:
            return None
        taken, self._worker.stats = self._worker.stats, None
        return taken


def _prepare_if_chosen(config: VllmConfig) -> None:
    if (own := children.config_for(KvxferdConnector, config)) is not None:
        prepare(config, own)


internals.on_config(_prepare_if_chosen)
# A MultiConnector finds the class of each child's statistics by its name.
with contextlib.suppress(ValueError):  # the user has registered it already
    KVConnectorFactory.register_connector(KvxferdConnector.__name__, __name__, "KvxferdConnector")
