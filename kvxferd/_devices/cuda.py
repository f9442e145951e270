"""NVIDIA GPUs, and the streams that torch or another library uses on them."""

import functools
import sys
import weakref
from typing import Any

from kvxferd import _native
from kvxferd._devices.base import Device

LIBRARY = "libcuda.so.1"


@functools.cache
def _open_native(library: str, index: int) -> _native.Device:
    return _native.open_cuda(library, index)


def open_device(index: int) -> Device:
    import torch

    def current_stream() -> int:
        return int(torch.cuda.current_stream(index).cuda_stream)

    return Device(f"cuda:{index}", _open_native(LIBRARY, index), current_stream, current_stream)


def open_foreign_device(index: int, array: Any) -> Device:
    """For an array that is not torch's.

    DLPack does not tell the producer's stream, but each export makes one of ours wait for it.
    """
    native = _open_native(LIBRARY, index)
    ours = native.create_plain_stream()

    def current_stream() -> int:
        array.__dlpack__(stream=ours)
        return ours

    weakref.finalize(current_stream, native.destroy_stream, ours)
    return Device(f"cuda:{index}", native, current_stream, current_stream)


def active_index() -> int | None:
    """The calling thread's device, unless asking for it would start CUDA."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def handle_of(stream: Any) -> int:
    if not hasattr(stream, "cuda_stream"):  # a generic one, as from torch.accelerator
        stream = sys.modules["torch"].cuda.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        )
    return int(stream.cuda_stream)
