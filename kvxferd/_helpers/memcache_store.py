"""Ascend MemCache, through the calls that copy to and from its global address space."""

import importlib
import os
from typing import Any

from kvxferd._helpers.process import VendorError
from kvxferd._helpers.store import Store

_LEASE_TIMEOUTS = 2  # a lease outlasts the call that reads under it
_IN_MEMORY = 0, 1  # HBM and DRAM, of its MediaType


class MemcacheStore(Store):
    def __init__(self, memory_fd: int, config_file: str, device_id: int, seconds: float) -> None:
        super().__init__(memory_fd)
        if not os.access(config_file, os.R_OK):
            raise VendorError(f"cannot read {config_file}; check store.config_file")
        os.environ["MMC_LOCAL_CONFIG_PATH"] = config_file
        try:
            memcache_hybrid = importlib.import_module("memcache_hybrid")
        except ModuleNotFoundError:
            raise VendorError(
                "MemCache is not installed; pip install 'memcache-hybrid>=1.3,<1.4'"
            ) from None
        except (ImportError, OSError) as error:
            raise VendorError(f"MemCache cannot be loaded: {error}") from None
        self._to_store, self._to_host = int(memcache_hybrid.H2G), int(memcache_hybrid.G2H)
        self._lease_ms = int(_LEASE_TIMEOUTS * seconds * 1000)
        self._store: Any = memcache_hybrid.DistributedObjectStore()
        if status := self._store.init(device_id):
            raise VendorError(
                f"MemCache did not start (error {status}); it needs the Ascend driver, NPU "
                f"{device_id} (store.device_id), a valid {config_file}, and the meta service that "
                f"it names; log.level: debug shows its own messages"
            )
        if status := self._store.register_buffer(self._staging.address, self._staging.size):
            raise _failed("registering the staging memory", status)

    def _exists(self, names: list[str]) -> list[bool]:
        found = self._store.batch_is_exist(names)
        if len(found) != len(names) or min(found) < 0:
            raise _failed("a lookup", min(found, default=0))
        return [status == 1 for status in found]

    def _write(self, names: list[str], addresses: list[int], size: int) -> int:
        places = self._store.batch_alloc(names, [size] * len(names))
        taken = [row for row in zip(names, places, addresses, strict=False) if row[1] > 0]
        if not taken:
            return 0
        names, places, addresses = map(list, zip(*taken, strict=True))
        status = self._store.batch_copy(places, addresses, [size] * len(names), self._to_store)
        finished: list[int] = self._store.batch_write_finish(names, [status] * len(names))
        return 0 if status else finished.count(0)

    def _read(
        self, names: list[str], addresses: list[int], offset: int, size: int
    ) -> list[int] | None:
        """The leases come first, so that no object moves once its place is known. MemCache leases
        only a copy in memory."""
        statuses = self._store.batch_add_lease(names, self._lease_ms)
        leased = [name for name, status in zip(names, statuses, strict=False) if status == 0]
        try:
            infos = self._store.batch_get_key_info(leased) if leased else []
            found = {n: info for n, info in zip(leased, infos, strict=False) if _place_of(info)}
            short = [name for name, info in found.items() if info.size() < offset + size]
            others = [index for index, name in enumerate(names) if name not in found]
            whole = not short and (not others or all(self._exists([names[at] for at in others])))
            if whole and found:
                places = [_place_of(info) + offset for info in found.values()]
                targets = [at for name, at in zip(names, addresses, strict=True) if name in found]
                sizes = [size] * len(found)
                if status := self._store.batch_copy(places, targets, sizes, self._to_host):
                    raise _failed("a read", status)
        finally:
            if leased:
                self._store.batch_remove_lease(leased)
        if short:
            self._remove(short)
        return others if whole else None

    def _read_whole(self, names: list[str], addresses: list[int], size: int) -> bool:
        """MemCache first brings each into its memory."""
        statuses = self._store.batch_get_into(names, addresses, [size] * len(names), self._to_host)
        return len(statuses) == len(names) and not any(statuses)

    def _remove(self, names: list[str]) -> None:
        self._store.remove_batch(names)


def _place_of(info: Any) -> int:
    """Of a copy in memory, or 0. What is listed for a copy on SSD is no address."""
    copies = zip(info.gva_list(), info.type_list(), strict=False)
    return next((place for place, medium in copies if medium in _IN_MEMORY), 0)


def _failed(what: str, status: int) -> VendorError:
    return VendorError(f"{what} failed (MemCache's error {status})")
