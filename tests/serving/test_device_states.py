"""A hybrid model's caches between TP sizes, on the test device, in the shapes that vLLM gives."""

import copy
import itertools
import types

import pytest
import torch
from vllm import distributed
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvxferd.engines._vllm import metadata, states
from kvxferd.engines.vllm import KvxferdConnector
from serving.on_device import BareWorker, engine_config
from serving.processes import connector
from serving.stepped import save_model

pytestmark = pytest.mark.parametrize("late_device", ["cuda"], indirect=True)

STATE, ATTENTION = "model.layers.0.mixer", "model.layers.1.self_attn.attn"
BLOCKS, BLOCK, HEADS, TOKENS = 4, 32, 2, 40
TABLES = {"group 0": [3], "group 1": [2, 1]}
_shapes = mamba_utils.MambaStateShapeCalculator
# A rank's shapes, and the sections of the whole model's conv state.
KINDS = {
    MambaMixer2: (lambda tp: _shapes.mamba2_state_shape(tp, 32, 2, 4, 8, 6, 4), [32, 12, 12]),
    GatedDeltaNetAttention: (
        lambda tp: _shapes.gated_delta_net_state_shape(tp, 2, 4, 6, 8, 4),
        [12, 12, 32],
    ),
}
_ids = map(str, itertools.count())


def layer_of(kind, shapes):
    """Without its weights, which need a process group."""
    methods = {
        "__init__": torch.nn.Module.__init__,
        "get_state_shape": lambda _: shapes,
        "get_state_dtype": lambda _: (torch.float16, torch.float32),
        "get_attn_backend": lambda _: AttentionBackendEnum.TRITON_ATTN.get_class(),
    }
    return object.__new__(type("Layer", (kind,), methods))


class Rank(BareWorker):
    def __init__(self, rig, daemon, engine, tp, tp_size, options):
        self._rig, config = rig, copy.deepcopy(rig.config)
        transfer = connector("kv_both", daemon, **options) | {"engine_id": engine}
        config.kv_transfer_config = KVTransferConfig(**transfer)
        config.parallel_config.tensor_parallel_size = tp_size
        config.cache_config.kv_cache_layout = rig.layout
        shapes = KINDS[rig.kind][0](tp_size)
        self._layer = layer_of(rig.kind, shapes)
        self._layer.__init__()
        state = kv.MambaSpec(block_size=BLOCK, shapes=shapes, dtypes=self._layer.get_state_dtype())
        heads = {"num_kv_heads": HEADS // tp_size, "max_tp_shards": HEADS}
        attention = kv.AttentionSpec(block_size=BLOCK, head_size=8, dtype=torch.float16, **heads)
        self._specs = state, attention
        backend = AttentionBackendEnum.TRITON_ATTN.get_class()
        config.compilation_config.static_forward_context = {
            STATE: self._layer,
            ATTENTION: types.SimpleNamespace(get_attn_backend=lambda: backend),
        }
        groups = [
            kv.KVCacheGroup({STATE: state}, managers.MambaManager.config(), BLOCK),
            kv.KVCacheGroup({ATTENTION: attention}, managers.FullAttentionManager.config(), BLOCK),
        ]
        caches = kv.KVCacheConfig(BLOCKS, [], groups)
        vars(caches)["needs_kv_cache_zeroing"] = True  # 0.35 derives it from the groups
        self.connector = KvxferdConnector(config, KVConnectorRole.WORKER, caches)
        device = rig.device
        self._memories = [device.allocate(BLOCKS * spec.page_size_bytes) for spec in self._specs]
        for memory in self._memories:
            device.write(memory, 0, torch.randint(64, [memory.size], dtype=torch.uint8).numpy())
        raws = (device.view(memory, 0, [memory.size], [1], "int8") for memory in self._memories)
        rig.patch.setattr(distributed, "get_tensor_model_parallel_rank", lambda: tp)
        self.connector.register_kv_caches(
            dict(zip((STATE, ATTENTION), self._views(raws), strict=True))
        )

    def _views(self, raws):
        views, layout = [], KVCacheLayout[self._rig.layout]
        for raw, spec, split in zip(raws, self._specs, (None, self._rig.split), strict=True):
            place = kv.KVCacheTensor(
                len(raw), [""], *kv.compute_layout_strides(spec, BLOCKS, 1, layout)[:2]
            )
            views += kv.create_kv_cache_views(raw, spec, BLOCKS, layout, place, split)
        self._layer.bind_kv_cache(views[0])
        return views

    def read(self):
        """The conv state with its channels first, the temporal state, and attention's blocks."""
        self._rig.device.synchronize()
        found = (bytearray(self._rig.device.read(memory)) for memory in self._memories)
        _, attention = self._views(torch.frombuffer(each, dtype=torch.int8) for each in found)
        conv, temporal = (state[3] for state in self._layer.kv_cache)
        blocks = attention.unflatten(0, (BLOCKS, -1))[[2, 1]].movedim(2, 0)
        return conv if self._rig.dim_first else conv.T, temporal, blocks

    def call(self, *calls, chunks=None):
        self.connector.bind_connector_metadata(metadata.ConnectorMetadata(list(calls), chunks))
        self.connector.wait_for_save()


@pytest.fixture(scope="module")
def setting(shared_cluster):
    config = engine_config(save_model(shared_cluster.folder, "plain"))
    return config, shared_cluster.daemon(), shared_cluster.daemon()


@pytest.fixture
def move(setting, late_device, monkeypatch, started):
    config, near, far = setting

    def move(sizes, kind=MambaMixer2, layout="LBNHC", split=None, dim_first=False, **options):
        rig = types.SimpleNamespace(config=config, device=late_device, patch=monkeypatch, kind=kind)
        rig.layout, rig.split, rig.dim_first, id = layout, split, dim_first, next(_ids)
        for module in (mamba_utils, states):
            monkeypatch.setattr(module, "is_conv_state_dim_first", lambda: dim_first)
        prefill, decode = (
            [started(Rank(rig, daemon, id, tp, size, options)) for tp in range(size)]
            for daemon, size in zip((near, far), sizes, strict=True)
        )
        for rank in decode:
            rank.call(metadata.Receive(0, "q", id, (near.address,), TABLES, 0, TOKENS, None))
        for rank in prefill:
            calls = metadata.Send(0, id, TOKENS, 0, None), metadata.Extend(0, TABLES)
            rank.call(*calls, chunks=[(0, 0, TOKENS)])
        if not all([rank.received() for rank in decode]):  # noqa: C419
            return False
        for sent, got in zip(whole(prefill, kind), whole(decode, kind), strict=True):
            assert torch.equal(sent, got)
        return True

    return move


def whole(ranks, kind):
    convs, temporals, blocks = zip(*(rank.read() for rank in ranks), strict=True)
    sections = [size // len(ranks) for size in KINDS[kind][1]]
    for pieces in (*zip(*(conv.split(sections) for conv in convs), strict=True), temporals, blocks):
        yield torch.cat(pieces)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("sizes", "layout", "split", "dim_first"),
    [
        ((2, 1), "LBNHC", None, False),
        ((1, 2), "LBHNC", 16, True),
        ((1, 2), "LBNHC", 16, False),
        ((2, 1), "LBHNC", None, True),
    ],
)
def test_with_reshard_state_the_tp_sizes_may_differ(move, sizes, kind, layout, split, dim_first):
    assert move(sizes, kind, layout, split, dim_first, reshard_state=True)


def test_without_it_they_must_be_equal(move):
    assert (move((2, 2)), move((2, 1))) == (True, False)
