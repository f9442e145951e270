"""What torch.cuda and torch_npu do above the vendors' libraries, as far as kvxferd can tell."""

import contextlib
import ctypes
import enum
import importlib.machinery
import sys
import threading
import types
from typing import NamedTuple

import torch

from kvxferd._devices import cuda, npu


class Place(NamedTuple):
    """As torch.device, which knows no "npu" without torch_npu."""

    type: str
    index: int


class Format(enum.IntEnum):
    ND = 2
    FRACTAL_NZ = 29

    def __str__(self):
        return self.name


class Framework:
    """Each thread has a current device, and on each device a current stream."""

    def __init__(self, library):
        self._library = library
        self._thread = threading.local()

    def is_initialized(self):
        return True

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def set_device(self, device):
        self._thread.device = device
        self._library.late_set_device(device)

    @contextlib.contextmanager
    def device(self, device):
        """Like the real one, it makes no context if the device is already the current one."""
        before = self.current_device()
        if before != device:
            self.set_device(device)
        try:
            yield
        finally:
            if before != device:
                self.set_device(before)

    def current_stream(self, device=None):
        device = self.current_device() if device is None else device
        return self.open_stream(vars(self._thread).get(f"stream_{device}", 0), device)

    def open_stream(self, stream_id, device_index, device_type=None):
        stream = self.stream_type(self, stream_id, device_index)
        self._library.late_open_stream(stream.handle, device_index)
        return stream

    @contextlib.contextmanager
    def stream(self, stream):
        name = f"stream_{stream.device_index}"
        before = vars(self._thread).get(name, 0)
        setattr(self._thread, name, stream.stream_id)
        try:
            yield
        finally:
            setattr(self._thread, name, before)

    def launch(self, device, operator):
        operator()

    def drain(self, device):
        pass


class Stream:
    device_type = None

    def __init__(self, framework, stream_id, device_index):
        self._framework = framework
        self.stream_id, self.device_index = stream_id, device_index
        self.device = Place(framework.kind, device_index)
        self.handle = framework.first_handle + 16 * device_index + stream_id


class CudaStream(Stream):
    @property
    def cuda_stream(self):
        return self.handle


class NpuStream(Stream):
    @property
    def npu_stream(self):
        self._framework.drains += 1
        self._framework.drain(self._framework.current_device())
        return self.handle


class TorchCuda(Framework):
    kind = "cuda"
    stream_type = CudaStream
    first_handle = 0  # torch works on the legacy default stream

    def install(self, patch):
        patch.setattr(cuda, "LIBRARY", self._library.path)
        for name in ("is_initialized", "current_device", "current_stream"):
            patch.setattr(torch.cuda, name, getattr(self, name))
        patch.delitem(sys.modules, "torch_npu", raising=False)


class TorchNpu(Framework):
    """Operators wait in a queue for each device, until a thread submits them to their streams."""

    kind = "npu"
    stream_type = NpuStream
    first_handle = 0x100
    FUNCTIONS = ("is_initialized", "current_device", "set_device", "device", "current_stream")

    def __init__(self, library):
        super().__init__(library)
        self.submit_after_seconds = 0.02
        self.drains = 0  # times that a caller has waited for a queue
        self.drops_tasks = False  # as after an operator's error
        self._lock = threading.Lock()
        self._queues = {}

    def launch(self, device, operator):
        with self._lock:
            if device not in self._queues:
                timer = threading.Timer(self.submit_after_seconds, self.drain, [device])
                self._queues[device] = timer, []
                timer.start()
            self._queues[device][1].append(operator)

    def drain(self, device):
        with self._lock:
            if device in self._queues:
                timer, operators = self._queues.pop(device)
                timer.cancel()
                for operator in operators:
                    operator()

    def _enqueue(self, task):
        run, dropped = self._library.late_run_task, self.drops_tasks
        self.launch(self.current_device(), lambda: run(ctypes.c_size_t(task), dropped))

    def install(self, patch):
        if hasattr(self._library, "late_set_task_queue"):
            # The library keeps it alive, for a rank that outlasts its test.
            self._library.enqueue = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(self._enqueue)
            self._library.late_set_task_queue(self._library.enqueue)
        module = types.ModuleType("torch_npu")
        module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
        functions = {name: getattr(self, name) for name in self.FUNCTIONS}
        module.npu = types.SimpleNamespace(Stream=self.open_stream, **functions)
        module.get_npu_format = lambda tensor: getattr(tensor, "npu_format", Format.ND)
        patch.setitem(sys.modules, "torch_npu", module)
        for name in ("LIBRARY", "OPERATORS", "TORCH_NPU"):
            patch.setattr(npu, name, self._library.path)


FRAMEWORKS = {"cuda": TorchCuda, "npu": TorchNpu}


def tensor_type(place, memory):
    """Meta tensors of this type, and all their views, claim to lie in the memory."""

    class LateTensor(torch.Tensor):
        device = place

        def data_ptr(self):
            return memory.address + self.storage_offset() * self.element_size()

    return LateTensor
