"""One suite for every device: describing tensors, events, copies and failures."""

import ctypes
import gc
import subprocess
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.devices import HARDWARE, late_accelerator
from support.late_device import producer
from support.late_device.frameworks import Format, NpuStream
from support.late_device.producer import Producer
from support.late_device.rig import PIECES, SIZE, noise, open_rig
from support.late_device.vendor import NEWEST

from kvxferd import _native
from kvxferd._core.planes import DTYPE_BYTES
from kvxferd._devices import CPU, describe, open_device, resolve_stream

DATA = noise(4096)
FIRST_PAGE = [(0, len(DATA), 1, 0)]


@pytest.fixture
def rig(device):
    with open_rig(device) as rig:
        yield rig


@pytest.fixture
def late(late_device):
    with open_rig(late_device) as rig:
        yield rig


@pytest.fixture
def gpu():
    with late_accelerator(NEWEST["cuda"]) as device, open_rig(device) as rig:
        yield rig


@pytest.fixture
def npu():
    with late_accelerator(NEWEST["npu"]) as device, open_rig(device) as rig:
        yield rig


# Describing


@pytest.mark.parametrize("dtype", [*DTYPE_BYTES, "int32"])
def test_a_view_is_described_in_bytes(device, dtype):
    memory = device.allocate(4096)
    start = describe(device.view(memory, 0, [1], [1], "uint8")).address
    array = describe(device.view(memory, 24, [3, 5], [1, 7], dtype))
    item = DTYPE_BYTES.get(dtype, 4)
    place = "cpu" if device.kind == "cpu" else f"{device.kind}:0"
    assert array[:-1] == (start + 24, (3, 5), (item, 7 * item), dtype, item, place, True)


def test_a_device_is_opened_once(rig):
    again = open_device(rig.tensor[8:])
    assert again.native is rig.native
    assert again.name == describe(rig.tensor).place
    assert rig.native.synchronous == (not rig.device.late)


def test_parameters_and_inference_tensors_are_described():
    with torch.inference_mode():
        made_in_inference = torch.zeros(4)
    for tensor in (torch.nn.Parameter(torch.zeros(4)), made_in_inference):
        assert describe(tensor).address == tensor.data_ptr()


def test_the_owner_keeps_memory_that_the_tensor_gives_up():
    values = np.zeros(4)
    alive, tensor = weakref.ref(values), torch.from_numpy(values)
    array = describe(tensor)
    tensor.data = torch.zeros(1, dtype=torch.float64)
    del values
    assert alive() is not None
    del array
    assert alive() is None


class Hollow(torch.Tensor):
    """Wraps no memory, like a distributed or traced tensor."""

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


class NoCapsule:
    def __dlpack__(self, **options):
        return b"dltensor"


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.zeros(2, device="meta"), "not on meta"),
        (lambda: torch.eye(2).to_sparse(), "not sparse_coo"),
        (lambda: torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)]), "not nested"),
        (lambda: torch.zeros(2, dtype=torch.complex64).conj().imag, "negated"),
        (lambda: torch.Tensor._make_wrapper_subclass(Hollow, [2]), "Hollow has no memory"),
        (lambda: [1.0], r"torch tensor or an array with __dlpack__, not \[1.0\]"),
        (lambda: np.ndarray, "torch tensor or an array"),
        (lambda: np.zeros(2, dtype=object), "cannot be exported"),
        (lambda: np.zeros(2, dtype=">f4"), "cannot be exported"),
        (NoCapsule, "did not return a fresh DLPack capsule"),
        (lambda: Producer(64, [2], place=(producer.ROCM, 0)), "not on DLPack device 10"),
        (lambda: Producer(64, [2], element=(17, 4, 1)), "not 1 of 4 bits"),
        (lambda: Producer(64, [2], element=(2, 32, 4)), "not 4 of 32 bits"),
        (lambda: Producer(64, [2], flags=producer.COPIED), "exports a copy"),
        (lambda: Producer(64, [2], major=2), "DLPack 2.0"),
    ],
)
def test_what_has_no_plain_memory_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        describe(make())


def test_a_private_npu_format_is_refused(npu):
    npu.tensor.npu_format = Format.FRACTAL_NZ
    with pytest.raises(ValueError, match="private format FRACTAL_NZ"):
        describe(npu.tensor)


