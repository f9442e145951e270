"""Finds NIXL's C library and starts a rank's two agents. The reads need no Python."""

import importlib
import importlib.metadata
import re
import secrets
from pathlib import Path

from kvxferd import _native
from kvxferd._client.direct.library import DirectRing

_INSTALL = "pip install 'nixl>=1.5,<2' in the engine's environment"
_LIBRARY = "libnixl_capi.so"
# UCX's own 8 KiB halve the rate of a read over TCP. Its variables, where they are set, come first.
_UCX_SETTINGS = "TCP_TX_SEG_SIZE=256k,TCP_RX_SEG_SIZE=256k"


class Nixl:
    protocol = "ucx"

    def __init__(self, ring: DirectRing) -> None:
        if ring.kind == "npu":
            raise RuntimeError("NIXL cannot reach an NPU's memory; set direct.library: mooncake")
        library, device = _find_library(), -1 if ring.device_index is None else ring.device_index

        def start(offset: int, size: int, serves: bool) -> _native.Nixl:
            name = f"kvxferd-{secrets.token_hex(16)}"
            return _native.Nixl(
                library, name, _UCX_SETTINGS, ring.memory, offset, size, device, serves
            )

        outgoing = ring.native.slots * ring.native.slot_bytes
        self._server = start(0, outgoing, serves=True)
        self.peer = self._server.metadata()
        self.reader: _native.Reader
        self._agent = self.reader = start(
            outgoing, ring.native.registered_bytes - outgoing, serves=False
        )

    def add_peer(self, peer: bytes) -> str:
        return self._agent.add_peer(peer)

    def remove_peer(self, name: str) -> None:
        self._agent.remove_peer(name)

    def close(self, seconds: float) -> bool:
        return True


def _find_library() -> str:
    """The package `nixl` chooses the build that suits the engine's CUDA."""
    try:
        api = importlib.import_module("nixl._api")
    except ImportError as error:
        raise RuntimeError(f"NIXL cannot be imported ({error}); {_INSTALL}") from None
    package = api.__name__.partition(".")[0]
    version = importlib.metadata.version(package)
    if not (1, 5) <= tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 0):
        raise RuntimeError(f"NIXL {version} is not supported; {_INSTALL}")
    in_wheel = Path(str(api.__file__)).parents[1] / f".{package}.mesonpy.libs" / _LIBRARY
    return str(in_wheel) if in_wheel.exists() else _LIBRARY
