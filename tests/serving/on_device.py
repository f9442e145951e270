"""Engines on the test device, for what vLLM cannot run on a CPU.

The scheduler, the cache managers, the slot mapping and the model runner's calls to the connector
are vLLM's. In place of a model, a token's KV is a hash of the tokens that it would depend on. Each
step first checks all the KV that attention would read.
"""

import contextlib
import copy
import inspect
import itertools
import time
import types
import zlib

import numpy as np
import pytest
import torch
from support.waiting import WAIT_SECONDS, eventually
from vllm import EngineArgs, SamplingParams, distributed
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms.cpu import CpuPlatform
from vllm.plugins import load_general_plugins
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import kv_connector as runner_calls

from kvxferd.engines.vllm import KvxferdConnector
from serving.processes import connector
from serving.slot_mapping import slots_of

BLOCKS, TOKEN = 96, 7  # every token that it generates or drafts
_WIDTH = 4  # of one head's KV, in int32s
_ids = itertools.count()


def group_of(names, manager=managers.FullAttentionManager, block_size=16, packed=False, **params):
    """Of layers with one KV head. With `packed`, the connector cannot cut their blocks."""
    sharded = params.pop("dcp_sharded", manager is managers.FullAttentionManager)
    spec = kv.AttentionSpec(
        block_size=block_size,
        num_kv_heads=1,
        head_size=_WIDTH,
        dtype=torch.float16,
        max_tp_shards=1,
        dcp_sharded=sharded,
        state_content_bytes=4 * _WIDTH if packed else None,
    )
    return kv.KVCacheGroup.from_layers(dict.fromkeys(names, manager.layer_config(spec, **params)))


def engine_config(model, **flags):
    """As for a device: the CPU's model runner takes neither a drafter nor DCP."""
    load_general_plugins()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuPlatform, "uses_standalone_cpu_model_runner", classmethod(lambda _: False))
        arguments = EngineArgs(model, skip_tokenizer_init=True, enforce_eager=True, **flags)
        return arguments.create_engine_config()


def is_draft(name):
    return "mtp" in name


class BareWorker:
    """Has a `connector`, to which a test gives the scheduler's calls itself."""

    def received(self):
        def results():
            found = self.connector.get_transfer_results(set())
            return found.finished_recving and found

        return not eventually(results).failed_recving

    def close(self):
        self.connector.shutdown()


