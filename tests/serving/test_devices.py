"""The connector's workers over GPU and NPU caches, on the test device.

No engine can run there, so the test gives the scheduler's calls and runs the hooks. The tensors'
shapes and strides come from vLLM's and vllm-ascend's own code.
"""

import contextlib
import copy
import itertools
import types

import pytest
import torch
from support.waiting import eventually, settles
from vllm import EngineArgs, distributed
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import DPMetadata, create_forward_context, override_forward_context
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvxferd.engines._vllm import caches, metadata
from kvxferd.engines._vllm.handoffs import ReceivingRequest
from kvxferd.engines._vllm.settings import Group
from kvxferd.engines.vllm import KvxferdConnector
from serving import ascend
from serving.on_device import BareWorker
from serving.processes import connector
from serving.stepped import save_model

NAMES = [f"model.layers.{number}.self_attn.attn" for number in (9, 10)]
BLOCKS, BLOCK, HEADS, DIM, TOKENS = 6, 16, 2, 32, 40
SENT, RECEIVED = [4, 1, 2], [3, 5, 1]
_engine_ids = map(str, itertools.count())


def spec_of(heads=HEADS, **options):
    options = {"block_size": BLOCK, "head_size": DIM, "dtype": torch.float16, **options}
    return kv.AttentionSpec(num_kv_heads=heads, **options)


def as_on_a_gpu(layout, kernel_block=None):
    def views(raw, spec):
        strides = kv.compute_layout_strides(spec, BLOCKS, len(NAMES), KVCacheLayout[layout])
        place = kv.KVCacheTensor(len(raw), NAMES, *strides[:2])
        return kv.create_kv_cache_views(
            raw, spec, BLOCKS, KVCacheLayout[layout], place, kernel_block
        )

    return views


def as_on_an_npu(backend):
    def views(raw, spec):
        shape = backend.get_kv_cache_shape(BLOCKS, BLOCK, spec.num_kv_heads, DIM)[-4:]
        return [tuple(pair) for pair in raw.view(spec.dtype).view(len(NAMES), 2, *shape)]

    return views


class Worker(BareWorker):
    def __init__(self, rig, daemon, backend, views, spec, tp=0, engine=None, **parallel):
        self.id, self._device, self._views, self._spec = rig.id, rig.device, views, spec
        self.config = config = copy.deepcopy(rig.config)
        transfer = connector("kv_both", daemon) | {"engine_id": engine or next(_engine_ids)}
        config.kv_transfer_config = KVTransferConfig(**transfer)
        vars(config.parallel_config).update(parallel)
        layer = types.SimpleNamespace(get_attn_backend=lambda: backend)
        config.compilation_config.static_forward_context = dict.fromkeys(NAMES, layer)
        manager = kv.ManagerConfig(rig.manager, rig.manager.Params())
        group = kv.KVCacheGroup(dict.fromkeys(NAMES, spec), manager, BLOCK)
        self.connector = KvxferdConnector(
            config, KVConnectorRole.WORKER, kv.KVCacheConfig(BLOCKS, [], [group])
        )
        size = len(NAMES) * BLOCKS * spec.page_size_bytes
        self._memory = rig.device.allocate(size)
        self.write()
        raw = rig.device.view(self._memory, 0, [size], [1], "int8")
        rig.patch.setattr(distributed, "get_tensor_model_parallel_rank", lambda: tp)
        self.connector.register_kv_caches(dict(zip(NAMES, views(raw, spec), strict=True)))
        self.address = daemon.address

    def write(self):
        noise = torch.randint(64, [self._memory.size], dtype=torch.uint8)  # finite in any dtype
        self._device.write(self._memory, 0, noise.numpy())

    def read(self, layer):
        self._device.synchronize()
        raw = torch.frombuffer(bytearray(self._device.read(self._memory)), dtype=torch.int8)
        return self._views(raw, self._spec)[layer]

    @contextlib.contextmanager
    def step(self, *calls, chunks=None, dp=None):
        with override_forward_context(create_forward_context({}, self.config, dp)):
            self.connector.bind_connector_metadata(metadata.ConnectorMetadata(list(calls), chunks))
            yield self.connector
            self.connector.finish_forward()
        self.connector.wait_for_save()
        self.connector.clear_connector_metadata()

    def prefilling(self, **options):
        calls = metadata.Send(0, self.id, TOKENS, 0, None), metadata.Extend(0, {"group 0": SENT})
        return self.step(*calls, chunks=[(0, 0, TOKENS)], **options)

    def ask(self, source):
        table = {"group 0": RECEIVED}
        with self.step(
            metadata.Receive(0, "q", self.id, (source.address,), table, 0, TOKENS, None)
        ):
            pass


