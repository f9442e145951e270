"""What needs torch's own operators and streams, which the test device lacks."""

import pytest
import torch
from support.devices import HARDWARE, present

from kvxferd._cli.doctor import round_trip
from kvxferd._daemon.config.keys import Config
from kvxferd._devices import describe, open_device, resolve_stream
from kvxferd.ops import gather_kv, prefill_attention

TABLE = torch.tensor([[7, 2, 5], [0, 8, 0]], dtype=torch.int32)
LENGTHS = [40, 17]


@pytest.fixture(params=["cpu", "cuda", "npu"])
def torch_device(request):
    if not present(request.param):
        pytest.skip(f"{HARDWARE}this machine has no {request.param} device")
    return request.param


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def sequences(cache):
    return [cache[row.long()].flatten(0, 1)[:n] for row, n in zip(TABLE, LENGTHS, strict=True)]


def test_the_doctors_round_trip_passes(torch_device):
    findings = [(f.verdict, f.text) for f in round_trip.examine(Config(), torch_device)]
    verdicts = [verdict for verdict, _ in findings]
    assert (verdicts[:3], "FAIL" in verdicts) == (["ok"] * 3, False), findings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("table_on", ["host", "device"])
def test_a_gather_is_exact(torch_device, table_on, dtype):
    both = noise(9, 2, 16, 2, 64).to(dtype).view(torch.uint8)
    keys, values = both.to(torch_device).unbind(1)
    table = TABLE.to(torch_device if table_on == "device" else "cpu")
    found = gather_kv(keys.contiguous().view(dtype), values.view(dtype), table, LENGTHS)
    for dense, cache in zip(found, both.unbind(1), strict=True):
        assert torch.equal(dense.view(torch.uint8).cpu(), torch.cat(sequences(cache)))


def test_attention_over_a_paged_cache_agrees_with_its_formula(torch_device):
    tensors = [noise(*shape).half() for shape in ((22, 4, 64), (9, 16, 2, 64), (10, 16, 2, 64))]
    query, keys, values = tensors[0], tensors[1], tensors[2][:9]
    *inputs, table = (tensor.to(torch_device) for tensor in (query, keys, values, TABLE))
    found = prefill_attention(*inputs, [5, 17], kv_lengths=LENGTHS, block_table=table)
    expected = []
    for q, k, v in zip(query.split([5, 17]), sequences(keys), sequences(values), strict=True):
        k, v = (each.float().repeat_interleave(2, 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) / 8
        later = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        weights = scores.masked_fill(later, -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", weights, v))
    torch.testing.assert_close(found.float().cpu(), torch.cat(expected), atol=0.01, rtol=0.01)


def test_a_side_stream_is_found_by_its_own_type_and_by_the_generic_one(torch_device):
    if torch_device == "cpu":
        pytest.skip(f"{HARDWARE}a cpu has one stream")
    api = getattr(torch, torch_device)
    opened, side = open_device(torch.zeros(1, device=torch_device)), api.Stream()
    default = opened.current_stream()
    with api.stream(side):
        handle, raw = opened.current_stream(), opened.raw_stream()
        generic = torch.accelerator.current_stream()
    assert handle != default
    assert resolve_stream(side)[1] == resolve_stream(generic)[1] == raw
    assert opened.native.record(handle).wait(30)


class Foreign:
    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)


def test_an_array_that_speaks_only_dlpack_is_opened(torch_device):
    if torch_device == "npu":
        pytest.skip(f"{HARDWARE}an npu's arrays must be torch's")
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16, device=torch_device)[1:, ::2]
    assert describe(Foreign(tensor))[:-1] == describe(tensor)[:-1]
    opened = open_device(Foreign(tensor))
    assert opened.native is open_device(tensor).native
    assert opened.native.record(opened.current_stream()).wait(30)
