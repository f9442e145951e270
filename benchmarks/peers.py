"""NIXL and Mooncake on the paged workload: two processes, one batch of blocks per layer.

A peer is timed from its first batch's submission to its last one's completion. Registration,
connection and the building of descriptor lists are left out, in its favour.
"""

import base64
import collections
import contextlib
import mmap
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.device_twin import DeviceTwin
from kvxferd._cli.bench.ranks import LAYERS
from kvxferd._cli.bench.rig import WrongBytesError, cpu_seconds
from kvxferd._cli.child import Child

Ids = NDArray[np.int64]
_PLANES = 2 * LAYERS


@dataclass(frozen=True)
class Setting:
    peer: str
    operation: str = "write"
    layers_in_flight: int = 1
    env: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"  # or, for NIXL, cuda


def measure(
    setting: Setting, block_bytes: int, total_bytes: int, pool_bytes: int, repeats: int
) -> dict[str, float]:
    shape = (setting.peer, setting.operation, block_bytes, total_bytes, pool_bytes, setting.device)
    with contextlib.ExitStack() as stack:
        active, passive = sides = [
            stack.enter_context(Child(f"{__name__}:Side", *shape, is_active, env=setting.env))
            for is_active in (True, False)
        ]
        active.result()
        passive.result()
        active.call("connect", passive.call("describe"))
        active.call("run", setting.layers_in_flight)
        for side in sides:
            side.call("clear")
        before = sum(cpu_seconds(side.process.pid) for side in sides)
        runs = [active.call("run", setting.layers_in_flight) for _ in range(repeats)]
        cpu = sum(cpu_seconds(side.process.pid) for side in sides) - before
        if not all(side.call("verify") for side in sides):
            raise WrongBytesError(f"{setting} delivered wrong bytes")
    layers = [seconds for run in runs for seconds in run["layers"]]
    return {
        "gb_per_second": total_bytes / 1e9 / statistics.median(run["seconds"] for run in runs),
        "cpu_seconds_per_gb": cpu / (repeats * total_bytes / 1e9),
        "median_us": statistics.median(layers) * 1e6,
    }


