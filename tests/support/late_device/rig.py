"""Device memory, pinned shared memory and a stream, for copies like the device copier's."""

import contextlib
import ctypes
import mmap
import os
import random

from kvxferd._devices import describe, open_device
from kvxferd._memory import sealed_memfd

SIZE = 4 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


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

    def check_both_ways(self, pieces):
        runs = [(at + row * pitch, size) for at, size, rows, pitch in pieces for row in range(rows)]
        content = bytearray(noise(SIZE, seed=1))
        self.device.write(self.memory, 0, content)
        assert self.engine_event().wait(30)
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
}
