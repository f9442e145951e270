"""Caches whose models do not run on a CPU. The pools are SGLang's own, and no model runs."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.disaggregation.base.conn import KVArgs, StateType
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs
from support.waiting import fail, succeed

import kvxferd
from kvxferd.engines._sglang import caches
from kvxferd.engines._sglang.rows import Rows
from kvxferd.engines._sglang.worker import Worker
from kvxferd.engines.sglang import KvxferdLinker

CONFIG = SimpleNamespace(get_num_kv_heads=lambda tp_size: 2)
COMMON = {"device": "cpu", "enable_memory_saver": False}


@pytest.fixture(scope="module", autouse=True)
def _published(llama):
    publish(ServerArgs(model_path=str(llama), device="cpu"), role="test")


@pytest.fixture
def attach(site):
    daemon = site.daemon()

    def attach(pool, name, tp=0, tp_size=1):
        layers = [
            planes for _, planes in sorted(caches.describe(pool, CONFIG, tp_size, None).items())
        ]
        rank = kvxferd.Rank(tp, tp_size)
        engine = site.started(kvxferd.connect(daemon.socket, model="m", name=name, rank=rank))
        layout = kvxferd.Layout.of(list(map(list, layers)), block_size=pool.page_size)
        engine.register(layout, [{p.name: t for p, t in planes.items()} for planes in layers])
        return engine

    return attach


def listed(pool, *states):
    """What SGLang tells a back end of that pool."""
    args = KVArgs()
    args.kv_data_ptrs, args.kv_data_lens, _ = pool.get_contiguous_buf_infos()
    addresses, sizes, _ = pool.get_state_buf_infos()
    args.state_types = states
    args.state_data_ptrs, args.state_data_lens = [addresses] * len(states), [sizes] * len(states)
    return args


def scramble(*tensors):
    for tensor in tensors:
        tensor.copy_(torch.randint(1, 100, tensor.shape))


@pytest.mark.parametrize(("device", "heads"), [("cpu", 4), ("meta", 2)])
def test_ranks_that_outnumber_the_heads_hold_copies_except_on_a_cpu(device, heads):
    sizes = {"size": 32, "page_size": 16, "head_num": 1, "head_dim": 8, "layer_num": 1}
    pool = memory_pool.MHATokenToKVPool(dtype=torch.float32, **sizes | COMMON)
    pool.k_buffer, pool.v_buffer = ([b[0].to(device)] for b in (pool.k_buffer, pool.v_buffer))
    (planes,) = caches.describe(pool, CONFIG, 4, None).values()
    assert list(planes) == [
        kvxferd.Plane.per_token(name, kv_heads=heads, head_dim=8, dtype="float32") for name in "kv"
    ]


def sparse_mla(**options):
    sizes = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "kv_cache_dim": 576,
    }
    return memory_pool.DSATokenToKVPool(
        size=256, page_size=64, dtype=torch.bfloat16, layer_num=2, **sizes | COMMON | options
    )


def test_sparse_mla_moves_with_the_indexer_of_each_layer_that_has_one(attach):
    source, target = (sparse_mla(skip_topk_layers=[False, True]) for _ in range(2))
    caches.check_whole(caches.describe(source, CONFIG, 1, None), listed(source, StateType.DSA))
    scramble(*source.kv_buffer, indexer := source.index_key_cache.buffer[0])
    prefill, decode = attach(source, "prefill"), attach(target, "decode")
    out = prefill.send("r", blocks=[3, 1], tokens=100)
    succeed(decode.receive("r", source=prefill.address, blocks=[2, 4], tokens=100), out)
    for sent, got in zip(source.kv_buffer, target.kv_buffer, strict=True):
        assert torch.equal(got[128:192], sent[192:256])
        assert torch.equal(got[256:292], sent[64:100])
    assert torch.equal(target.index_key_cache.buffer[0][[2, 4]], indexer[[3, 1]])


def hybrid(tp_size, sections):
    sizes = {"n_groups": 2, "num_heads": 4, "head_dim": 8, "state_size": 4, "conv_kernel": 4}
    shape = Mamba2StateShape.create(
        tp_world_size=tp_size, intermediate_size=32, conv_shard_groups=sections, **sizes
    )
    states = memory_pool.MambaPool(
        size=4,
        spec_state_size=0,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0]),
        mamba_layer_ids=[0],
        **COMMON,
    )
    heads = {"head_num": 2 // tp_size, "head_dim": 8, "full_attention_layer_ids": [1]}
    return memory_pool.HybridLinearKVPool(
        size=32, dtype=torch.float32, page_size=16, mamba_pool=states, **heads | COMMON
    )


def move_state(attach, sections):
    sources, target = [hybrid(2, sections) for _ in range(2)], hybrid(1, sections)
    caches.check_whole(caches.describe(target, CONFIG, 1, None), listed(target, StateType.MAMBA))
    transfers = []
    for tp, pool in enumerate(sources):
        scramble(*pool.mamba_pool.mamba_cache.conv, pool.mamba_pool.mamba_cache.temporal)
        prefill = attach(pool, "prefill", tp, 2)
        transfers.append(prefill.send("r", blocks={"full": [1], "state": [2]}, tokens=9))
    call = {"source": prefill.address, "blocks": {"full": [2], "state": [3]}, "tokens": 9}
    transfers.append(attach(target, "decode").receive("r", **call))
    return transfers, [pool.mamba_pool.mamba_cache for pool in (*sources, target)]


def test_a_gated_delta_nets_state_moves_between_tp_sizes_section_by_section(attach):
    transfers, (*halves, whole) = move_state(attach, [8, 8, 32])
    succeed(*transfers)
    sections = zip(*(half.conv[0][0, 2].split([4, 4, 16]) for half in halves), strict=True)
    assert torch.equal(whole.conv[0][0, 3], torch.cat([part for s in sections for part in s]))
    assert torch.equal(whole.temporal[0, 3], torch.cat([half.temporal[0, 2] for half in halves]))


def test_a_state_whose_sections_are_not_known_needs_equal_tp_sizes(attach):
    fail("mismatch", *move_state(attach, None)[0], naming="conv")


def test_a_cache_that_cannot_be_moved_whole_is_refused_by_name():
    pool = sparse_mla()
    args = listed(pool, StateType.DSA, StateType.DSA_TAIL)
    args.state_data_ptrs[1] = [address + 1 for address in args.state_data_ptrs[0]]
    with pytest.raises(ValueError, match="cannot move this model's dsa_tail buffers"):
        caches.check_whole(caches.describe(pool, CONFIG, 1, None), args)
    pool.__class__ = type("PackedPool", (type(pool),), {})
    with pytest.raises(ValueError, match=r"cannot move a PackedPool.* --kv-cache-dtype"):
        caches.describe(pool, CONFIG, 1, None)


def rows_of(hidden_size, **options):
    buffers, args = MetadataBuffers(4, hidden_size, torch.bfloat16, 0, **options), KVArgs()
    args.aux_data_ptrs, _, _ = buffers.get_buf_infos()
    return buffers, Rows(buffers, args)


def test_a_row_with_a_drafters_inputs_moves_only_to_buffers_of_its_sizes():
    (sent, source), (got, target) = rows_of(3 * 7168), rows_of(3 * 7168)
    scramble(sent.output_ids, sent.output_hidden_states, sent.output_topk_index)
    target.write(1, source.read(2, b"weights"), b"weights")
    for mine, theirs in zip(got.get_buf(1), sent.get_buf(2), strict=True):
        assert mine is theirs is None or torch.equal(mine, theirs)
    other, narrow = rows_of(3 * 7168, max_top_logprobs_num=20)
    with pytest.raises(ValueError, match="--disaggregation-max-top-logprobs-num"):
        narrow.write(1, source.read(2, b"weights"), b"weights")
    assert not other.output_ids.any()
    with pytest.raises(ValueError, match="bytes of metadata with a request"):
        rows_of(1 << 16)


def test_metadata_on_a_device_is_refused_by_name():
    buffers = SimpleNamespace(output_ids=torch.zeros(4, 16, device="meta"))
    with pytest.raises(ValueError, match="unset SGLANG_MOONCAKE_CUSTOM_MEM_POOL"):
        Rows(buffers, KVArgs())


@pytest.mark.parametrize(
    ("group", "component", "problem"),
    [
        ("window", ComponentType.SWA, "sliding windows on decode"),
        ("state", ComponentType.MAMBA, "--enable-int8-mamba-checkpoint"),
        ("window", ComponentType.MAMBA, "a radix cache that keeps other windows or state"),
    ],
)
def test_what_the_linker_cannot_serve_is_refused_by_name(monkeypatch, group, component, problem):
    worker = SimpleNamespace(
        args=SimpleNamespace(disaggregation_mode="decode", enable_int8_mamba_checkpoint=True),
        engine=SimpleNamespace(has_prefix_pool=True),
        layout=SimpleNamespace(groups=("full", group)),
        window=None,
        when_attached=lambda action: action(),
    )
    monkeypatch.setattr(Worker, "_current", worker)
    params = SimpleNamespace(
        token_to_kv_pool_allocator=SimpleNamespace(get_kvcache=lambda: hybrid(1, None)),
        attn_tp_cache_group=None,
        sliding_window_size=None,
    )
    with pytest.raises(ValueError, match=f"cannot serve {problem}.*: start without --enable-uni"):
        KvxferdLinker(None, params, components={ComponentType.FULL, component}, extra_config={})
