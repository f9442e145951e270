"""Connectors that the tests' engines load by this module's name."""

import shutil
import time
from pathlib import Path

from vllm.distributed import get_world_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

from kvxferd.engines.vllm import KvxferdConnector


class OnTwoNodes(KvxferdConnector):
    """The second rank finds another daemon under the socket's name, as on a node of its own."""

    def __init__(self, vllm_config, role, kv_cache_config):
        if role is KVConnectorRole.WORKER and get_world_group().rank:
            vllm_config.kv_transfer_config.kv_connector_extra_config["socket"] += ".second"
        super().__init__(vllm_config, role, kv_cache_config)


class LateCache(ExampleConnector):
    """vLLM's file-backed cache. Like a layerwise one, it loads once the first layer waits for it.

    If the file `broken` is in its folder, the next load fails and the folder is emptied.
    """

    _context = None
    _failed = frozenset()

    def start_load_kv(self, forward_context, **_):
        self._context = forward_context

    def wait_for_layer_load(self, layer_name):
        context, self._context = self._context, None
        loads = [load for load in self._get_connector_metadata().requests if not load.is_store]
        if context is None or not loads:
            return
        time.sleep(0.2)  # in which the daemons would move whatever they were told is written
        if Path(self._storage_path, "broken").exists():
            shutil.rmtree(self._storage_path)
            slots = [slot for load in loads for slot in load.slot_mapping.tolist()]
            self._failed = {slot // self._block_size for slot in slots}
        else:
            super().start_load_kv(context)

    def get_block_ids_with_load_errors(self):
        failed, self._failed = self._failed, frozenset()
        return set(failed)
