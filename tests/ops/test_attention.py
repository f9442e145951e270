"""Prefill attention, on the CPU and on a stand-in for the NPU, against the formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.npu_operators import FakeNpu, on_host, on_npu
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvxferd.ops import _attention, _npu, prefill_attention

BLOCK_SIZE = 4


def reference(query, key, value, query_lengths, kv_lengths, causal, scale):
    """One query and one head at a time, in float64."""
    query, key, value = query.double(), key.double(), value.double()
    heads, group = query.shape[1], query.shape[1] // key.shape[1]
    output = torch.zeros(sum(query_lengths), heads, value.shape[2], dtype=torch.float64)
    token = first = 0
    for new, total in zip(query_lengths, kv_lengths, strict=True):
        for position in range(total - new, total):
            seen = slice(first, first + (position + 1 if causal else total))
            for head in range(heads):
                weights = (scale * key[seen, head // group] @ query[token, head]).softmax(0)
                output[token, head] = weights @ value[seen, head // group]
            token += 1
        first += total
    return output


def padded(packed):
    return torch.cat([packed, packed.new_full((3, *packed.shape[1:]), torch.nan)])


def paged(key, value, lengths):
    """Caches with NaN wherever no token is, and their table."""
    width = max(lengths, default=0) // BLOCK_SIZE + 1
    table = torch.arange(len(lengths) * width).flip(0).view(-1, width)
    caches = [
        t.new_full((table.numel(), BLOCK_SIZE, *t.shape[1:]), torch.nan) for t in (key, value)
    ]
    places = [(row, position) for row, length in enumerate(lengths) for position in range(length)]
    for token, (row, position) in enumerate(places):
        for cache, packed in zip(caches, (key, value), strict=True):
            cache[table[row, position // BLOCK_SIZE], position % BLOCK_SIZE] = packed[token]
    return *caches, table


def on_cpu(*args, **keywords):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # so that the unfused fallback is an error
        return prefill_attention(*args, **keywords)


def on_fake_npu(query, key, value, lengths, **keywords):
    with FakeNpu().installed():
        return on_host(prefill_attention(*map(on_npu, (query, key, value)), lengths, **keywords))


def check(run, new, cached, *, heads, causal, pages, sizes, dtype=torch.float32, scale=None):
    totals = [a + b for a, b in zip(new, cached, strict=True)]
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(sum(new), heads[0], sizes[0], generator=generator).to(dtype)
    key, value = (
        torch.randn(sum(totals), heads[1], n, generator=generator).to(dtype) for n in sizes
    )
    expected = reference(query, key, value, new, totals, causal, scale or sizes[0] ** -0.5)
    key, value, table = paged(key, value, totals) if pages else (padded(key), padded(value), None)
    history = {"kv_lengths": totals, "block_table": table} if pages or any(cached) else {}
    found = run(padded(query), key, value, new, causal=causal, scale=scale, **history)
    assert found.dtype == dtype
    assert found.is_contiguous()
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)


each_device = pytest.mark.parametrize("run", [on_cpu, on_fake_npu])


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@pytest.mark.parametrize("chunked", [True, False], ids=["chunked", "whole"])
def test_head_size_512(run, dtype, causal, chunked):
    cached = [9, 30, 0] if chunked else [0, 0, 0]
    for heads in [(2, 2), (6, 2), (4, 1)]:
        shape = {"heads": heads, "sizes": (512, 512), "dtype": dtype}
        check(run, [19, 1, 6], cached, causal=causal, pages=chunked, **shape)


@each_device
@settings(max_examples=40)
@given(
    sequences=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 9)), min_size=1, max_size=4),
    options=st.fixed_dictionaries(
        {
            "heads": st.sampled_from([(1, 1), (3, 3), (4, 2), (6, 2), (3, 1)]),
            "sizes": st.sampled_from([(8, 8), (24, 16)]),
            "causal": st.booleans(),
            "pages": st.booleans(),
            "scale": st.sampled_from([None, 0.5, 1]),
        }
    ),
)
def test_any_batch(run, sequences, options):
    check(run, *map(list, zip(*sequences, strict=True)), **options)


@each_device
def test_a_history_longer_than_the_npus_mask(run):
    check(run, [5], [2100], heads=(2, 1), sizes=(8, 8), causal=True, pages=False)


@pytest.mark.parametrize("elements", [1, 50, 100])
def test_a_long_chunk_goes_in_bands(monkeypatch, elements):
    monkeypatch.setattr(_attention, "_MASK_ELEMENTS_MAX", elements)
    check(on_cpu, [11, 2], [5, 3], heads=(4, 2), sizes=(8, 8), causal=True, pages=True)


def test_the_npu_gets_one_call_per_batch_and_is_waited_for_only_once():
    _npu._causal_mask.cache_clear()
    query, cache = on_npu(torch.ones(3, 1, 8)), on_npu(torch.ones(2, 4, 1, 8))
    history = {"kv_lengths": [4, 3], "block_table": on_npu(torch.tensor([[0], [1]]))}
    with FakeNpu().installed() as npu:
        for causal in (True, True, False):
            prefill_attention(query, cache, cache, [2, 1], causal=causal, **history)
    assert [entry[2:] for entry in npu.log] == [(3, 0), (3, 0), (0, 2**31 - 1)]
    assert npu.waits == ["upload"]  # of the mask


def test_inputs_that_require_gradients():
    packed = torch.ones(2, 1, 8, requires_grad=True)
    assert not prefill_attention(packed, packed, packed, [1, 1]).requires_grad


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.zeros(5, 32)}, r"query must be shaped \[tokens, heads, head size\]"),
        ({"query": torch.zeros(5, 3, 8)}, "query's 3 heads must be a multiple of key's 2"),
        ({"query": torch.zeros(4, 4, 8)}, "query has 4 tokens, but its lengths add up to 5"),
        ({"key": torch.zeros(5, 2, 4)}, "key has head size 4, but query has 8"),
        ({"key": torch.zeros(5, 2, 8).half()}, "must share a floating dtype"),
        ({"key": torch.zeros(5, 2, 8, device="meta")}, "key is on meta"),
        ({"value": torch.zeros(5, 1, 8)}, "value has 1 heads, but key has 2"),
        ({"value": torch.zeros(5, 2, 9)}, "value's head size must be from 1 to key's 8"),
        ({"value": torch.zeros(4, 2, 8)}, "value has 4 tokens"),
        ({"query_lengths": [2, None]}, r"query_lengths\[1\] must be an integer"),
        ({"kv_lengths": [5]}, "kv_lengths has 1 sequences, but query_lengths 2"),
        ({"kv_lengths": [3, 2]}, r"kv_lengths\[1\] is 2, but must include the 3 new"),
        ({"kv_lengths": [3, 3]}, "key has 5 tokens, but its lengths add up to 6"),
        ({"block_table": torch.tensor([[0], [1]])}, r"key must be shaped \[blocks, "),
        (
            dict.fromkeys(["key", "value"], torch.zeros(2, 4, 2, 8))
            | {"block_table": torch.tensor([[0], [1]])},
            "block_table needs kv_lengths",
        ),
        ({"scale": float("nan")}, "scale must be a finite number"),
        ({"causal": "no"}, "causal must be True or False"),
    ],
)
def test_bad_input_is_named(change, message):
    packed = torch.zeros(5, 2, 8)
    good = {"query": torch.zeros(5, 4, 8), "key": packed, "value": packed, "query_lengths": [2, 3]}
    with pytest.raises(ValueError, match=message):
        prefill_attention(**good | change)


@pytest.mark.parametrize(
    ("packed", "lengths", "message"),
    [
        (torch.zeros(1, 1, 769), [1], "at most 768 elements in a head"),
        (torch.zeros(1, 257, 1), [1], "at most 256 query heads"),
        (torch.zeros(1025, 1, 1), [1] * 1025, "at most 1024 sequences"),
        (torch.zeros(1, 1, 1), [1 << 20, 1], "at most 1048576 KV tokens"),
        (torch.zeros(1, 1, 1).double(), [1], "not float64"),
    ],
)
def test_the_npus_limits_are_named(packed, lengths, message):
    with pytest.raises(ValueError, match=message):
        on_fake_npu(packed, packed, packed, lengths)
