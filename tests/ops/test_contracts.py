"""Holds the operators' calls into torch_npu, and its stand-in, to what each wheel publishes."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from support.npu_operators import NPU, WHEELS, FakeNpu, on_npu
from support.torch_npu_sources import TorchNpu

from kvxferd import ops

each_wheel = pytest.mark.parametrize("wheel", WHEELS, ids=str)


def test_the_stand_in_has_just_the_names_that_we_call():
    trees = [ast.parse(path.read_text()) for path in Path(ops.__file__).parent.glob("*.py")]
    calls = [node.func for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    names = {name for name in map(ast.unparse, calls) if name.startswith("torch_npu.")}
    offered = {*FakeNpu.OPERATORS, *(f"npu.{name}" for name in vars(FakeNpu().module.npu))}
    assert {name.removeprefix("torch_npu.").partition("(")[0] for name in names} == offered


@each_wheel
def test_our_calls_fit_the_schemas(wheel):
    packed = on_npu(torch.ones(2, 1, 8))
    with FakeNpu(wheel).installed() as npu:
        for causal in (True, False):
            ops.prefill_attention(packed, packed, packed, [2], causal=causal, scale=1)
        ops.prefetch(packed, None)
        ops.WeightPrefetcher(NPU).start("attn", "qkv", packed, packed)
    queued = [entry[1] for entry in npu.log]
    assert queued == ["attends", "attends", "prefetches", "waits for", "prefetches"]


@each_wheel
def test_the_stand_in_refuses_what_the_schema_does(wheel):
    operator, weight = FakeNpu(wheel).module.npu_prefetch, on_npu(torch.ones(2))
    for args, keywords, message in [
        ((weight, None), {}, "max_size is missing"),
        ((weight, None, 1.0), {}, "max_size is no int"),
        ((torch.ones(2), None, 1), {}, "self is no Tensor"),
        ((weight, None, 1, 0, 0), {}, "too many"),
        ((weight, None, 1), {"start": 0}, "unknown"),
    ]:
        with pytest.raises(TypeError, match=message):
            operator(*args, **keywords)


@each_wheel
def test_the_wheel_exports_the_operators_by_their_schemas_names(wheel):
    exports = TorchNpu(wheel).text("_init/core/_exports.py")
    assert "globals_dict[name] = getattr(torch.ops.npu, name)" in exports


@each_wheel
def test_the_stand_ins_streams_have_the_same_signatures(wheel):
    real, fake = TorchNpu(wheel), FakeNpu(wheel).module.npu
    for name, function in vars(fake).items():
        assert inspect.signature(function) == real.signature(name)
    (wait,) = [n for n in real.exported("Stream").body if getattr(n, "name", "") == "wait_stream"]
    assert f"({ast.unparse(wait.args)})" == str(inspect.signature(fake.Stream.wait_stream))


def test_the_manual_covers_every_public_name():
    manual = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    assert [name for name in ops.__all__ if f"`{name}(" not in manual] == []