class _Pool:
    def __init__(self, block_bytes: int, size: int, device: str = "cpu") -> None:
        self.block_bytes, self.size = block_bytes, size
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.rows = np.frombuffer(memory, np.uint64).reshape(-1, block_bytes // 8)
        self.rows[:] = 0
        self.twin = DeviceTwin(self.rows, device)
        self.address = self.twin.address

    def pattern(self, ids: Ids) -> NDArray[np.uint64]:
        words = self.block_bytes // 8
        places = ids[:, None] * words + np.arange(1, words + 1)
        return places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)

    def layers(self, total_bytes: int, seed: int) -> list[Ids]:
        """One shuffled block table, applied to each layer's K and V."""
        blocks = len(self.rows) // _PLANES
        table = np.random.default_rng(seed).permutation(blocks)
        table = table[: total_bytes // _PLANES // self.block_bytes]
        planes = [table + plane * blocks for plane in range(_PLANES)]
        return [np.concatenate(planes[2 * layer : 2 * layer + 2]) for layer in range(LAYERS)]


class _Nixl:
    def __init__(self, pool: _Pool, operation: str, active: bool) -> None:
        from nixl._api import nixl_agent, nixl_agent_config

        # The active side drives UCX by polling. A second spinning thread would only slow it.
        config = nixl_agent_config(enable_prog_thread=not active, backends=[])
        self._agent = nixl_agent("active" if active else "passive", config)
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": "peer"})
        self._memory_type = "DRAM" if pool.twin.device == "cpu" else "VRAM"
        self._agent.register_memory([(pool.address, pool.size, 0, "")], self._memory_type)
        self._pool, self._operation = pool, operation.upper()

    def name(self) -> str:
        return base64.b64encode(self._agent.get_agent_metadata()).decode()

    def connect(self, name: str, address: int) -> None:
        peer = self._agent.add_remote_agent(base64.b64decode(name))
        self._local = self._prepare("NIXL_INIT_AGENT", self._pool.address)
        self._remote = self._prepare(peer, address)

    def _prepare(self, agent: str, address: int) -> Any:
        table = np.zeros((len(self._pool.rows), 3), np.uint64)
        table[:, 0] = np.arange(address, address + self._pool.size, self._pool.block_bytes)
        table[:, 1] = self._pool.block_bytes
        return self._agent.prep_xfer_dlist(agent, table, self._memory_type)

    def plan(self, local: Ids, remote: Ids) -> Any:
        return local.astype(np.int32), remote.astype(np.int32)

    def submit(self, batch: Any) -> Any:
        agent = self._agent
        handle = agent.make_prepped_xfer(
            self._operation, self._local, batch[0], self._remote, batch[1]
        )
        return handle, agent.transfer(handle)

    def wait(self, token: Any) -> None:
        handle, state = token
        while state == "PROC":
            state = self._agent.check_xfer_state(handle)
        self._agent.release_xfer_handle(handle)
        if state != "DONE":
            raise RuntimeError(f"a NIXL transfer ended as {state}")


class _Mooncake:
    def __init__(self, pool: _Pool, operation: str, active: bool) -> None:
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        self.wait(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self.wait(self._engine.register_memory(pool.address, pool.size))
        self._pool, self._call = pool, getattr(self._engine, f"batch_transfer_sync_{operation}")

    def name(self) -> str:
        return f"127.0.0.1:{self._engine.get_rpc_port()}"

    def connect(self, name: str, address: int) -> None:
        self._peer, self._address = name, address

    def plan(self, local: Ids, remote: Ids) -> Any:
        size = self._pool.block_bytes
        places = (local * size + self._pool.address, remote * size + self._address)
        return *(place.tolist() for place in places), [size] * len(local)

    def submit(self, batch: Any) -> Any:
        return self._call(self._peer, *batch)

    def wait(self, token: Any) -> None:
        if token != 0:
            raise RuntimeError(f"Mooncake returned {token}")


class Side:
    """One of a peer's two processes. The active one starts the transfers."""

    def __init__(
        self,
        peer: str,
        operation: str,
        block_bytes: int,
        total: int,
        pool_bytes: int,
        device: str,
        active: bool,
    ) -> None:
        self._pool = pool = _Pool(block_bytes, pool_bytes, device)
        self._sources, self._targets = pool.layers(total, seed=1), pool.layers(total, seed=2)
        self._is_source = active == (operation == "write")
        if self._is_source:
            for ids in self._sources:
                pool.rows[ids] = pool.pattern(ids)
            pool.twin.upload()
        kind = _Nixl if peer == "nixl" else _Mooncake
        self._endpoint = kind(pool, operation, active)

    def describe(self) -> tuple[str, int]:
        return self._endpoint.name(), self._pool.address

    def connect(self, description: tuple[str, int]) -> None:
        self._endpoint.connect(*description)
        pairs = zip(self._sources, self._targets, strict=True)
        self._batches = [self._endpoint.plan(*(p if self._is_source else p[::-1])) for p in pairs]

    def run(self, layers_in_flight: int) -> dict[str, Any]:
        flying: collections.deque[tuple[float, Any]] = collections.deque()
        layers = []

        def retire() -> None:
            submitted, token = flying.popleft()
            self._endpoint.wait(token)
            layers.append(time.perf_counter() - submitted)

        began = time.perf_counter()
        for batch in self._batches:
            flying.append((time.perf_counter(), self._endpoint.submit(batch)))
            if len(flying) == layers_in_flight:
                retire()
        while flying:
            retire()
        return {"seconds": time.perf_counter() - began, "layers": layers}

    def clear(self) -> None:
        if not self._is_source:
            self._pool.rows[:] = 0
            self._pool.twin.upload()

    def verify(self) -> bool:
        self._pool.twin.download()
        return self._is_source or all(
            np.array_equal(self._pool.rows[target], self._pool.pattern(source))
            for source, target in zip(self._sources, self._targets, strict=True)
        )


class StoreReader:
    """Reads whole objects of 2 MiB from Mooncake Store, straight into registered memory."""

    def __init__(self, master: str, objects: int, batch: int) -> None:
        from mooncake.store import MooncakeDistributedStore

        self._pool = pool = _Pool(2 << 20, objects << 21)
        self._store = MooncakeDistributedStore()
        status = self._store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 0, "tcp", "", master)
        if status or self._store.register_buffer(pool.address, pool.size):
            raise RuntimeError("Mooncake Store's client did not start")
        self._content = pool.pattern(np.arange(objects))
        self._calls = [
            (
                [f"peer-{i}" for i in ids],
                [pool.address + (i << 21) for i in ids],
                [2 << 20] * len(ids),
            )
            for ids in (range(objects)[at : at + batch] for at in range(0, objects, batch))
        ]

    def write(self) -> None:
        self._pool.rows[:] = self._content
        if any(any(self._store.batch_put_from(*call)) for call in self._calls):
            raise RuntimeError("Mooncake Store refused an object")

    def read(self) -> float:
        self._pool.rows[:] = 0
        began = time.perf_counter()
        for call in self._calls:
            self._store.batch_get_into(*call)
        seconds = time.perf_counter() - began
        if not np.array_equal(self._pool.rows, self._content):
            raise WrongBytesError("Mooncake Store delivered wrong bytes")
        return seconds