@pytest.fixture(scope="module")
def setting(shared_cluster):
    model = save_model(shared_cluster.folder, "plain")
    arguments = EngineArgs(model, skip_tokenizer_init=True, enforce_eager=True)
    return arguments.create_engine_config(), shared_cluster.daemon(), shared_cluster.daemon()


@pytest.fixture
def rig(setting, late_device, monkeypatch, started):
    torch.manual_seed(0)
    config, near, far = setting
    rig = types.SimpleNamespace(config=config, device=late_device, patch=monkeypatch, near=near)
    rig.id = f"r{next(_engine_ids)}"  # the daemons keep the failure of an earlier test's request
    rig.manager = managers.FullAttentionManager
    rig.prefill = lambda *given, **options: started(Worker(rig, near, *given, **options))
    rig.decode = lambda *given, **options: started(Worker(rig, far, *given, **options))
    rig.received = far.growth("bytes_total", direction="receive")
    return rig


on_a_gpu = pytest.mark.parametrize("late_device", ["cuda"], indirect=True)
on_an_npu = pytest.mark.parametrize("late_device", ["npu"], indirect=True)
PLAIN = AttentionBackendEnum.TRITON_ATTN.get_class()


def tokens_in(cache, blocks):
    """Of [blocks, heads, tokens, content]."""
    return cache[blocks].transpose(0, 1).flatten(1, 2)


@on_a_gpu
@pytest.mark.parametrize("layout", KVCacheLayout.__members__)
def test_two_tp_ranks_of_each_layout_fill_one_of_the_default_layout(rig, layout):
    options = {"engine": "two", "tensor_parallel_size": 2}
    ranks = [rig.prefill(PLAIN, as_on_a_gpu(layout), spec_of(), tp=tp, **options) for tp in (0, 1)]
    decode = rig.decode(PLAIN, as_on_a_gpu("LBNHC"), spec_of(2 * HEADS))
    before = decode.read(1)
    decode.ask(ranks[0])
    for rank in ranks:
        with rank.prefilling():
            rank.write()
    assert decode.received()
    for layer in (0, 1):
        sent = torch.cat([tokens_in(rank.read(layer), SENT) for rank in ranks])
        assert torch.equal(tokens_in(decode.read(layer), RECEIVED)[:, :TOKENS], sent[:, :TOKENS])
    after = decode.read(1)
    assert torch.equal(after[[0, 2, 4]], before[[0, 2, 4]])
    assert torch.equal(*(tokens_in(cache, RECEIVED)[:, TOKENS:] for cache in (before, after)))


@on_a_gpu
@pytest.mark.parametrize(
    ("spec", "kernel_block"),
    [
        (spec_of(state_content_bytes=72, dtype=torch.uint8), None),
        (spec_of(kv_quant_mode=kv.KVQuantMode.NVFP4, num_head_slots=4), None),
        (spec_of(), 8),
    ],
    ids=["packed", "quantised", "split"],
)
def test_other_blocks_move_whole_and_only_to_their_like(rig, spec, kernel_block):
    prefill = rig.prefill(PLAIN, as_on_a_gpu("LBNHC", kernel_block), spec)
    for layout in ("LBNHC", "LBHNC"):
        (decode := rig.decode(PLAIN, as_on_a_gpu(layout, kernel_block), spec)).ask(prefill)
        with prefill.prefilling():
            prefill.write()
        assert decode.received() == (layout == "LBNHC")
        sent, got = (side.read(1).unflatten(0, (BLOCKS, -1)) for side in (prefill, decode))
        assert torch.equal(sent[SENT], got[RECEIVED]) == (layout == "LBNHC")
        eventually(
            lambda: (
                prefill.connector.get_transfer_results(set())
                and prefill.connector.build_connector_worker_meta()
            )
        )


