"""The devices that tests run on: each real one that is present, and else the test device."""

import contextlib
import ctypes
import importlib.util
import weakref

import pytest
import torch

from support.late_device import frameworks, library, vendor

# Starts the reason of a skip that depends on the machine's devices, which CI accepts.
HARDWARE = "hardware: "
one_device = pytest.mark.parametrize("late_device", ["cuda"], indirect=True)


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
    late = True

    def __init__(self, kind):
        self.kind = kind
        self._api = getattr(torch, kind)
        self._reader = self._api.Stream()

    def allocate(self, nbytes):
        memory = super().allocate(nbytes)
        self.synchronize()
        return memory

    def write(self, memory, byte_offset, data):
        source = torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()
        memory[byte_offset : byte_offset + len(data)].copy_(source, non_blocking=True)

    def read(self, memory):
        with self._api.stream(self._reader):
            return memory.cpu().numpy().tobytes()

    def synchronize(self):
        self._api.current_stream().synchronize()

    def stalled(self):
        pytest.skip(f"{HARDWARE}a real {self.kind} cannot be stalled")

    copies_stalled = stalled

    @contextlib.contextmanager
    def capturing(self):
        graph = self._api.CUDAGraph() if self.kind == "cuda" else self._api.NPUGraph()
        counter = self.allocate(1)
        with self._api.graph(graph):
            counter += 1  # an empty graph draws a warning
            yield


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

    def refusing(self, call):
        """Inside the block the library answers a kind of call with "not supported"."""
        return _switched_on(self.controls.late_refuse, call.encode())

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
    misuse = device.controls.late_take_misuse().decode()
    assert not misuse, misuse


def _present(kind):
    if kind == "npu" and importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    return hasattr(torch, kind) and getattr(torch, kind).is_available()


@pytest.fixture(params=["cpu", "cuda", "npu"])
def device(request):
    if request.param == "cpu":
        yield Cpu()
    elif _present(request.param):
        yield RealAccelerator(request.param)
    else:
        with late_accelerator(vendor.NEWEST[request.param]) as device:
            yield device


@pytest.fixture(params=["cuda", "npu"])
def late_device(request):
    """Always the test device, for tests that can prove nothing without its levers."""
    with late_accelerator(vendor.NEWEST[request.param]) as device:
        yield device
