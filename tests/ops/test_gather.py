"""The paged gather, against a copy made token by token."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.npu_operators import FakeNpu, on_host, on_npu
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from kvxferd.ops import gather_kv

STORAGE = {
    "NHD": lambda cache: cache,
    "HND": lambda cache: cache.transpose(1, 2).contiguous().transpose(1, 2),
    "interleaved": lambda cache: torch.stack([cache, cache], 1)[:, 1],
    "heads innermost": lambda cache: cache.transpose(2, 3).contiguous().transpose(2, 3),
    "one head repeated": lambda cache: cache[:, :, :1].expand_as(cache),
}


@st.composite
def batches(draw):
    lengths = draw(st.lists(st.integers(0, 20), max_size=5))
    block_size, heads = draw(st.integers(1, 8)), draw(st.integers(1, 3))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8]))
    store = STORAGE[draw(st.sampled_from(list(STORAGE)))]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    caches = [
        store(torch.randint(-99, 99, (9, block_size, heads, size), generator=generator).to(dtype))
        for size in (4, draw(st.integers(1, 4)))
    ]
    needed = [-(-length // block_size) for length in lengths]
    shape = len(lengths) + draw(st.integers(0, 2)), max(needed, default=0) + draw(st.integers(0, 2))
    # Padding that cannot be used as a block id without an error.
    table = torch.full(shape, 1 << 30, dtype=draw(st.sampled_from([torch.int32, torch.int64])))
    for row, count in enumerate(needed):
        table[row, :count] = torch.randint(9, (count,), generator=generator)
    return *caches, table, lengths


def check(dense, caches, table, lengths):
    for found, cache in zip(dense, caches, strict=True):
        size, values = cache.shape[1], cache.float().tolist()
        expected = [
            values[table[row, token // size]][token % size]
            for row, length in enumerate(lengths)
            for token in range(length)
        ]
        assert (found.dtype, found.shape) == (cache.dtype, (sum(lengths), *cache.shape[2:]))
        assert found.is_contiguous()
        assert found.float().tolist() == expected


@given(batches(), st.sampled_from([list, tuple, lambda n: torch.tensor(n, dtype=torch.int32)]))
def test_it_takes_the_valid_tokens_in_order(batch, form):
    *caches, table, lengths = batch
    check(gather_kv(*caches, table, form(lengths)), caches, table, lengths)


@pytest.mark.parametrize("place_table", [on_npu, on_host])
def test_the_host_does_not_wait_for_the_device(place_table):
    npu = FakeNpu()

    @given(batches())
    def run(batch):
        *caches, table, lengths = batch
        with npu.installed():
            dense = gather_kv(*map(on_npu, caches), place_table(table), lengths)
        assert npu.waits == []
        assert [tensor.device.type for tensor in dense] == ["npu", "npu"]
        check(map(on_host, dense), caches, table, lengths)

    run()


def test_lengths_on_the_device_cost_one_wait():
    cache, table = on_npu(torch.ones(2, 4, 1, 1)), torch.tensor([[1, 0]])
    with FakeNpu().installed() as npu:
        assert len(gather_kv(cache, cache, table, on_npu(torch.tensor([5])))[0]) == 5
    assert npu.waits == ["tolist"]


@pytest.mark.parametrize("storage", STORAGE)
def test_it_allocates_little_more_than_its_output(storage):
    cache = STORAGE[storage](torch.zeros(256, 16, 8, 128, dtype=torch.bfloat16))
    table = torch.zeros(4, 64, dtype=torch.int32)
    made = []

    class Keep(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made.append(func(*args, **(kwargs or {})))
            return made[-1]

    with Keep():
        dense = gather_kv(cache, cache, table, [1024, 16, 16, 16])
    storages = [result.untyped_storage() for result in made if isinstance(result, torch.Tensor)]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    sizes.pop(cache.untyped_storage().data_ptr(), None)
    assert 1 <= sum(sizes.values()) / sum(tensor.nbytes for tensor in dense) <= 1.2
    indices = [t for t in made if isinstance(t, torch.Tensor) and not t.is_floating_point()]
    assert max(index.numel() for index in indices) == 64 + 3  # one per block, none per token


@pytest.mark.parametrize("storage", STORAGE)
def test_threads_share_large_blocks_between_them(storage, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    cache = STORAGE[storage](torch.randn(9, 100, 3, 130))
    table, lengths = torch.randint(9, (3, 20)), [1999, 0, 701]
    expected = torch.cat([cache[table[i]].flatten(0, 1)[:n] for i, n in enumerate(lengths)])
    assert torch.equal(gather_kv(cache, cache, table, lengths)[0], expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own, as it loads forward mode
def test_derivatives_pass_through_it():
    cache = torch.randn(3, 2, 1, 1)

    def total(values):
        return gather_kv(cache, values, torch.tensor([[2, 0]]), [3])[1].sum()

    leaf = cache.clone().requires_grad_()
    total(leaf).backward()
    assert leaf.grad.flatten().tolist() == [1, 0, 0, 0, 1, 1]
    assert torch.equal(torch.func.grad(total)(cache), leaf.grad)
    assert torch.func.grad(lambda x: x * total(cache))(torch.ones(())) == total(cache)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(cache, torch.ones_like(cache))
        assert forward_ad.unpack_dual(total(dual)).tangent == 3


def test_caches_whose_values_are_not_their_bytes():
    table, numbers = torch.tensor([[1]]), torch.randn(2, 2, 1, 4, dtype=torch.complex64)
    for cache in (numbers.conj(), numbers.conj().imag, numbers[..., :0]):
        assert torch.equal(gather_kv(cache, cache, table, [2])[0], cache[1])
    meta = numbers.to("meta")
    key, _ = gather_kv(meta, meta, table, [2])
    assert (key.device.type, key.shape) == ("meta", (2, 1, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_cache": [1]}, "key_cache must be a torch tensor"),
        ({"value_cache": torch.zeros(3, 4, 2)}, r"value_cache must be shaped \[blocks, "),
        ({"value_cache": torch.zeros(3, 2, 2, 8)}, "may differ only in head size"),
        ({"value_cache": torch.zeros(3, 4, 2, 8).to_sparse()}, "value_cache must be a dense"),
        ({"value_cache": torch.zeros(3, 4, 2, 8, device="meta")}, "value_cache is on meta"),
        ({"block_table": torch.zeros(1, 2)}, "block_table must hold int32 or int64"),
        ({"block_table": torch.tensor([[0, 1]], device="meta")}, "block_table is on meta"),
        ({"block_table": torch.tensor([[0, 3]])}, r"block_table\[0, 1\] is 3, .* has 3 blocks"),
        ({"block_table": torch.tensor([[-1, 0]])}, r"block_table\[0, 0\] is -1"),
        ({"lengths": [1, 1]}, "block_table has 1 rows for 2 sequences"),
        ({"lengths": [9]}, "sequence 0 has 9 tokens, .* 2 blocks of 4"),
        ({"lengths": [-1]}, r"lengths\[0\] must be an integer"),
        ({"lengths": torch.tensor([1.0])}, r"lengths\[0\] must be an integer"),
        ({"lengths": 5}, "lengths must hold one integer per sequence"),
        ({"lengths": range(1 << 17)}, "the limit is 65536"),
        ({"lengths": [1 << 30] * 2}, "lengths add up to"),
    ],
)
def test_bad_input_is_named(change, message):
    cache = torch.zeros(3, 4, 2, 8)
    good = {"key_cache": cache, "value_cache": cache, "block_table": torch.tensor([[0, 1]])}
    with pytest.raises(ValueError, match=message):
        gather_kv(**good | {"lengths": [5]} | change)


def test_the_package_and_its_views_work_without_torch():
    script = """
import sys
sys.modules["torch"] = None
import kvxferd
assert kvxferd.AttentionMetadataView(kv_seq_lens_host_values=[3]).kv_seq_lens_host_values == [3]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
