"""LMCache's disk back end, with direct I/O, in a process of its own."""

import asyncio
import os
import threading
import time

import torch
from lmcache.utils import CacheEngineKey
from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache.v1.memory_management import MemoryFormat
from lmcache.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.v1.storage_backend.local_disk_backend import LocalDiskBackend

from benchmarks.local_rank import LAYERS
from kvxferd._cli.bench.rig import WrongBytesError

_PAGE = 4096


class Reader:
    def __init__(self, folder: str, chunks: int, blocks: int, threads: int) -> None:
        shape, dtype = torch.Size((2, LAYERS, 16 * blocks, 1024)), torch.bfloat16
        self._saved = torch.empty((chunks, *shape), dtype=torch.int16).random_()
        self._cache = torch.zeros_like(self._saved)
        memory = torch.zeros(self._saved.nbytes + _PAGE, dtype=torch.uint8)
        memory = memory[-memory.data_ptr() % _PAGE :][: self._saved.nbytes]
        extra = {"use_odirect": True, "disk_io_threads": threads}
        config = LMCacheEngineConfig.from_defaults(
            local_cpu=False, local_disk=folder, max_local_disk_size=1, extra_config=extra
        )
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        host = LocalCPUBackend(config, memory_allocator=TensorMemoryAllocator(memory))
        self._disk = LocalDiskBackend(config, loop, host, "cpu")
        self._keys = [CacheEngineKey("bench", 1, 0, number, dtype) for number in range(chunks)]
        for key, saved in zip(self._keys, self._saved, strict=True):
            chunk = host.allocate(shape, dtype, MemoryFormat.KV_2LTD)
            chunk.tensor.view(torch.int16).copy_(saved)
            self._disk.submit_put_task(key, chunk)
            chunk.ref_count_down()
        while not all(map(self._disk.contains, self._keys)):
            time.sleep(0.01)
        os.sync()

    def load(self) -> float:
        """One plain copy for each chunk stands for its way into the engine's blocks."""
        self._cache.zero_()
        began = time.monotonic()
        chunks = self._disk.batched_get_blocking(self._keys)
        for blocks, chunk in zip(self._cache, chunks, strict=True):
            blocks.copy_(chunk.tensor.view(torch.int16))
            chunk.ref_count_down()
        seconds = time.monotonic() - began
        if not torch.equal(self._cache, self._saved):
            raise WrongBytesError("LMCache has not given what was saved")
        return seconds
