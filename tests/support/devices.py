"""The devices that tests run on: each real one that is present, and else the test device."""

import contextlib
import ctypes
import importlib.util
import threading
import weakref

import pytest
import torch

from kvxferd._devices import cuda, npu
from support.cuda_stall import CudaStall
from support.late_device import frameworks, library, vendor

# Starts the reason of a skip that depends on the machine's devices, which CI accepts.
HARDWARE = "hardware: "
one_device = pytest.mark.parametrize("late_device", ["cuda"], indirect=True)
_PINNED_BYTES = 64 << 20


def _view(bytes_, byte_offset, shape, strides, dtype_name):
    dtype = getattr(torch, dtype_name)
    count, misaligned = divmod(byte_offset, dtype.itemsize)
    assert not misaligned, "torch cannot start a tensor in the middle of an element"
    whole = len(bytes_) - len(bytes_) % dtype.itemsize
    return bytes_[:whole].view(dtype).as_strided(shape, strides, count)


class Cpu:
    kind = "cpu"
    late = False

    def allocate(self, nbytes):
        return torch.zeros(nbytes, dtype=torch.uint8, device=self.kind)

    def view(self, memory, byte_offset, shape, strides_in_elements, dtype_name):
        return _view(memory, byte_offset, shape, strides_in_elements, dtype_name)

    def write(self, memory, byte_offset, data):
        """Queued on the calling thread's current stream."""
        memory.numpy().data[byte_offset : byte_offset + len(data)] = bytes(data)

    def read(self, memory):
        """What the memory holds now, without waiting for any stream."""
        return memory.numpy().tobytes()

    def synchronize(self):
        """Waits for the current stream, and not for anybody's copies."""

    def stalled(self):
        """Until the block is left, the current stream runs nothing that is queued inside it."""
        return contextlib.nullcontext()

    def copies_stalled(self):
        """As `stalled`, for all the streams that come from `create_stream`."""
        return contextlib.nullcontext()

    def broken(self):
        """Inside the block every call fails, as after a fault."""
        pytest.skip(f"{HARDWARE}a real {self.kind} cannot be made to fail")

    def capturing(self):
        """Inside the block the current stream is captured into a graph."""
        pytest.skip(f"{HARDWARE}a real {self.kind} has no graphs")


