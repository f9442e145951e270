"""Ascend NPUs, and the streams that torch_npu uses on them."""

import functools
import sys
from typing import Any

from kvxferd import _native
from kvxferd._devices.base import Device

LIBRARY, OPERATORS, TORCH_NPU = "libascendcl.so", "libopapi.so", "libtorch_npu.so"

# The storage formats in which strides tell where an element is. The others are tiled or permuted.
PLAIN_FORMATS = {"NCHW": 0, "ND": 2, "NCDHW": 30}


def _require_torch_npu() -> None:
    try:
        import torch_npu  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            raise ImportError(
                "NPU tensors need torch_npu: pip install 'torch-npu>=2.10'"
            ) from error
        raise ImportError(
            f"torch_npu does not load ({error}): it needs CANN, with its set_env.sh sourced"
        ) from error


@functools.cache
def _open_native(library: str, index: int) -> _native.Device:
    import torch_npu

    # The native side adopts this thread's context. Entering the block may leave that unset.
    with torch_npu.npu.device(index):
        torch_npu.npu.set_device(index)
        return _native.open_npu(library, index, OPERATORS, TORCH_NPU)


@functools.cache
def _behind_task_queue(native: _native.Device) -> dict[int, int | None]:
    """By torch's id of a stream, since even asking for its handle waits for the queue."""
    return {}


def open_device(index: int) -> Device:
    _require_torch_npu()
    import torch_npu

    native = _open_native(LIBRARY, index)
    handles = _behind_task_queue(native)

    def raw_stream() -> int:
        return _drain(index, torch_npu.npu.current_stream(index))

    def current_stream() -> int:
        if torch_npu.npu.current_device() != index:  # a task would join that device's queue
            return raw_stream()
        stream_id = torch_npu.npu.current_stream(index).stream_id
        if stream_id not in handles:
            handles[stream_id] = native.behind_task_queue(raw_stream())
        return handles[stream_id] or raw_stream()

    return Device(f"npu:{index}", native, current_stream, raw_stream)


def active_index() -> int | None:
    """The calling thread's device, unless asking for it would start the NPU."""
    torch_npu = sys.modules.get("torch_npu")
    return torch_npu.npu.current_device() if torch_npu and torch_npu.npu.is_initialized() else None


def handle_of(stream: Any) -> int:
    import torch_npu

    if not hasattr(type(stream), "npu_stream"):  # a generic one, as from torch.accelerator
        stream = torch_npu.npu.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        )
    return _drain(stream.device_index, stream)


def _drain(index: int, stream: Any) -> int:
    """Operators wait in a host queue, and an event recorded through ACL would overtake them.

    Reading `npu_stream` submits that queue: the current device's, whichever the stream is on.
    """
    import torch_npu

    with torch_npu.npu.device(index):
        handle = int(stream.npu_stream)
    if not handle:
        raise RuntimeError(f"torch_npu failed to submit the work queued for npu:{index}")
    return handle


def check_format(tensor: Any) -> None:
    _require_torch_npu()
    import torch_npu

    found = torch_npu.get_npu_format(tensor)
    if found not in PLAIN_FORMATS.values():
        raise ValueError(
            f"the tensor is stored in the NPU's private format {found!s}, which strides do not "
            f"describe: allocate it as ND"
        )
