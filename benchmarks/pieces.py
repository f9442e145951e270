"""A device's staged copies by the size of their pieces, beside one contiguous pinned copy.

Frames go to the device in batches, as the device copier gives them when it has a backlog. No daemon
takes part, since its own copy would set the pace.
"""

import contextlib
import ctypes
import mmap
import random
import statistics
from collections.abc import Iterator

import torch

from benchmarks.accelerator_rows import PIECE_BYTES
from kvxferd import _native
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._devices import open_device

_BYTES = 60 << 20
_BATCH_BYTES = 5 * (512 << 10)  # with the default ring
_STREAMS = 2  # of the device copier, for each direction
_BLOCK_TOKENS = 16
_REPEATS = 7

_Batches = list[list[tuple[int, int, int, int, int]]]


def measure(kind: str) -> dict[str, float]:
    """In GB/s, under `WAY_PIECE` and `WAY_PIECE_contiguous`."""
    cache = torch.zeros(2 * _BYTES, dtype=torch.uint8, device=kind)
    device, figures = open_device(cache).native, {}
    with _pinned(device) as (host, streams):
        whole = [[(host.data_ptr(), cache.data_ptr(), _BYTES, 1, 0)]]
        for piece in PIECE_BYTES:
            batches, rows = _scattered(piece, host.data_ptr(), cache.data_ptr())
            for way in ("to_host", "to_device"):
                for memory in (cache, host):
                    memory.view(torch.int32).random_()
                getattr(torch, kind).synchronize()
                _native.time_copies(device, streams, way == "to_host", batches)
                if not torch.equal(cache.view(-1, piece)[rows.to(kind)].flatten().cpu(), host):
                    raise WrongBytesError(f"pieces of {piece} bytes went wrong on their way {way}")
                runs = [
                    [_native.time_copies(device, streams, way == "to_host", each) for each in pair]
                    for pair in [(batches, whole)] * _REPEATS
                ]
                for name, seconds in zip(("", "_contiguous"), zip(*runs, strict=True), strict=True):
                    figures[f"{way}_{piece}{name}"] = _BYTES / 1e9 / statistics.median(seconds)
    return figures


@contextlib.contextmanager
def _pinned(device: _native.Device) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Shared memory, as the ring is, and streams."""
    memory = mmap.mmap(-1, _BYTES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    device.pin(address, _BYTES)
    streams = [device.create_stream() for _ in range(_STREAMS)]
    try:
        yield torch.frombuffer(memory, dtype=torch.uint8), streams
    finally:
        for stream in streams:
            device.destroy_stream(stream)
        device.unpin(address, _BYTES)


def _scattered(piece: int, host: int, cache: int) -> tuple[_Batches, torch.Tensor]:
    """Half of each of the cache's blocks, which come in no order. A piece under 4 KiB is some heads
    of a token, so a block has 16. Also returns the pieces' numbers in the cache."""
    rows = _BLOCK_TOKENS if piece < 4096 else 1
    size = rows * piece
    blocks = random.Random(0).sample(range(_BYTES // size), _BYTES // size)
    copies = [
        (host + index * size, cache + 2 * block * size, piece, rows, 2 * piece)
        for index, block in enumerate(blocks)
    ]
    step = _BATCH_BYTES // size
    numbers = 2 * (torch.tensor(blocks)[:, None] * rows + torch.arange(rows))
    return [copies[at : at + step] for at in range(0, len(copies), step)], numbers.flatten()
