"""Stands in for MemCache, whose client does not start without an Ascend driver.

Objects are files, in the folder that the config file names. While `down` exists there every call
fails, and while `hold` does, only the start of an object can be read. A lease keeps an object's
bytes readable. A file `KEY.only-ssd` or `KEY.also-ssd` says where an object lies, and only one in
memory gets a lease. test_memcache.py holds this to the published package.
"""

import contextlib
import ctypes
import os
import time
from pathlib import Path

G2H, H2G = 2, 3
_FAILED, _NO_SUCH_KEY, _NO_SUCH_LEASE = -1, -3102, -3106
_OFFSET_BITS = 32
_DRAM, _SSD, _NO_ADDRESS = 1, 2, (1 << 64) - 1


class KeyInfo:
    def __init__(self, size, places, media):
        self._size, self._places, self._media = size, places, media

    def size(self):
        return self._size

    def gva_list(self):
        return self._places

    def type_list(self):
        return self._media


class DistributedObjectStore:
    def init(self, device_id, init_bm=True):
        self._folder = Path(Path(os.environ["MMC_LOCAL_CONFIG_PATH"]).read_text())
        self._registered, self._leased = [], {}
        self._keys, self._unfinished = [None], {}
        return _FAILED * self._is("down")

    def register_buffer(self, buffer_ptr, size):
        self._registered.append(range(buffer_ptr, buffer_ptr + size + 1))
        return 0

    def batch_is_exist(self, keys):
        return [_FAILED if self._is("down") else int(self._is(key)) for key in keys]

    def batch_alloc(self, keys, sizes, media=1, leaseTtlMs=0):
        if self._is("down"):
            return [0] * len(keys)
        self._unfinished |= {key: bytearray(size) for key, size in zip(keys, sizes, strict=True)}
        return [self._place(key) for key in keys]

    def batch_write_finish(self, keys, res):
        for key, status in zip(keys, res, strict=True):
            data, partial = self._unfinished.pop(key), self._folder / f"{os.getpid()}.partial"
            if status == 0:
                partial.write_bytes(data)
                partial.replace(self._folder / key)
        return [0] * len(keys)

    def batch_add_lease(self, keys, leaseTtlMs=0):
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                if not self._is(f"{key}.only-ssd"):
                    self._leased[key] = (self._folder / key).read_bytes()
        return [0 if key in self._leased else _NO_SUCH_KEY for key in keys]

    def batch_remove_lease(self, keys):
        held = [self._leased.pop(key, None) for key in keys]
        return _NO_SUCH_LEASE if None in held else 0

    def batch_get_key_info(self, keys, flag=1):
        return [self._info(key) for key in keys]

    def batch_copy(self, gva_ptrs, buffer_ptrs, sizes, direct=1, flag=0):
        time.sleep(0.3 * self._is("slow"))
        for place, address, size in zip(gva_ptrs, buffer_ptrs, sizes, strict=True):
            number, offset = divmod(place, 1 << _OFFSET_BITS)
            key = self._keys[number]
            assert any(address in known and address + size in known for known in self._registered)
            while offset and self._is("hold"):
                time.sleep(0.01)
            if self._is("down"):
                return _FAILED
            if direct == H2G:
                self._unfinished[key][offset : offset + size] = ctypes.string_at(address, size)
            else:
                data = self._leased[key][offset : offset + size]
                assert (direct, len(data)) == (G2H, size)
                ctypes.memmove(address, data, size)
        return 0

    def batch_get_into(self, keys, buffer_ptrs, sizes, direct=2):
        statuses = []
        for key, address, size in zip(keys, buffer_ptrs, sizes, strict=True):
            data = (self._folder / key).read_bytes() if self._is(key) else b""
            assert direct == G2H
            statuses.append(0 if len(data) == size else _FAILED)
            ctypes.memmove(address, data, min(len(data), size))
        return statuses

    def remove_batch(self, keys):
        statuses = [0 if self._is(key) else _NO_SUCH_KEY for key in keys]
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)
        return statuses

    def _info(self, key):
        try:
            size = (self._folder / key).stat().st_size
        except FileNotFoundError:
            return KeyInfo(0, [], [])
        if self._is(f"{key}.also-ssd"):
            return KeyInfo(size, [_NO_ADDRESS, self._place(key)], [_SSD, _DRAM])
        return KeyInfo(size, [self._place(key)], [_DRAM])

    def _is(self, name):
        return (self._folder / name).exists()

    def _place(self, key):
        self._keys.append(key)
        return len(self._keys) - 1 << _OFFSET_BITS