# DLPack


class Unversioned:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


class Hidden(Unversioned):
    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


@pytest.mark.parametrize("wrap", [lambda array: array, Unversioned])
@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8", "bool", "complex64"])
def test_a_numpy_view_is_described(wrap, dtype):
    view = np.zeros((6, 8), dtype)[1::2, ::-2]
    expected = (view.ctypes.data, view.shape, view.strides, dtype, view.itemsize, "cpu", True)
    assert describe(wrap(view))[:-1] == expected
    assert open_device(wrap(view)) is CPU


@pytest.mark.parametrize("dtype", DTYPE_BYTES)
def test_dlpack_and_torch_agree(dtype):
    tensor = torch.zeros(4, 6, dtype=getattr(torch, dtype))[1:, ::2]
    assert describe(Hidden(tensor))[:-1] == describe(tensor)[:-1]


def test_a_read_only_array_says_so():
    assert not describe(np.frombuffer(b"abcd", np.uint8)).writable


def test_an_export_lasts_as_long_as_its_description():
    values = np.zeros(4)
    alive, array = weakref.ref(values), describe(values)
    del values
    assert alive() is not None
    del array
    assert alive() is None


def test_an_offset_missing_strides_and_pinned_memory():
    pinned = (producer.CUDA_PINNED, 1)
    array = describe(Producer(4096, [2, 3, 4], byte_offset=6, element=(4, 16, 1), place=pinned))
    assert array[:-1] == (4102, (2, 3, 4), (24, 8, 2), "bfloat16", 2, "cpu", True)


def test_a_foreign_cuda_array_orders_our_stream_after_its_own(gpu):
    def order(ours):
        gpu.device.controls.late_order(ours, gpu.opened.current_stream())

    array = Producer(gpu.address, [SIZE], place=(producer.CUDA, 0), on_stream=order)
    opened = open_device(array)
    assert (opened.name, opened.native) == ("cuda:0", gpu.native)
    with gpu.device.stalled():
        gpu.device.write(gpu.memory, 0, DATA)
        event = opened.native.record(opened.current_stream())
        assert not event.wait(0.05)
    assert event.wait(30)
    assert gpu.device.read(gpu.memory).startswith(DATA)

    gc.collect()
    destroyed = gpu.device.calls("destroy_stream")
    del opened
    assert gpu.device.calls("destroy_stream") == destroyed + 1