class _Worker:
    def __init__(self, device, config, groups, rank):
        self.rank, self._device, self._parallel = rank, device, config.parallel_config
        self._places = {n: (i, g) for i, g in enumerate(groups) for n in g.layer_names}
        self._memory, tensors = {}, {}
        for name, (_, group) in self._places.items():
            shape = BLOCKS, 1, group.block_size, 2 * _WIDTH
            self._memory[name] = device.allocate(2 * int(np.prod(shape)))
            device.write(self._memory[name], 0, b"\x55" * self._memory[name].size)
            strides = torch.empty(shape).stride()
            tensors[name] = device.view(self._memory[name], 0, shape, strides, "float16")
        own = kv.KVCacheConfig(BLOCKS, [], groups)
        self.connector = KvxferdConnector(config, KVConnectorRole.WORKER, own)
        given = {"vllm_config": config, "kv_cache_config": own, "kv_caches_dict": tensors}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner_calls, "get_kv_transfer_group", lambda: self.connector)
            patch.setattr(distributed, "get_tensor_model_parallel_rank", lambda: rank)
            taken = inspect.signature(runner_calls.ActiveKVConnector).parameters
            self.calls = runner_calls.ActiveKVConnector(*map(given.get, taken))
        self.calls._polls = False  # which needs a thread of vLLM's worker

    def check(self, request, tables, begin):
        for name, (_, group) in self._places.items():
            reach, end = group.sliding_window_reach, begin
            reader = begin  # the first position that attends in this step
            if group.manager_cls is managers.DFlashSlidingWindowManager:
                reader = max(begin, request.num_prompt_tokens)
            positions = range(max(0, reader - reach) if reach else 0, end)
            if chunk := getattr(group.manager_config.params, "attention_chunk_size", None):
                positions = range(begin // chunk * chunk, end)
            held = np.frombuffer(self._device.read(self._memory[name]), np.uint32)[::_WIDTH]
            for position, slot in self._slots(name, tables, positions):
                expected = _kv_of(name, request.all_token_ids, position)
                assert held[slot] == expected, f"rank {self.rank}, {name}, token {position}"

    def forward(self, rows, hooks):
        for name in itertools.filterfalse(is_draft, self._places):
            self._attend(name, rows, hooks)

    def draft(self, rows, hooks, times):
        """The first pass writes the step's own tokens, and each later one a draft behind them."""
        for name in filter(is_draft, self._places):
            self._attend(name, rows, hooks)
            for ahead in range(times - 1):
                self._attend(
                    name, [([], tables, [own.stop + ahead]) for _, tables, own in rows], hooks
                )

    def _attend(self, name, rows, hooks):
        for tokens, tables, positions in rows:
            for position, slot in self._slots(name, tables, positions):
                if slot >= self._places[name][1].block_size:  # vLLM's writers skip its null block
                    data = np.full(_WIDTH, _kv_of(name, tokens, position), np.uint32)
                    self._device.write(self._memory[name], int(slot) * data.nbytes, data.tobytes())
        if hooks and self.connector.has_connector_metadata():
            self.connector.wait_for_layer_load(name)
            self.connector.save_kv_layer(name, None, None)

    def _slots(self, name, tables, positions):
        number, group = self._places[name]
        slots = slots_of(positions, [*tables[number], 0], group, self._parallel, self.rank)
        return [pair for pair in zip(positions, slots, strict=True) if pair[1] >= 0]


def _kv_of(name, tokens, position):
    """As with EAGLE, a drafter's KV also depends on the next token."""
    seen = tokens[: position + 1 + (is_draft(name) and "dflash" not in name)]
    return zlib.crc32(f"{name} {seen}".encode())


class Engine:
    hooks = True  # or else each step is a replayed graph, in which no Python runs
    before_drafts = staticmethod(lambda: None)

    def __init__(self, device, config, daemon, groups, options=(), **parallel):
        self.config = config = copy.deepcopy(config)
        self._device, self.address = device, daemon.address
        config.kv_transfer_config = KVTransferConfig(
            **connector("kv_both", daemon, **dict(options))
        )
        vars(config.parallel_config).update(parallel)
        config.parallel_config.world_size = ranks = config.parallel_config.tensor_parallel_size
        names = [name for group in groups for name in group.layer_names]
        backend = AttentionBackendEnum.TRITON_ATTN.get_class()
        config.compilation_config.static_forward_context = {
            name: types.SimpleNamespace(
                get_attn_backend=lambda: backend, is_draft_layer=is_draft(name)
            )
            for name in names
        }
        self.workers = [_Worker(device, config, groups, rank) for rank in range(ranks)]
        self._outputs = KVOutputAggregator(ranks)
        self._start_scheduler(kv.KVCacheConfig(BLOCKS, [], groups))
        self.computed = {}  # by request, the prompt tokens that it has computed here

    def _start_scheduler(self, caches):
        config = self.config
        config.cache_config.num_gpu_blocks = BLOCKS
        config.cache_config.block_size = min(g.block_size for g in caches.kv_cache_groups)
        size, caches.hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(caches, config)
        caches.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            caches, config, size, caches.hash_block_size
        )
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            caches.hash_block_size, sha256, config.num_hash_lookahead_tokens
        )
        self._core = core = EngineCore.__new__(EngineCore)
        core.scheduler = self.scheduler = Scheduler(
            config, caches, StructuredOutputManager(config), size, caches.hash_block_size
        )
        handshakes = [{(0, w.rank): w.connector.get_handshake_metadata()} for w in self.workers]
        core.model_executor = types.SimpleNamespace(
            get_kv_connector_handshake_metadata=lambda: handshakes
        )
        core._set_kv_connector_handshake_metadata()

    def add(self, prompt, new, params=None):
        extra = params and {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=new, ignore_eos=True, extra_args=extra)
        request = Request(f"r{next(_ids)}", list(prompt), sampling, None, block_hasher=self._hasher)
        self.computed[request.request_id] = 0
        self.scheduler.add_request(request)
        return request

    def step(self, during=contextlib.nullcontext):
        """`during` surrounds the time in which the workers queue the step on the device."""
        scheduler, drafts = self.scheduler, self.config.num_speculative_tokens
        self._device.synchronize()
        scheduled = scheduler.schedule()
        rows, sampled = [], []
        for id, count in scheduled.num_scheduled_tokens.items():
            request, tables = scheduler.requests[id], scheduler.kv_cache_manager.get_block_ids(id)
            begin, end = request.num_computed_tokens - count, request.num_computed_tokens
            for worker in self.workers:
                worker.check(request, tables, begin)
            self.computed[id] += max(0, min(end, request.num_prompt_tokens) - begin)
            sampled.append([TOKEN] * (end + 1 - request.num_tokens))
            rows.append(([*request.all_token_ids, *sampled[-1]], tables, range(begin, end)))
        ids = list(scheduled.num_scheduled_tokens)
        with during():
            outputs = [self._run(worker, scheduled, rows, drafts) for worker in self.workers]
        merged = self._outputs.aggregate([_output(ids, sampled, each) for each in outputs])
        scheduler.update_from_output(scheduled, merged)
        if drafts:
            scheduler.update_draft_token_ids(DraftTokenIds(ids, [[TOKEN] * drafts for _ in ids]))

    def _run(self, worker, scheduled, rows, drafts):
        """In the order of vLLM's model runner."""
        worker.calls.pre_forward(scheduled)
        worker.forward(rows, self.hooks)
        worker.calls.finish_forward()
        drafting = bool(drafts and rows)
        output = worker.calls.post_forward(scheduled.finished_req_ids, defer_finalize=drafting)
        if drafting:
            self.before_drafts()
            worker.draft(rows, self.hooks, drafts)
            worker.calls.finalize_step()
        return output

    def used_blocks(self):
        return BLOCKS - 1 - self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def close(self):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.connector.shutdown()


def _output(ids, sampled, transfers):
    fields = {"req_ids": ids, "sampled_token_ids": sampled, "kv_connector_output": transfers}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {id: index for index, id in enumerate(ids)}
    return ModelRunnerOutput(**fields)


def ask(prefill, decode, prompt, new=4):
    """Returns decode's request."""
    id = f"t{next(_ids)}"
    prefill.add(prompt, 1, {"do_remote_decode": True, "transfer_id": id})
    source = f"kvxferd1@{prefill.address}"
    params = {"do_remote_prefill": True, "transfer_id": id, "remote_engine_id": source}
    return decode.add(prompt, new, params)


def run(*engines):
    """Until none has work or holds a block."""
    deadline = time.monotonic() + WAIT_SECONDS
    while busy := [engine for engine in engines if engine.scheduler.has_requests()]:
        assert time.monotonic() < deadline, "the engines are stuck"
        for engine in busy:
            engine.step()
    assert [engine.used_blocks() for engine in engines] == [0] * len(engines)
