"""Finds the memory and the device of the tensors and streams that callers pass."""

import sys
from typing import Any

from kvxferd._core import checks
from kvxferd._devices import cuda, dlpack, npu
from kvxferd._devices.base import CPU, Array, Device

__all__ = ["CPU", "Array", "Device", "describe", "open_device", "resolve_stream"]

# By torch's device type. Each module has `open_device`, `active_index` and `handle_of`.
_ACCELERATORS = {"npu": npu, "cuda": cuda}


def describe(tensor: Any) -> Array:
    """Accepts a torch tensor, or any array with `__dlpack__`."""
    if _is_torch(tensor):
        return _describe_torch(tensor)
    if hasattr(type(tensor), "__dlpack__"):
        return dlpack.describe(tensor)
    raise ValueError(
        f"expected a torch tensor or an array with __dlpack__, not {checks.brief(tensor)}"
    )


def open_device(tensor: Any) -> Device:
    kind, _, index = describe(tensor).place.partition(":")
    if kind == "cpu":
        return CPU
    if not _is_torch(tensor):
        return cuda.open_foreign_device(int(index), tensor)
    device: Device = _ACCELERATORS[kind].open_device(int(index))
    return device


def resolve_stream(stream: Any = None) -> tuple[Device, int]:
    """A torch stream's device, and a handle with the promise of `Device.current_stream`.

    None is the current stream of the accelerator that this process has started, or else the CPU.
    """
    if stream is None:
        for accelerator in _ACCELERATORS.values():
            if (index := accelerator.active_index()) is not None:
                device = accelerator.open_device(index)
                return device, device.current_stream()
        return CPU, 0
    torch = sys.modules.get("torch")
    if torch and isinstance(stream, torch.cpu.Stream):
        return CPU, 0
    kind = stream.device.type if hasattr(stream, "stream_id") else None
    if kind == "cpu":
        return CPU, 0
    if kind not in _ACCELERATORS:
        raise ValueError(
            f"stream must be None or a torch stream on cpu, cuda or npu, not {checks.brief(stream)}"
        )
    accelerator = _ACCELERATORS[kind]
    return accelerator.open_device(stream.device_index), accelerator.handle_of(stream)


def _is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has one of its tensors has imported it
    return torch is not None and isinstance(tensor, torch.Tensor)


def _describe_torch(tensor: Any) -> Array:
    """Not through DLPack, which torch refuses for parameters and, in older releases, for fp8."""
    kind = tensor.device.type
    if kind != "cpu" and kind not in _ACCELERATORS:
        raise ValueError(f"the tensor must be on cpu, cuda or npu, not on {kind}")
    layout = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
    if layout != "strided":
        raise ValueError(f"the tensor must be dense and strided, not {layout}")
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError("the tensor is a negated or conjugated view: its memory has other values")
    if kind == "npu":
        npu.check_format(tensor)
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise ValueError(f"the {type(tensor).__name__} has no memory of its own")
    item_bytes = tensor.element_size()
    return Array(
        address=address,
        shape=tuple(tensor.shape),
        strides=tuple(stride * item_bytes for stride in tensor.stride()),
        dtype=str(tensor.dtype).removeprefix("torch."),
        item_bytes=item_bytes,
        place="cpu" if kind == "cpu" else f"{kind}:{tensor.device.index}",
        writable=True,
        # The storage too, since assigning to `tensor.data` gives the tensor another one.
        owner=(tensor, tensor.untyped_storage()),
    )
