"""Weight prefetch, on a stand-in for the NPU and on a device that has none."""

import pytest
import torch
from support.npu_operators import NPU, FakeNpu, on_npu

from kvxferd.ops import WeightPrefetcher, prefetch

HOST_WEIGHT = torch.zeros(10, 50, dtype=torch.bfloat16)  # 1000 bytes
WEIGHT, HIDDEN = on_npu(HOST_WEIGHT), on_npu(torch.zeros(3))
FORK, JOIN = ("side", "waits for", "main"), ("main", "waits for", "side")


@pytest.fixture
def npu():
    with FakeNpu().installed() as npu:
        yield npu
    assert npu.waits == []


@pytest.mark.parametrize(
    ("max_size", "offset", "size"),
    [(0, 0, 1000), (1001, 0, 1000), (64, 0, 64), (64, 100, 64), (0, 100, 900), (64, 999, 1)],
)
def test_a_size_stays_inside_the_tensor(npu, max_size, offset, size):
    assert prefetch(WEIGHT, HIDDEN, max_size, offset) == size
    assert npu.log == [("main", "prefetches", offset, size)]


def test_nothing_is_queued_when_disabled_empty_or_elsewhere(npu):
    assert prefetch(WEIGHT, None, enabled=False) == 0
    assert prefetch(WEIGHT[:0], None) == 0
    assert prefetch(HOST_WEIGHT, None) == 0
    assert npu.log == []


def test_shares_go_on_a_side_stream_from_start_to_stop(npu):
    prefetcher = WeightPrefetcher(NPU)
    assert prefetcher.active
    assert prefetcher.start("moe", "gate_up", WEIGHT, HIDDEN) == 800
    assert prefetcher.start("attn", "o", WEIGHT, None) == 1000
    prefetcher.stop()
    prefetcher.stop()
    first, second = (("side", "prefetches", 0, size) for size in (800, 1000))
    assert npu.log == [FORK, first, FORK, second, JOIN]


@pytest.mark.parametrize("shares", [{"qkv": 0}, {"qkv": 1e-6}, {"o": 1}])
def test_a_share_of_no_bytes_does_not_mean_everything(npu, shares):
    prefetcher = WeightPrefetcher(NPU, {"attn": shares})
    assert prefetcher.start("attn", "qkv", WEIGHT, HIDDEN) == 0
    prefetcher.stop()
    assert npu.log == []


@pytest.mark.parametrize(("device", "enabled"), [("cpu", True), ("cuda:1", True), (NPU, False)])
def test_it_reports_that_it_is_off(npu, device, enabled):
    prefetcher = WeightPrefetcher(device, enabled=enabled)
    assert not prefetcher.active
    assert prefetcher.start("mlp", "down", WEIGHT, HIDDEN) == 0
    prefetcher.stop()
    assert npu.log == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WeightPrefetcher("cpu", {"ffn": {}}), "attn, mlp or moe, not 'ffn'"),
        (lambda: WeightPrefetcher("cpu", {"mlp": {"up": 1.5}}), r"\['mlp'\]\['up'\] .* not 1.5"),
        (lambda: WeightPrefetcher("cpu", {"mlp": {"up": -0.1}}), "from 0 to 1"),
        (lambda: WeightPrefetcher("cpu", {"mlp": {"up": float("nan")}}), "from 0 to 1"),
        (lambda: WeightPrefetcher("cpu", {"mlp": {"up": "1"}}), "from 0 to 1"),
        (lambda: WeightPrefetcher("cpu", {"mlp": {1: 1}}), "a prefix in"),
        (lambda: WeightPrefetcher("cpu", {"mlp": 1}), "must map prefixes to ratios"),
        (lambda: WeightPrefetcher("cpu", [1]), "ratios must map modules"),
        (lambda: WeightPrefetcher("cpu", enabled="no"), "enabled must be True or False"),
        (lambda: WeightPrefetcher(WEIGHT), "device must be one that torch knows"),
        (lambda: WeightPrefetcher("abacus"), "device must be one that torch knows"),
        (lambda: WeightPrefetcher("cpu").start("ffn", "up", WEIGHT, None), "not 'ffn'"),
        (lambda: WeightPrefetcher("cpu").start("mlp", "up", None, None), "weight must be a"),
        (lambda: WeightPrefetcher(NPU).start("attn", "o", HOST_WEIGHT, None), "weight is on cpu"),
        (lambda: prefetch(WEIGHT, 1), "dependency must be a torch tensor"),
        (lambda: prefetch(WEIGHT, None, -1), "max_size must be an integer from 0"),
        (lambda: prefetch(WEIGHT, None, 0, 1000), "offset must be an integer from 0 to 999"),
    ],
)
def test_bad_input_is_named(npu, call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert npu.log == []
