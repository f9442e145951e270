"""An array of some other library, which offers nothing but DLPack."""

import ctypes
import struct

CPU, CUDA, CUDA_PINNED, ROCM = 1, 2, 3, 10
COPIED = 2

_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def _buffer(data):
    return ctypes.create_string_buffer(data, len(data))


class Producer:
    """`element` is (type code, bits, lanes). `on_stream` is told of each consumer's stream."""

    def __init__(
        self,
        address,
        shape,
        *,
        strides=None,
        byte_offset=0,
        element=(1, 8, 1),
        place=(CPU, 0),
        flags=0,
        major=1,
        on_stream=None,
    ):
        self._on_stream = on_stream
        self._axes = _buffer(struct.pack(f"{2 * len(shape)}q", *shape, *(strides or shape)))
        axes = ctypes.addressof(self._axes)
        pointers = axes, axes + 8 * len(shape) if strides else 0
        tensor = struct.pack(
            "PiiiBBHPPQ", address, *place, len(shape), *element, *pointers, byte_offset
        )
        self._export = _buffer(struct.pack("IIPPQ", major, 0, 0, 0, flags) + tensor)

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        if stream is not None:
            self._on_stream(stream)
        return _new_capsule(ctypes.addressof(self._export), b"dltensor_versioned", None)
