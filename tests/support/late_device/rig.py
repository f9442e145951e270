"""Device memory, pinned shared memory and a stream, for copies like the device copier's."""

import contextlib
import ctypes
import functools
import mmap
import os
import random

from kvxferd import _native
from kvxferd._devices import describe, open_device
from kvxferd._memory import sealed_memfd

SIZE = 4 << 20


@functools.lru_cache(8)
def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def runs_of(pieces):
    return [(at + row * pitch, size) for at, size, rows, pitch in pieces for row in range(rows)]


class Rig:
    def __init__(self, device):
        self.device = device
        self.memory = device.allocate(SIZE)
        self.tensor = device.view(self.memory, 0, [SIZE], [1], "uint8")
        self.address = describe(self.tensor).address
        self.opened = open_device(self.tensor)
        self.native = self.opened.native
        fd = sealed_memfd("ring", SIZE)
        self.host = mmap.mmap(fd, SIZE)
        os.close(fd)
        self.host_address = ctypes.addressof(ctypes.c_char.from_buffer(self.host))
        self.native.pin(self.host_address, SIZE)
        self.stream = self.native.create_stream()

    def close(self):
        self.native.destroy_stream(self.stream)
        self.native.unpin(self.host_address, SIZE)

    def engine_event(self):
        return self.native.record(self.opened.current_stream())

    def copies(self, pieces):
        """Pieces are (device offset, bytes, rows, pitch), and lie back to back on the host."""
        copies, host = [], self.host_address
        for offset, size, rows, pitch in pieces:
            copies.append((host, self.address + offset, size, rows, pitch))
            host += size * rows
        return copies

    def finish(self):
        assert self.native.record(self.stream).wait(30)

    def fill(self, seed=1):
        self.device.write(self.memory, 0, content := bytearray(noise(SIZE, seed)))
        assert self.engine_event().wait(30)
        return content

    def check_both_ways(self, pieces):
        runs, content = runs_of(pieces), self.fill()
        self.host[:] = bytes(SIZE)
        self.native.copy_to_host(self.stream, self.copies(pieces))
        self.finish()
        gathered = b"".join(content[at : at + size] for at, size in runs)
        assert same(self.host[:], gathered.ljust(SIZE, b"\0"))

        self.host[:] = noise(SIZE, seed=2)
        self.native.copy_to_device(self.stream, self.copies(pieces))
        self.finish()
        self.host.seek(0)
        for at, size in runs:
            content[at : at + size] = self.host.read(size)
        assert same(self.device.read(self.memory), content)


def same(left, right):
    """Keeps pytest from printing megabytes."""
    return left == right


def open_rig(device):
    return contextlib.closing(Rig(device))


PIECES = {
    "nothing": [],
    "one": [(3, 1001, 1, 0)],
    "empty": [(0, 0, 1, 0), (64, 8, 0, 16), (128, 8, 1, 0)],
    "scattered": [(4096 * block + 1, 777, 1, 0) for block in (9, 2, 30, 4)],
    "pitched": [(5, 48, 100, 256), (1 << 20, 7, 3, 8)],
    "mixed": [(0, 100, 1, 0), (1000, 16, 9, 64), (5000, 300, 1, 0)],
    "wide pitch": [(11, 513, 3, (1 << 20) + 64)],
    "several batches": [(64 * block, 40, 1, 0) for block in reversed(range(2 * 4096 + 2))],
    "heads": [(8192 * block + 256, 256, 16, 512) for block in (70, 3, 41, 4, 200)],
    "with scales": [(1024 * i, 4 if i % 20 == 9 else 992, 1, 0) for i in reversed(range(99))],
    "all of it": [(4096 * block, 4096, 1, 0) for block in reversed(range(SIZE // 4096))],
    "small and one long": [(1 << 20, (2 << 20) + 32, 1, 0), (0, 32, 9000, 96)],
}


def frame_of(piece_bytes, frame_bytes=512 << 10):
    """Pieces of one size, in no order, as a paged cache has them."""
    places = random.Random(0).sample(range(SIZE // piece_bytes), frame_bytes // piece_bytes)
    return [(place * piece_bytes, piece_bytes, 1, 0) for place in places]


def features_lacking(rig):
    return [feature for feature, _, _ in rig.opened.fallbacks()]


class Frames:
    """A packer on the rig's stream, and device memory for its frames."""

    def __init__(self, rig, size=SIZE + 4096):
        self.rig = rig
        self.memory = _native.DeviceMemory(rig.native, size)
        self.packer = rig.native.open_packer(rig.stream)

    def copies(self, pieces, at=0):
        shift = self.memory.address + at - self.rig.host_address
        return [(host + shift, *rest) for host, *rest in self.rig.copies(pieces)]

    def read(self, at, size):
        self.rig.native.copy_to_host(self.rig.stream, self._whole(at, size))
        self.rig.finish()
        return self.rig.host[:size]

    def write(self, at, data):
        self.rig.host[: len(data)] = data
        self.rig.native.copy_to_device(self.rig.stream, self._whole(at, len(data)))
        self.rig.finish()

    def checksum(self, data, at=0):
        self.write(at, data)
        self.packer.sum(self.memory.address + at, len(data), 0)
        self.rig.finish()
        return self.packer.checksum(0)

    def _whole(self, at, size):
        return [(self.rig.host_address, self.memory.address + at, size, 1, 0)]
