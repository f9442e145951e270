"""Reads the description of an array from a DLPack capsule."""

import ctypes
import math
from typing import Any

from kvxferd._devices.base import Array

_VERSION = (1, 1)
_READ_ONLY, _COPIED = 1, 2
_CPU, _CUDA, _CUDA_PINNED = 1, 2, 3

# By type code. The first have a width in their name, and the others only one width.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class _Tensor(ctypes.Structure):
    """An unversioned capsule starts with this."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: those on ctypes.pythonapi are shared with every other library.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_content = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describe(array: Any) -> Array:
    # The capsule is left unconsumed, so it releases the export when it is dropped.
    capsule = _export(array)
    tensor, flags = _open(capsule)
    if flags & _COPIED:
        raise ValueError("the array exports a copy, not its own memory")
    dtype, item_bytes = _element(tensor)
    shape = tuple(tensor.shape[: tensor.rank])
    if tensor.strides:
        strides = tensor.strides[: tensor.rank]
    else:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(tensor.rank)]
    return Array(
        address=tensor.data + tensor.byte_offset,
        shape=shape,
        strides=tuple(stride * item_bytes for stride in strides),
        dtype=dtype,
        item_bytes=item_bytes,
        place=_place(tensor),
        writable=not flags & _READ_ONLY,
        owner=(array, capsule),
    )


def _export(array: Any) -> object:
    try:
        try:
            return array.__dlpack__(max_version=_VERSION, copy=False)
        except TypeError:  # a producer from before DLPack 1.0
            return array.__dlpack__()
    except (BufferError, RuntimeError, TypeError) as error:
        raise ValueError(f"the array cannot be exported through DLPack: {error}") from error


def _open(capsule: object) -> tuple[_Tensor, int]:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_content(capsule, b"dltensor")), 0
    if not _is_named(capsule, b"dltensor_versioned"):
        raise ValueError("the array's __dlpack__ did not return a fresh DLPack capsule")
    export = _Versioned.from_address(_content(capsule, b"dltensor_versioned"))
    if export.major != _VERSION[0]:
        raise ValueError(f"the array uses DLPack {export.major}.{export.minor}, and not 1.x")
    return export.tensor, export.flags


def _element(tensor: _Tensor) -> tuple[str, int]:
    if tensor.lanes != 1 or tensor.bits % 8:
        raise ValueError(
            f"an element must be one value of whole bytes, not {tensor.lanes} of {tensor.bits} bits"
        )
    family = _FAMILIES.get(tensor.type_code, f"dlpack_type{tensor.type_code}_")
    return _NAMES.get(tensor.type_code, f"{family}{tensor.bits}"), tensor.bits // 8


def _place(tensor: _Tensor) -> str:
    if tensor.device_type in (_CPU, _CUDA_PINNED):
        return "cpu"
    if tensor.device_type == _CUDA:
        return f"cuda:{tensor.device_index}"
    raise ValueError(f"the array must be on cpu or cuda, not on DLPack device {tensor.device_type}")
