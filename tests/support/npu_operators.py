"""A torch_npu whose operators compute, on the CPU, what the vendor's manual says they do."""

import contextlib
import itertools
import sys
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.late_device import library, vendor

SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
WHEELS = [wheel for wheel in vendor.WHEELS if wheel.kind == "npu"]


class Place(str):
    """As torch.device, which knows no "npu" without torch_npu. Torch itself reads it as the CPU."""

    type = "npu"


NPU = Place("cpu:0")


class NpuTensor(torch.Tensor):
    device = NPU
    __torch_function__ = torch._C._disabled_torch_function_impl


def on_npu(tensor):
    return tensor.as_subclass(NpuTensor)


def on_host(tensor):
    return tensor.as_subclass(torch.Tensor)


def schema(wheel, name):
    lines = (library.published(wheel) / SCHEMAS).read_text().splitlines()
    (text,) = {line.partition("func: ")[2] for line in lines if f" func: {name}(" in line}
    return torch._C.parse_schema(text)


def _fits(kind, value):
    if kind.startswith("Optional["):
        return value is None or _fits(kind.removeprefix("Optional[")[:-1], value)
    if kind == "List[int]":
        return type(value) is list and all(type(item) is int for item in value)
    plain = {"int": int, "float": float, "bool": bool, "str": str}
    return type(value) is {"Tensor": NpuTensor, **plain}[kind]


def bind(schema, args, keywords):
    """Every argument by its name. Raises TypeError for a call that the schema does not allow."""
    positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
    given = dict(zip(positional, args, strict=False))
    if len(args) > len(positional) or given.keys() & keywords.keys():
        raise TypeError(f"{schema.name}: too many arguments")
    given |= keywords
    bound = {}
    for argument in schema.arguments:
        if argument.name not in given and not argument.has_default_value():
            raise TypeError(f"{schema.name}: {argument.name} is missing")
        bound[argument.name] = value = given.pop(argument.name, argument.default_value)
        if not _fits(str(argument.type), value):
            raise TypeError(f"{schema.name}: {argument.name} is no {argument.type}")
    if given:
        raise TypeError(f"{schema.name}: unknown arguments {list(given)}")
    return types.SimpleNamespace(**bound)


class Residence(TorchFunctionMode):
    """Keeps the results of NPU tensors on the NPU, and notes each call that would wait for it."""

    READS = ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__")
    WAITING = (*READS, "nonzero", "masked_select", "repeat_interleave", "unique")

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, func, classes, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "as_subclass":
            return func(*args, **kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.pinned = True
            return pinned
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        on_device = [isinstance(tensor, NpuTensor) for tensor in tensors]
        uploads = any(isinstance(leaf, Place) for leaf in leaves)
        if uploads and not (kwargs.get("non_blocking") and hasattr(args[0], "pinned")):
            self.waits.append("upload")
        masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors[1:])
        if any(on_device) and (name in self.WAITING or masked or not all(on_device)):
            self.waits.append(name)
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, on_npu, result) if uploads or any(on_device) else result


class FakeNpu:
    """`log` has what was queued, in order, each with the name of its stream first."""

    OPERATORS = ("npu_fusion_attention", "npu_prefetch")

    def __init__(self, wheel=WHEELS[-1]):
        self.log = []
        self._residence = Residence()
        self.waits = self._residence.waits
        fake = self

        class Stream:
            def __init__(self, device=None, priority=0, **kwargs):
                self.name, self.device = "side", NPU

            def wait_stream(self, stream):
                fake.log.append((self.name, "waits for", stream.name))

        self._current = Stream()
        self._current.name = "main"
        self.module = types.ModuleType("torch_npu")
        self.module.npu = types.SimpleNamespace(
            Stream=Stream, stream=self.stream, current_stream=self.current_stream
        )
        for name in self.OPERATORS:
            setattr(self.module, name, self._operator(schema(wheel, name)))

    def _operator(self, schema):
        def call(*args, **keywords):
            with torch._C.DisableTorchFunction():
                result = getattr(self, f"_{schema.name}")(bind(schema, args, keywords))
            assert len(result or ()) == len(schema.returns)
            return result

        return call

    @contextlib.contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch, self._residence:
            patch.setitem(sys.modules, "torch_npu", self.module)
            yield self

    def current_stream(self, device=None):
        return self._current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def _npu_prefetch(self, call):
        assert call.max_size > 0
        assert 0 <= call.offset < call.self.nbytes
        self.log.append((self._current.name, "prefetches", call.offset, call.max_size))

    def _npu_fusion_attention(self, call):
        query, key, value = map(on_host, (call.query, call.key, call.value))
        tokens, heads, size = query.shape
        query_ends, key_ends = call.actual_seq_qlen, call.actual_seq_kvlen
        assert call.input_layout == "TND"
        assert query.dtype == key.dtype == value.dtype
        assert query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        assert key.shape == value.shape
        assert 1 <= size == key.shape[2] <= 768
        assert 1 <= call.head_num == heads <= 256
        assert heads % key.shape[1] == 0
        assert 1 <= len(query_ends) == len(key_ends) <= 1024
        assert (query_ends, key_ends) == (sorted(query_ends), sorted(key_ends))
        assert 1 <= query_ends[-1] == tokens <= 1 << 20
        assert 1 <= key_ends[-1] == len(key) <= 1 << 20
        unmodelled = (call.pse, call.padding_mask, call.prefix, call.sink, call.dropout_mask)
        assert all(argument is None for argument in unmodelled)
        assert call.keep_prob == 1
        causal = call.atten_mask is not None  # without a mask, the mode is ignored
        if causal:
            assert call.sparse_mode == 3
            assert call.atten_mask.dtype in (torch.bool, torch.uint8)
            assert torch.equal(call.atten_mask.bool(), torch.ones(2048, 2048).bool().triu(1))
        self.log.append((self._current.name, "attends", call.sparse_mode, call.next_tockens))

        key, value = (t.float().repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
        output = torch.empty_like(query)
        spans = (itertools.pairwise([0, *ends]) for ends in (query_ends, key_ends))
        for (q0, q1), (k0, k1) in zip(*spans, strict=True):
            scores = call.scale * torch.einsum("qnd,knd->nqk", query[q0:q1].float(), key[k0:k1])
            if causal:  # from the bottom right corner
                hidden = torch.arange(k0 - k1, 0) > torch.arange(q0 - q1, 0)[:, None]
                scores.masked_fill_(hidden, -torch.inf)
            output[q0:q1] = torch.einsum("nqk,knd->qnd", scores.softmax(-1), value[k0:k1])
        for_backward = on_npu(torch.empty(0))
        return on_npu(output), for_backward, for_backward, for_backward, 0, 0, 0
