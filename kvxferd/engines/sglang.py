"""The daemon's prefix pool under SGLang's radix cache. See docs/sglang.md.

The transfer back end needs no import: installing kvxferd registers it.
"""

import bisect
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

import kvxferd
from kvxferd.engines._sglang.worker import Worker

__all__ = ["KvxferdLinker"]

_KEYS_MAX = 1 << 18  # in one call of the client
_GROUPS = {PoolName.KV: "full", PoolName.SWA: "window", PoolName.MAMBA: "state"}
_OF_NO_LAYER = 1 << 16  # SGLang gives a greater layer id to state that the whole model shares


class KvxferdLinker(UnifiedCacheLinker):
    """SGLang makes one in each rank, and gives every rank the same calls."""

    supported_load_modes = ("layer_wise",)
    # By these, SGLang waits for the last layer before it replays a whole graph.
    consumer_index, num_layers = -1, 0

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: set[Any],
        extra_config: dict[str, Any],
        forward_stream: Any = None,
    ) -> None:
        if extra_config:
            raise ValueError(
                "kvxferd takes its options from KVXFERD_SGLANG: drop linker_extra_config"
            )
        self.forward_stream, self.layer_done_counter = forward_stream, self
        pool = params.token_to_kv_pool_allocator.get_kvcache()
        self.pools = {PoolName.KV: pool}
        for component in components:
            if name := {"SWA": PoolName.SWA, "MAMBA": PoolName.MAMBA}.get(component.name):
                self.pools[name] = pool
        self._first_id, self._window = pool.start_layer, params.sliding_window_size
        self._worker, self._ranks = Worker.current(), params.attn_tp_cache_group
        self._queued: dict[str, kvxferd.Transfer] = {}  # loads of the batch that is being built
        self._loads: list[kvxferd.Transfer] = []  # of the batch that runs
        self._layers_waited_for = 0  # of those loads
        self._saves: deque[kvxferd.Transfer] = deque()
        self._worker.when_attached(self._attach)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        """With a window or a state, a prefix of a hit need not be a hit."""
        hit = self._worker.engine.lookup(self._keys(transfers[0]))
        return list(range(1 if len(transfers) == 1 else max(hit, 1), hit + 1))

    def load(self, rid: str, transfers: list[Any]) -> bool:
        """SGLang aborts a request whose load fails later, but computes one that is refused here.
        Once its first layer has come, a load's blocks can no longer be evicted."""
        load = self._open(self._worker.engine.load, transfers)
        begun = torch.tensor(_has_come(load, 0), dtype=torch.int)
        if self._worker.rank.tp_size > 1:
            torch.distributed.all_reduce(begun, torch.distributed.ReduceOp.MIN, self._ranks)
        if begun:
            self._queued[rid] = load
        else:
            _fence(load)
        return bool(begun)

    def cancel_queued_load(self, rid: str) -> bool:
        if load := self._queued.pop(rid, None):
            _fence(load)
        return load is not None

    def start_layer_wise_loading(self) -> int:
        """One batch loads at a time, since SGLang finishes its loads before it builds the next."""
        self._loads += self._queued.values()
        self._queued.clear()
        self._layers_waited_for = 0
        return 0 if self._loads else -1

    def set_consumer(self, index: int) -> None:
        self.consumer_index = index

    def wait_until(self, layer: int) -> None:
        """SGLang calls it before it reads a layer, and takes the earlier ones to have come too.
        A draft model's layers have no such call."""
        if not self._loads:
            return
        end = bisect.bisect(self._layer_ids, layer)
        for load in self._loads:
            if layer >= self._whole_from:
                load.wait()
            else:
                for number in range(self._layers_waited_for, end):
                    _has_come(load, number)
        self._layers_waited_for = max(self._layers_waited_for, end)

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        loads, self._loads = self._loads, []
        return all(list(map(self._succeeds, loads)))

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        self._saves.append(self._open(self._worker.engine.save, transfers))
        return True

    def num_completed_offloads(self) -> int:
        return next((n for n, save in enumerate(self._saves) if not save.done()), len(self._saves))

    def pop_completed_offload(self) -> bool:
        return self._succeeds(self._saves.popleft())

    def reset(self) -> None:
        for transfer in (*self._queued.values(), *self._loads, *self._saves):
            _fence(transfer)
        self._queued, self._loads, self._saves = {}, [], deque()

    def close(self) -> None:
        self.reset()

    def _attach(self) -> None:
        worker = self._worker
        if not worker.engine.has_prefix_pool:
            raise ValueError("kvxferd's linker needs a daemon with a pool: set pool.host_bytes")
        if problem := self._problem():
            advice = "start without --enable-unified-cache-external-linker"
            raise ValueError(f"kvxferd's linker cannot serve {problem}: {advice}")
        ids = [key.layer_id - self._first_id for key in worker.layers if not key.draft]
        self._layer_ids, self.num_layers = ids, 1 + max(id for id in ids if id < _OF_NO_LAYER)
        self._whole_from = ids[-1] if ids[-1] < _OF_NO_LAYER else 0
        worker.steps.has_gated_copies = lambda: bool(self._loads or self._saves)

    def _problem(self) -> str | None:
        worker = self._worker
        groups = {"full", *worker.layout.groups}
        if groups != {_GROUPS[name] for name in self.pools} or worker.window != self._window:
            return "a radix cache that keeps other windows or state than the model's"
        if "window" in groups and worker.args.disaggregation_mode == "decode":
            return "sliding windows on decode, which gets only a part of a window's first page"
        if "state" in groups and worker.args.enable_int8_mamba_checkpoint:
            return "--enable-int8-mamba-checkpoint"
        return None

    def _keys(self, transfer: Any) -> list[bytes]:
        if not self._worker.naming.is_certain:
            return []
        salt = self._worker.pool_salt()
        return [salt + key.encode() for key in transfer.keys[:_KEYS_MAX]]

    def _open(
        self, call: Callable[..., kvxferd.Transfer], transfers: list[Any]
    ) -> kvxferd.Transfer:
        """The first of SGLang's transfers has every page, and the others only the last ones."""
        keys, blocks = self._keys(transfers[0]), {}
        for transfer in transfers:
            size = 1 if transfer.name == PoolName.MAMBA else self._worker.page_size
            pages = (transfer.device_indices[::size] // size).tolist()
            table = [None] * (len(transfers[0].keys) - len(pages)) + pages
            if (group := _GROUPS[transfer.name]) in self._worker.layout.groups:
                blocks[group] = table[: len(keys)]
        # The forward pass that is under way may still write these pages, or read them.
        device = transfers[0].device_indices.device
        with torch.get_device_module(device).stream(self.forward_stream):
            return call(keys, blocks=blocks)

    def _succeeds(self, transfer: kvxferd.Transfer) -> bool:
        try:
            transfer.result()
        except kvxferd.TransferError:
            return False
        finally:
            self._worker.engine.finished()  # which would keep it
        return True


def _has_come(load: kvxferd.Transfer, layer: int) -> bool:
    try:
        return load.wait_layer(layer)
    except kvxferd.TransferError:
        return False


def _fence(transfer: kvxferd.Transfer) -> None:
    transfer.cancel()
    transfer.wait()