@on_a_gpu
def test_a_layer_leaves_when_the_device_reaches_its_attention_and_not_in_a_dummy_run(rig):
    prefill, decode = (
        make(PLAIN, as_on_a_gpu("LBNHC"), spec_of()) for make in (rig.prefill, rig.decode)
    )
    decode.ask(prefill)
    calls = metadata.Send(0, rig.id, TOKENS, 0, None), metadata.Extend(0, {"group 0": SENT})
    with prefill.step(*calls):
        pass
    prefill.connector.wait_for_layer_load(NAMES[0])
    prefill.connector.save_kv_layer(NAMES[0], None, None)
    prefill.connector.finish_forward()
    with prefill.step(chunks=[(0, 0, TOKENS)]) as hooks:
        with rig.device.stalled():
            prefill.write()
            hooks.wait_for_layer_load(NAMES[0])
            settles(rig.received, 0)
        settles(rig.received, TOKENS * HEADS * DIM * 4)
    assert decode.received()
    assert torch.equal(prefill.read(0)[SENT[0]], decode.read(0)[RECEIVED[0]])


@on_a_gpu
def test_a_step_that_the_client_refuses_fails_its_sends_and_not_the_worker(rig):
    prefill, decode = (
        make(PLAIN, as_on_a_gpu("LBNHC"), spec_of()) for make in (rig.prefill, rig.decode)
    )
    decode.ask(prefill)
    with prefill.step(metadata.Send(0, rig.id, TOKENS, 0, None), chunks=[(0, -1, TOKENS)]):
        pass
    assert not decode.received()


@on_a_gpu
def test_dp_metadata_gives_the_daemon_every_ranks_tokens(rig):
    options = {"engine": "experts", "data_parallel_size": 2}
    first, _ = (
        rig.prefill(PLAIN, as_on_a_gpu("LBNHC"), spec_of(), data_parallel_rank=dp, **options)
        for dp in (0, 1)
    )
    with first.prefilling(dp=DPMetadata(torch.tensor([TOKENS, 700], dtype=torch.int32))):
        rig.near.await_metric("dp_tokens", 700, dp="1")


@on_an_npu
@pytest.mark.parametrize(
    ("kind", "order", "named"),
    [("GQA", "NHD", False), ("GQA", "HND", False), ("MLA", "NHD", True), ("SFA", "NHD", True)],
)
def test_vllm_ascends_tuples_leave_at_its_own_hook(rig, kind, order, named):
    rig.patch.setattr(ascend.envs, "VLLM_KV_CACHE_LAYOUT", order, raising=False)
    backend, heads = ascend.backend(kind), HEADS if kind == "GQA" else 1
    prefill, decode = (
        make(backend, as_on_an_npu(backend), spec_of(heads)) for make in (rig.prefill, rig.decode)
    )
    first, written, last = ascend.hooks(prefill.connector)
    written()  # a dummy run calls this one too
    decode.ask(prefill)
    with prefill.prefilling():
        first(NAMES[0])
        settles(rig.received, 0)
        prefill.write()
        written(*NAMES[:named])
        settles(rig.received, TOKENS * heads * DIM * 4)
        last(NAMES[0], [])
        written()  # outside a layer's hooks, it means none
        last("", [])
        settles(rig.received, TOKENS * heads * DIM * 4)
    assert decode.received()
    for layer in (0, 1):
        for pair in zip(prefill.read(layer), decode.read(layer), strict=True):
            sent, got = (half.transpose(1, 2) if order == "NHD" else half for half in pair)
            sent, got = tokens_in(sent, SENT), tokens_in(got, RECEIVED)
            assert torch.equal(sent[:, :TOKENS], got[:, :TOKENS])


def test_the_names_that_the_connector_looks_for_exist():
    assert set(AttentionBackendEnum.__members__) >= caches._PLAIN_BACKENDS
    assert "    enable_kv_nz: bool" in (ascend.SOURCE / "ascend_config.py").read_text()


@on_a_gpu
def test_a_cache_that_another_manager_keeps_is_refused(rig):
    rig.manager = managers.CrossAttentionManager
    with pytest.raises(ValueError, match="whose blocks a CrossAttentionManager keeps; vLLM takes"):
        rig.prefill(PLAIN, as_on_a_gpu("LBNHC"), spec_of())


@pytest.mark.parametrize(("have", "missing"), [(0, 99), (48, 51), (64, 0), (96, 0)])
def test_no_window_is_fetched_in_part_if_a_local_hit_has_none_of_it(have, missing):
    """As with DeepSeek V4.1, whose kernels need a GPU."""
    groups = [Group(0, BLOCK, None, False, False, True), Group(1, BLOCK, 40, False, False, False)]
    settings = types.SimpleNamespace(groups=groups, tokens_left_to_decode=1, has_state=False)
    request = types.SimpleNamespace(num_prompt_tokens=100, skip_reading_external_kv=False)
    assert ReceivingRequest(request, None, None, settings, None).missing(have) == missing