def test_neither_torch_nor_numpy_is_imported_for_the_cpu():
    program = (
        "import sys, kvxferd.gate as g; gate = g.get_attention_compute_start_gate();"
        "g.record_attention_compute_start(); assert gate.wait(0);"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


# Events


def test_an_event_comes_after_the_work_queued_before_it(rig):
    for seed in range(20):
        rig.device.write(rig.memory, 0, data := noise(4096, seed))
        event = rig.engine_event()
        assert event.wait(30)
        assert event.reached()
        assert rig.device.read(rig.memory)[:4096] == data


def test_a_wait_times_out_and_lets_other_threads_run(late):
    with ThreadPoolExecutor() as pool:
        with late.device.stalled():
            event = late.engine_event()
            waiting = pool.submit(event.wait, 60)
            assert not event.wait(0.05)
            assert not event.wait(0)
            assert not event.reached()
        assert waiting.result()


def test_a_reused_event_stands_only_for_its_new_point(late):
    assert late.engine_event().wait(30)
    created = late.device.calls("create_event")
    with late.device.stalled():
        assert not late.engine_event().wait(0.02)
        late.finish()  # though the same event is still under way on the engine's stream
    assert late.device.calls("create_event") == created


def test_an_event_ignores_work_queued_after_it(late):
    before = late.engine_event()
    with late.device.stalled():
        after = late.engine_event()
        assert before.wait(30)
        assert not after.reached()


def test_more_events_than_are_kept_for_reuse(rig):
    for _ in range(2):
        events = [rig.engine_event() for _ in range(1500)]
        assert events[-1].wait(30)
        assert all(event.reached() for event in events)


def test_nothing_is_recorded_into_a_graph(rig):
    with rig.device.capturing():
        assert rig.engine_event() is None
    assert rig.engine_event().wait(30)


def test_another_thread_copies_while_a_graph_is_captured(rig):
    def work():
        rig.native.unpin(rig.host_address, SIZE)
        rig.native.pin(rig.host_address, SIZE)
        rig.native.copy_to_device(rig.stream, rig.copies(FIRST_PAGE))
        rig.finish()

    rig.host.write(DATA)
    with rig.device.capturing(), ThreadPoolExecutor() as pool:
        pool.submit(work).result()
    assert rig.device.read(rig.memory).startswith(DATA)


def test_a_thread_on_another_device_finds_its_state_unchanged(late):
    controls = late.device.controls
    with late.device.framework.device(1):
        late.check_both_ways(PIECES["mixed"])
        with late.device.broken(), pytest.raises(RuntimeError):
            late.finish()
        assert (controls.late_device(), controls.late_relaxed()) == (1, False)


def test_a_second_device_has_its_own_context(late):
    with late.device.framework.device(1), open_rig(late.device) as second:
        assert second.opened.name == f"{late.device.kind}:1"
        batches, singles = late.device.calls("batch"), late.device.calls("copy")
        second.check_both_ways(PIECES["scattered"])
        assert (late.device.calls("batch"), late.device.calls("copy")) == (batches + 2, singles)


def test_a_kept_npu_handle_overtakes_the_host_queue_and_a_fresh_one_does_not(npu):
    npu.device.framework.submit_after_seconds = 60
    kept = npu.opened.raw_stream()
    npu.device.write(npu.memory, 0, DATA)
    assert npu.native.record(kept).wait(30)
    assert not npu.device.read(npu.memory).startswith(DATA)
    with npu.device.framework.device(1):
        assert npu.engine_event().wait(30)
    assert npu.device.read(npu.memory).startswith(DATA)


# Streams


def test_no_stream_means_the_current_one(rig):
    device, handle = resolve_stream(None)
    if rig.device.kind == "cpu" and device is not CPU:
        pytest.skip(f"{HARDWARE}another test has started a real accelerator")
    assert (device.native, handle) == (rig.native, rig.opened.current_stream())


def test_a_given_stream_brings_its_own_device(late_device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", late_device.framework.open_stream)
    stream = late_device.framework.open_stream(3, 1)
    names = ("device", "device_index", "device_type", "stream_id")
    generic = types.SimpleNamespace(**{name: getattr(stream, name) for name in names})
    for given in (stream, generic):
        device, handle = resolve_stream(given)
        assert (device.name, handle) == (f"{late_device.kind}:1", stream.handle)


def test_cpu_streams_and_things_that_are_no_stream():
    assert resolve_stream(torch.cpu.current_stream()) == (CPU, 0)
    assert resolve_stream(torch.Stream(device="cpu")) == (CPU, 0)
    for wrong in (0, "cuda", torch.zeros(1)):
        with pytest.raises(ValueError, match="stream must be None or a torch stream"):
            resolve_stream(wrong)


# Copies


@pytest.mark.parametrize("pieces", PIECES.values(), ids=PIECES)
def test_copies_move_exactly_their_bytes(rig, pieces):
    rig.check_both_ways(pieces)


def test_a_copy_that_omits_the_wait_reads_wrong_bytes(late):
    with late.device.stalled():
        late.device.write(late.memory, 0, DATA)
        written = late.engine_event()
        late.native.copy_to_host(late.stream, late.copies(FIRST_PAGE))
        late.finish()
    assert late.host[: len(DATA)] == bytes(len(DATA))
    assert written.wait(30)
    late.native.copy_to_host(late.stream, late.copies(FIRST_PAGE))
    late.finish()
    assert late.host[: len(DATA)] == DATA


def test_a_copy_has_not_landed_before_its_event(late):
    late.host.write(DATA)
    with late.device.copies_stalled():
        late.native.copy_to_device(late.stream, late.copies(FIRST_PAGE))
        landed = late.native.record(late.stream)
        assert late.engine_event().wait(30)
        assert not landed.reached()
        assert not late.device.read(late.memory).startswith(DATA)
    assert landed.wait(30)
    assert late.device.read(late.memory).startswith(DATA)


def test_threads_share_a_device(device):
    start = threading.Barrier(4)

    def work():
        with open_rig(device) as rig:
            start.wait(30)
            rig.check_both_ways(PIECES["mixed"])

    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(work) for _ in range(4)]:
            future.result()


# Failures


def test_a_fault_names_the_call_and_the_error(late):
    pattern = {
        "cuda": r"cu\w+ failed with CUDA_ERROR_ILLEGAL_ADDRESS \(700\)",
        "npu": r"acl\w+ failed with ACL error 507015: an AI core has faulted",
    }[late.device.kind]
    event, spare = late.engine_event(), late.native.create_stream()
    late.device.synchronize()
    with late.device.broken():
        for call in (
            event.reached,
            lambda: event.wait(30),
            late.engine_event,
            late.native.create_stream,
            lambda: late.native.pin(late.host_address, SIZE),
            lambda: _native.DeviceMemory(late.native, SIZE),
            lambda: late.native.copy_to_host(late.stream, late.copies(PIECES["mixed"])),
        ):
            with pytest.raises(RuntimeError, match=pattern):
                call()
        late.native.destroy_stream(spare)
        late.native.unpin(late.host_address, SIZE)


def test_a_fault_ends_a_wait(late):
    with late.device.stalled(), ThreadPoolExecutor() as pool:
        waiting = pool.submit(late.engine_event().wait, 60)
        with late.device.broken(), pytest.raises(RuntimeError):
            waiting.result()


def test_bad_memory_is_an_error(late):
    unpinned = ctypes.create_string_buffer(64)
    good = late.copies(PIECES["one"])
    for bad in (
        (ctypes.addressof(unpinned), late.address, 64, 1, 0),
        (late.host_address, late.address + SIZE - 8, 64, 1, 0),
        (late.host_address, late.address + SIZE - 64, 8, 3, 32),
    ):
        with pytest.raises(RuntimeError, match=r"Memcpy\w+ failed"):
            late.native.copy_to_host(late.stream, [*good, bad])
    late.finish()


def test_the_test_device_notices_memory_unpinned_under_a_copy(late):
    with late.device.copies_stalled():
        late.native.copy_to_host(late.stream, late.copies(FIRST_PAGE))
        late.native.unpin(late.host_address, SIZE)
    late.finish()
    assert b"unpinned under a copy" in late.device.controls.late_take_misuse()


def open_npu(library, index):
    return _native.open_npu(library, index, library, library)


@pytest.mark.parametrize(
    ("open_native", "library", "message"),
    [
        (_native.open_cuda, "libabsent.so", "cannot load libabsent.so .*NVIDIA's driver"),
        (open_npu, "libabsent.so", r"cannot load libabsent.so .*CANN.*set_env\.sh"),
        (_native.open_cuda, "libm.so.6", "libm.so.6 lacks cuGetErrorName"),
        (open_npu, "libm.so.6", "libm.so.6 lacks aclrtGetCurrentContext.*CANN"),
    ],
)
def test_a_missing_library_or_symbol_is_named(open_native, library, message):
    with pytest.raises(RuntimeError, match=message):
        open_native(library, 0)


def test_a_wrong_index_is_named(gpu, npu):
    with pytest.raises(RuntimeError, match="cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"):
        _native.open_cuda(gpu.device.controls.path, 7)
    with pytest.raises(RuntimeError, match="cannot open npu:1 from a thread that is on npu:0"):
        open_npu(npu.device.controls.path, 1)


def test_a_missing_torch_npu_or_cann_is_named(npu, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", None)
        with pytest.raises(ImportError, match=r"need torch_npu: pip install 'torch-npu>="):
            open_device(npu.tensor)
        del sys.modules["torch_npu"]
        (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: no such file')")
        patch.syspath_prepend(tmp_path)
        with pytest.raises(ImportError, match=r"libhccl.so.*CANN.*set_env\.sh"):
            open_device(npu.tensor)


def test_a_host_queue_that_fails_to_drain_is_an_error(npu, monkeypatch):
    monkeypatch.setattr(NpuStream, "npu_stream", 0)
    with pytest.raises(RuntimeError, match="failed to submit the work queued for npu:0"):
        npu.opened.raw_stream()
