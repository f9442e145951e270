"""A rank whose KV is in views of one allocation of its own, on a device."""

from dataclasses import dataclass, field

import numpy as np

from support.kv import CANARY, TOKENS, Worker

HALF = {"dtype": "float16"}  # numpy has no bfloat16
TINY_RING = {"staging": {"ring_bytes": "64KiB"}}
_ITEM_BYTES = 2


@dataclass
class Placement:
    """Axes are letters: layer, plane, block, token, head and dim. Distances are in elements."""

    axes: str = ""  # outermost first; by default as the layout orders them
    gaps: dict = field(default_factory=lambda: {"p": 24})  # after each index of an axis
    offset: int = 3
    flipped: str = ""

    def lay_out(self, sizes, natural):
        """The first element's place, each axis's stride, and the size of the allocation."""
        start, strides, reach = self.offset, {}, 1
        for axis in reversed(self.axes or "lp" + natural):
            strides[axis] = reach + self.gaps.get(axis, 0)
            reach = strides[axis] * sizes[axis]
        for axis in self.flipped:
            start += strides[axis] * (sizes[axis] - 1)
            strides[axis] *= -1
        return start, strides, self.offset + reach + 8


class Numpy:
    """Host memory without torch, in which strides may be negative."""

    def allocate(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def view(self, memory, byte_offset, shape, strides_in_elements, dtype_name):
        strides = [stride * _ITEM_BYTES for stride in strides_in_elements]
        return np.ndarray(shape, dtype_name, memory, byte_offset, strides)

    def write(self, memory, byte_offset, data):
        memory.data[byte_offset : byte_offset + len(data)] = data

    def read(self, memory):
        return memory.tobytes()

    def synchronize(self):
        pass


class StagedWorker(Worker):
    """Its writes are queued on the current stream, and its checks wait for no stream."""

    def __init__(self, socket, device, placement=None, **options):
        self.device = device
        self._placement = placement or Placement()
        super().__init__(socket, **options)

    def _new_cache(self, layout, blocks):
        shape, layers = self.shape, self.shape["layers"] // self.rank.pp_size
        counts = layers, 2, blocks, shape["block_size"], self.heads, shape["head_dim"]
        self._sizes = sizes = dict(zip("lpbthd", counts, strict=True))
        natural = "bthd" if shape["order"] == "NHD" else "bhtd"
        self._start, self._strides, elements = self._placement.lay_out(sizes, natural)
        self._mirror = np.empty(elements * _ITEM_BYTES, np.uint8)
        self.memory = self.device.allocate(len(self._mirror))
        form = [sizes[a] for a in natural], [self._strides[a] for a in natural]
        dtype = shape.get("dtype", "bfloat16")
        tensors = [
            {p: self.device.view(self.memory, self._offset(index, p), *form, dtype) for p in "kv"}
            for index in range(layers)
        ]
        return self.engine.register(layout, tensors)

    def _offset(self, index, plane):
        strides = self._strides
        return (self._start + index * strides["l"] + "kv".index(plane) * strides["p"]) * _ITEM_BYTES

    def _view(self, bytes_, layer, plane):
        """As [blocks, tokens, heads, dim, item bytes]."""
        shape = [*(self._sizes[a] for a in "bthd"), _ITEM_BYTES]
        strides = [*(self._strides[a] * _ITEM_BYTES for a in "bthd"), 1]
        offset = self._offset(layer - self.layers[0], plane)
        return np.ndarray(shape, np.uint8, bytes_, offset, strides)

    def _read(self):
        return np.frombuffer(self.device.read(self.memory), np.uint8)

    def view(self, layer, plane):
        """A snapshot."""
        return self._view(self._read(), layer, plane)

    def reset(self, *requests):
        """Sets the whole allocation, to these requests amid canaries, and waits for that."""
        self._mirror = self._holding(requests)
        self.device.write(self.memory, 0, self._mirror.tobytes())
        self.device.synchronize()

    def write(self, request, table, begin=0, end=TOKENS, layers=None):
        """Touches no other byte, since the device copier may be writing there."""
        touched = np.zeros(len(self._mirror) + 1, np.uint8)
        for layer, plane in self.planes():
            if layers is None or layer in layers:
                view = self._view(self._mirror, layer, plane)
                self._put(view, request, table, begin, end, layer, plane)
                self._view(touched, layer, plane)[self._rows(table, begin, end)] = 1
        edges = np.flatnonzero(np.diff(touched.view(bool), prepend=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            self.device.write(self.memory, start, self._mirror[start:stop].tobytes())

    def assert_holds(self, *requests):
        found, expected = self._read(), self._holding(requests)
        if np.array_equal(found, expected):
            return
        for plane in self.planes():
            differs = self._view(found, *plane) != self._view(expected, *plane)
            wrong = np.argwhere(differs.any(axis=(2, 3, 4)))
            assert not len(wrong), f"{plane}: wrong (block, token) {wrong[:4].tolist()}"
        raise AssertionError(f"wrong between the views: {np.flatnonzero(found != expected)[:4]}")

    def _holding(self, requests):
        bytes_ = np.full_like(self._mirror, CANARY)
        for layer, plane in self.planes():
            for request in requests:
                self._put(self._view(bytes_, layer, plane), *request, layer, plane)
        return bytes_