class RealAccelerator(Cpu):
    """While the current stream is stalled, only `synchronize` and `capturing` wait for it."""

    late = True

    def __init__(self, kind):
        self.kind = kind
        self._api = getattr(torch, kind)
        self._side = self._api.Stream()
        self._allocations = []  # torch would give a freed one away with writes to it still queued
        # Pinned once, since pinning may wait for the device.
        self._pinned = torch.empty(_PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
        self._pinned_used = 0
        self._lock = threading.Lock()
        self._stall = CudaStall() if kind == "cuda" else None
        self.allocate(1)  # loading a kernel for its first use waits for every stream

    def allocate(self, nbytes):
        with self._api.stream(self._side):
            self._allocations.append(memory := super().allocate(nbytes))
        self._side.synchronize()
        return memory

    def write(self, memory, byte_offset, data):
        data = bytes(data)
        with self._lock:
            if self._pinned_used + len(data) > _PINNED_BYTES:
                self._api.synchronize()
                self._pinned_used = 0
            source = self._pinned[self._pinned_used :][: len(data)]
            self._pinned_used += len(data)
            source.numpy().data[:] = data
            memory[byte_offset : byte_offset + len(data)].copy_(source, non_blocking=True)

    def read(self, memory):
        with self._api.stream(self._side):
            return memory.cpu().numpy().tobytes()

    def synchronize(self):
        self._api.current_stream().synchronize()

    def stalled(self):
        if self._stall is None:
            pytest.skip(f"{HARDWARE}a real {self.kind} cannot be stalled")
        return self._stall.holding(self._api.current_stream().cuda_stream)

    def copies_stalled(self):
        pytest.skip(f"{HARDWARE}only the test device can stall kvxferd's own streams")

    @contextlib.contextmanager
    def capturing(self):
        graph = self._api.CUDAGraph() if self.kind == "cuda" else self._api.NPUGraph()
        counter = self.allocate(1).add_(1)  # which loads the kernel outside the capture
        with self._api.graph(graph):
            counter.add_(1)  # an empty graph draws a warning
            yield

    def __getattr__(self, name):
        if name in ("calls", "controls", "framework", "growth", "refusing"):
            pytest.skip(f"{HARDWARE}only the test device has `{name}`")
        raise AttributeError(name)

    def close(self):
        """Also raises a fault that the test has caused."""
        self._api.synchronize()


class LateMemory:
    def __init__(self, controls, size, index):
        self.size, self.index = size, index
        self.address = controls.late_allocate(size, index)
        weakref.finalize(self, controls.late_free, self.address)


class LateAccelerator:
    """The methods of `Cpu`, and some levers that only the test device has."""

    late = True

    def __init__(self, kind, controls):
        self.kind = kind
        self.controls = controls
        self.framework = frameworks.FRAMEWORKS[kind](controls)

    def allocate(self, nbytes):
        return LateMemory(self.controls, nbytes, self.framework.current_device())

    def view(self, memory, byte_offset, shape, strides_in_elements, dtype_name):
        bytes_ = torch.empty(memory.size, dtype=torch.uint8, device="meta")
        view = _view(bytes_, byte_offset, shape, strides_in_elements, dtype_name)
        place = frameworks.Place(self.kind, memory.index)
        return view.as_subclass(frameworks.tensor_type(place, memory))

    def write(self, memory, byte_offset, data):
        assert 0 <= byte_offset <= memory.size - len(data)
        stream, data = self.framework.current_stream(memory.index).handle, bytes(data)
        self.framework.launch(
            memory.index,
            lambda: self.controls.late_write(stream, memory.address, byte_offset, data, len(data)),
        )

    def read(self, memory):
        out = ctypes.create_string_buffer(memory.size)
        self.controls.late_read(memory.address, out)
        return out.raw

    def synchronize(self):
        self.controls.late_synchronize(self._drained_stream())

    def stalled(self):
        return _switched_on(self.controls.late_stall, self._drained_stream())

    def copies_stalled(self):
        return _switched_on(self.controls.late_stall_copies)

    def broken(self):
        return _switched_on(self.controls.late_break)

    @contextlib.contextmanager
    def capturing(self):
        """As in torch, the capture has a stream of its own."""
        stream = self.framework.open_stream(15, self.framework.current_device())
        with self.framework.stream(stream), _switched_on(self.controls.late_capture, stream.handle):
            yield
            self._drained_stream()

    @contextlib.contextmanager
    def refusing(self, *calls):
        """Inside the block these kinds of call fail, most of them with "not supported"."""
        with contextlib.ExitStack() as stack:
            for call in calls:
                stack.enter_context(_switched_on(self.controls.late_refuse, call.encode()))
            yield

    def growth(self, *calls):
        """Returns a function that counts these kinds of call from now on."""
        before = sum(map(self.calls, calls))
        return lambda: sum(map(self.calls, calls)) - before

    def calls(self, call):
        return self.controls.late_calls(call.encode())

    def _drained_stream(self):
        self.framework.drain(self.framework.current_device())
        return self.framework.current_stream().handle


@contextlib.contextmanager
def _switched_on(switch, *subject):
    switch(*subject, True)
    try:
        yield
    finally:
        switch(*subject, False)


@contextlib.contextmanager
def late_accelerator(wheel, old=False):
    """Fails at the end if the device saw a misuse that real ones do not report."""
    device = LateAccelerator(wheel.kind, library.load(wheel, old))
    with pytest.MonkeyPatch.context() as patch:
        device.framework.install(patch)
        yield device
    misuse, at_fault = device.controls.late_take_misuse().decode(), device.controls.late_reset()
    assert not misuse, misuse
    assert not at_fault, "a copy or a kernel has failed on the device"


@contextlib.contextmanager
def newly_opened(wheel):
    """An opened device remembers what it was refused, so this one is shared with no other test."""
    forget = {"cuda": cuda, "npu": npu}[wheel.kind]._open_native.cache_clear
    forget()
    try:
        with late_accelerator(wheel) as device:
            yield device
    finally:
        forget()


@pytest.fixture(params=["cuda", "npu"])
def unshared_device(request):
    with newly_opened(vendor.NEWEST[request.param]) as device:
        yield device


def present(kind):
    if kind == "npu" and importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    return hasattr(torch, kind) and getattr(torch, kind).is_available()


def _accelerator(request, real):
    """`make device-check` chooses for all tests, and so never takes the test device unasked."""
    kind = request.param
    if checked := request.config.getoption("--checked-device", None):
        real = checked != "test"
    if not real:
        return late_accelerator(vendor.NEWEST[kind])
    assert present(kind), f"torch sees no {kind} device"
    return contextlib.closing(RealAccelerator(kind))


@pytest.fixture(params=["cpu", "cuda", "npu"])
def device(request):
    if request.param == "cpu":
        yield Cpu()
    else:
        with _accelerator(request, real=present(request.param)) as device:
            yield device


@pytest.fixture(params=["cuda", "npu"])
def late_device(request):
    """The test device, for tests that can prove nothing without its levers.

    Under `make device-check` it is the real one, and a lever that it lacks skips the test.
    """
    with _accelerator(request, real=False) as device:
        yield device
