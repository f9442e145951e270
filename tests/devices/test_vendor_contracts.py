"""Holds our code, and the test device, to the headers and sources that the vendors publish."""

import ast
import inspect
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from support.devices import late_accelerator, newly_opened
from support.late_device import frameworks, library
from support.late_device.rig import PIECES, Frames, features_lacking, noise, open_rig
from support.late_device.vendor import NEWEST, WHEELS
from support.torch_npu_sources import TorchNpu

from kvxferd._devices import npu

KINDS_OF_COPY = ("batch", "pitched", "copy", "launch")
each_wheel = pytest.mark.parametrize("wheel", WHEELS, ids=str)


def calls_for(rig, name):
    """How many calls of each kind it takes to copy some pieces one way."""
    before = [rig.device.calls(kind) for kind in KINDS_OF_COPY]
    rig.check_both_ways(PIECES[name])
    after = [rig.device.calls(kind) for kind in KINDS_OF_COPY]
    return {k: (a - b) / 2 for k, a, b in zip(KINDS_OF_COPY, after, before, strict=True) if a > b}


@each_wheel
def test_the_native_code_uses_what_each_header_declares(wheel):
    with newly_opened(wheel) as device, open_rig(device) as rig:
        assert calls_for(rig, "one") == {"copy": 1}
        assert calls_for(rig, "heads") == {"copy": 1 + (wheel.kind == "npu"), "launch": 1}
        assert Frames(rig).checksum(noise(9999)) != 0
        assert features_lacking(rig) == []
        rig.native.destroy_stream(rig.stream)
        rig.stream = rig.native.create_plain_stream()
        assert calls_for(rig, "mixed") == {"batch": 1, "pitched": 1}
        assert calls_for(rig, "several batches") == {"batch": 3}
        wide = {"batch": 1} if wheel.kind == "cuda" else {"pitched": 1}
        assert calls_for(rig, "wide pitch") == wide
        with device.capturing():
            assert rig.engine_event() is None
            assert rig.native.record(rig.stream).wait(math.inf)
        with device.stalled():
            event = rig.engine_event()
            assert not event.reached()
        assert event.wait(math.inf)
        assert event.reached()


@each_wheel
def test_a_library_without_batches_gets_single_copies(wheel):
    with late_accelerator(wheel, old=True) as device, open_rig(device) as rig:
        assert calls_for(rig, "scattered") == {"copy": 4}
        assert "batch_copies" in features_lacking(rig)


def test_a_refused_batch_is_not_tried_again(unshared_device):
    with open_rig(unshared_device) as rig, unshared_device.refusing("batch"):
        assert calls_for(rig, "scattered") == {"batch": 0.5, "copy": 4}
        assert calls_for(rig, "scattered") == {"copy": 4}


def test_cuda_copies_on_the_default_stream_which_takes_no_batch():
    with newly_opened(NEWEST["cuda"]) as device, open_rig(device) as rig:
        own, rig.stream = rig.stream, 0
        assert calls_for(rig, "scattered")["copy"] == 4
        assert features_lacking(rig) == []
        rig.stream = own
        assert calls_for(rig, "scattered") == {"batch": 1}


def test_cuda_records_nothing_on_a_stream_that_a_capture_blocks():
    with (
        late_accelerator(NEWEST["cuda"]) as device,
        open_rig(device) as rig,
        device.refusing("capture_status"),
    ):
        assert rig.engine_event() is None


@pytest.mark.parametrize("call", ["register_v2", "capture_mode", "capture_status"])
def test_an_npu_model_that_lacks_a_feature(call):
    with late_accelerator(NEWEST["npu"]) as device, device.refusing(call), open_rig(device) as rig:
        rig.check_both_ways(PIECES["mixed"])


def test_torch_cuda_has_what_the_test_device_replaces():
    assert list(inspect.signature(torch.cuda.current_stream).parameters) == ["device"]
    assert not inspect.signature(torch.cuda.current_device).parameters
    assert not inspect.signature(torch.cuda.is_initialized).parameters
    identity = {"stream_id", "device_index", "device_type"}
    assert {"device", *identity} <= set(dir(torch.Stream))
    made = ast.parse(inspect.getsource(torch.cuda.current_stream))
    assert identity <= {node.arg for node in ast.walk(made) if isinstance(node, ast.keyword)}
    assert "self.cuda_stream" in inspect.getsource(torch.cuda.Stream)


@pytest.fixture(params=[wheel for wheel in WHEELS if wheel.kind == "npu"], ids=str)
def torch_npu(request):
    return TorchNpu(request.param)


def our_calls():
    """Every call into torch_npu in the package, by its dotted name below that."""
    nodes = ast.walk(ast.parse(Path(npu.__file__).read_text()))
    calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call)]
    return [(name.partition(".")[2], n) for name, n in calls if name.startswith("torch_npu.")]


def test_the_test_device_has_just_the_names_that_we_call():
    with late_accelerator(NEWEST["npu"]):
        offered = {f"npu.{name}" for name in vars(sys.modules["torch_npu"].npu)}
    assert {name for name, _ in our_calls()} == {*offered, "get_npu_format"}


def test_our_calls_fit_the_signatures(torch_npu):
    for name, call in our_calls():
        if name != "get_npu_format":
            signature = torch_npu.signature(name.removeprefix("npu."))
            signature.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.mark.parametrize("name", frameworks.TorchNpu.FUNCTIONS)
def test_the_test_device_has_the_same_signatures(torch_npu, name):
    fake = getattr(frameworks.TorchNpu(None), name)
    assert inspect.signature(fake) == torch_npu.signature(name)


def test_streams_are_made_and_read_as_we_do_it(torch_npu):
    made = ast.unparse(torch_npu.exported("current_stream"))
    assert re.search(r"npu\.Stream\(stream_id=.*, device_index=.*, device_type=.*\)", made)
    assert "c_void_p(self.npu_stream)" in ast.unparse(torch_npu.exported("Stream"))
    methods = {getattr(node, "name", None) for node in torch_npu.exported("device").body}
    assert {"__enter__", "__exit__"} <= methods


def declares(text, declaration):
    squeezed = (re.sub(r"\s", "", each) for each in (declaration, text))
    return next(squeezed) in next(squeezed)


def test_the_task_queue_and_the_operators_arguments_are_declared_as_we_do_it(torch_npu):
    ours = (library.SOURCES / "operators.h").read_text()
    for header, pattern in (
        ("OpCommand", "static void RunOpApiV2.*"),
        ("OpParamMaker", "using PROC.*"),
    ):
        theirs = torch_npu.text(f"include/torch_npu/csrc/framework/{header}.h")
        assert declares(theirs, re.search(pattern, ours)[0])
    theirs = torch_npu.text("include/third_party/op-plugin/op_plugin/utils/op_api_common_base.h")
    found = re.findall(r"^(\S+) (acl(?:Create|Destroy)\w+)(\([^)]*\));", ours, re.M)
    assert len(found) == 4
    for result, name, arguments in found:
        assert declares(theirs, f"typedef {result} (*_{name}){arguments};")


def test_formats_are_asked_for_and_numbered_as_we_do_it(torch_npu):
    schemas = torch_npu.text("csrc/aten/npu_native_functions.yaml")
    assert "func: get_npu_format(Tensor self) -> int" in schemas
    assert "torch_npu.get_npu_format = " in torch_npu.text("utils/custom_ops.py")
    assert npu.PLAIN_FORMATS.items() <= torch_npu.formats().items()
    assert frameworks.Format.__members__.items() <= torch_npu.formats().items()
