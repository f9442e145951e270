"""Mooncake's Transfer Engine in the engine's process.

Its wheels have no C API. So a few threads each take all the reads that wait for one source, and
have Mooncake read them as one batch, without the GIL.
"""

import os
import threading
import time
from typing import Any

from kvxferd import _native
from kvxferd._client.direct.library import DirectRing
from kvxferd._core.protocol.client import DirectSettings
from kvxferd._helpers import mooncake_setup

_THREADS = 4
_FORCE_TCP = "MC_FORCE_TCP"
_PACKAGES = {
    "cpu": "mooncake-transfer-engine-non-cuda",
    "cuda": "mooncake-transfer-engine",
    "npu": "mooncake-transfer-engine-npu",
}
_CALLS = ("batch_transfer_async_read", "get_batch_transfer_status", "send_probe")


class Mooncake:
    def __init__(self, ring: DirectRing) -> None:
        settings, install = (
            ring.settings,
            f"pip install '{_PACKAGES[ring.kind]}>=0.3.13.post1,<0.4'",
        )
        ascend = ring.kind == "npu" and settings.protocol == "rdma"
        self.protocol = "ascend" if ascend else settings.protocol
        self._engine, host = _start_engine(settings, self.protocol, install)
        self._memory = ring.memory  # freed after the engine
        size = ring.native.registered_bytes
        if status := self._engine.register_memory(ring.memory.address, size):
            raise RuntimeError(
                f"Mooncake cannot register {size} bytes (error {status}); raise the limit on "
                f"locked memory (ulimit -l), and use the build for this device: {install}"
            )
        self.peer = f"{host}:{self._engine.get_rpc_port()}".encode()
        self.reader: _native.Reader
        self._reads = self.reader = _native.ReadQueue(ring.native)
        self._threads: list[threading.Thread] = []
        try:
            for _ in range(_THREADS):
                arguments = ring.device, self._read_until_closed
                thread = threading.Thread(target=_native.enter_device, args=arguments, daemon=True)
                thread.start()
                self._threads.append(thread)
        except RuntimeError:
            self._reads.close()
            raise

    def add_peer(self, peer: bytes) -> str:
        """A first read holds up all others until its source has answered, so this asks first."""
        name = peer.decode()
        if self._engine.send_probe(name) != 0:
            raise RuntimeError(
                f"Mooncake cannot reach {name}; check the source's mooncake.host, and that its "
                f"ports are open"
            )
        return name

    def remove_peer(self, name: str) -> None:
        """Mooncake has no call for it."""

    def close(self, seconds: float) -> bool:
        self._reads.close()
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)

    def _read_until_closed(self) -> None:
        """The call that reads and waits would hide a failed try, which may still write."""
        read, wait = self._engine.batch_transfer_async_read, self._engine.get_batch_transfer_status
        while (batch := self._reads.take()) is not None:
            begun = read(batch.peer, batch.targets, batch.sources, batch.sizes)
            self._reads.finish(batch, begun != 0 and wait([begun]) == 0)


def _start_engine(settings: DirectSettings, protocol: str, install: str) -> tuple[Any, str]:
    """Another Mooncake engine in this process must not get our choice of protocol."""
    forced = os.environ.get(_FORCE_TCP)
    try:
        module = mooncake_setup.load(
            "engine", protocol, settings.devices, settings.read_seconds, install
        )
        if not all(hasattr(module.TransferEngine, call) for call in _CALLS):
            raise RuntimeError(f"this Mooncake is too old; {install}")
        engine = module.TransferEngine()
        return engine, mooncake_setup.start_engine(
            engine, settings.host, protocol, settings.devices
        )
    finally:
        os.environ.pop(_FORCE_TCP, None)
        os.environ.update({} if forced is None else {_FORCE_TCP: forced})
