"""Moves known bytes through a device's events, staged copies and the gate, on a private daemon."""

import contextlib
import importlib
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import kvxferd
from kvxferd._cli.doctor import device_costs
from kvxferd._cli.doctor.findings import Finding, failure, fine
from kvxferd._cli.launch import private_daemon
from kvxferd._daemon.config.keys import Config
from kvxferd._devices import open_device

_LAYERS, _BLOCKS, _BLOCK_SHAPE = 4, 32, (16, 8, 128)
_BLOCK_BYTES = 32 << 10
_LAYOUT = kvxferd.Layout.attention(
    layers=_LAYERS, kv_heads=8, head_dim=128, block_size=16, dtype="float16"
)
_SOURCE, _TARGET, _RELOADED = [7, 3, 4, 5, 30, 0], [9, 1, 2, 31, 8, 6], [20, 12, 13, 14, 22, 17]
_TOKENS = len(_SOURCE) * _LAYOUT.block_size
_TIMEOUT_SECONDS = 30.0
_SETTLE_SECONDS = 0.2  # for what must not happen to happen
_REPORT = "Do not serve from this device. Report this, with the versions of its driver and torch."
_SETUP = {
    "cpu": "Run this where the engine runs: it needs torch.",
    "cuda": "Run this where the engine runs: it needs a GPU, and torch built for CUDA.",
    "npu": "Run this where the engine runs: it needs an NPU, torch_npu and CANN's set_env.sh.",
}


class TorchMemory:
    """Bytes on a device. Writes are queued on the current stream, behind other work."""

    def __init__(self, kind: str) -> None:
        if kind == "npu":
            importlib.import_module("torch_npu")
        self._torch: Any = importlib.import_module("torch")
        self._kind, self._api = kind, getattr(self._torch, kind)
        side = 8 if kind == "cpu" else 4096
        self._matrix = self._torch.zeros(side, side, device=kind)

    def allocate(self, size: int) -> Any:
        return self._torch.zeros(size, dtype=self._torch.uint8, device=self._kind)

    def view(
        self, memory: Any, at: int, shape: Sequence[int], strides: Sequence[int], dtype: str
    ) -> Any:
        return memory[at:].view(getattr(self._torch, dtype)).as_strided(shape, strides)

    def write(self, memory: Any, at: int, data: bytes) -> None:
        source = self._torch.frombuffer(bytearray(data), dtype=self._torch.uint8)
        source = source if self._kind == "cpu" else source.pin_memory()
        self._matrix @ self._matrix  # so a read that skipped its event would find old bytes
        memory[at : at + len(data)].copy_(source, non_blocking=True)

    def read(self, memory: Any) -> bytes:
        out = bytearray(len(memory))
        self._torch.frombuffer(out, dtype=self._torch.uint8).copy_(memory)
        return bytes(out)

    def synchronize(self) -> None:
        self._api.synchronize()


def examine(config: Config, kind: str) -> Iterator[Finding]:
    try:
        device = TorchMemory(kind)
    except Exception as error:  # noqa: BLE001 - torch has a different one for each lack
        yield failure(f"{type(error).__name__}: {error}", _SETUP[kind])
    else:
        yield from examine_device(config, device)


def examine_device(config: Config, device: TorchMemory) -> Iterator[Finding]:
    settings = {
        "staging": {"ring_bytes": config.staging.ring_bytes},
        "pool": {"host_bytes": "8MiB"},
        "gate": {"prefetch_layers": 0, "deadline_seconds": 10 * _TIMEOUT_SECONDS},
    }
    stage = "registering its tensors"
    try:
        with private_daemon(**settings) as daemon, contextlib.ExitStack() as stack:
            prefill, decode = (_Rank(stack, daemon.socket, name, device) for name in ("a", "b"))
            yield fine("its tensors are registered")
            stage = "a transfer"
            _transfer(prefill, decode)
            yield fine("each layer left after its event, and its staged copies were exact")
            stage = "a save and a gated load"
            _save_and_load(decode)
            yield fine("a save came back exact, and each layer of the load kept to its window")
            stage = "a wait for an event"
            yield from device_costs.examine(prefill.opened, lambda: prefill.write(0, _SOURCE * 4))
    except Exception as error:  # noqa: BLE001 - whatever a vendor's library raises is a finding
        yield failure(f"{stage} failed: {str(error) or type(error).__name__}", _REPORT)


class _Rank:
    def __init__(
        self, stack: contextlib.ExitStack, socket: str, name: str, device: TorchMemory
    ) -> None:
        self.device = device
        self.engine = stack.enter_context(kvxferd.connect(socket, model="doctor", name=name))
        self._expected = bytearray(_offset(_LAYERS, 0, 0))
        self._memory = device.allocate(len(self._expected))
        form = (_BLOCKS, *_BLOCK_SHAPE), (16 * 8 * 128, 8 * 128, 128, 1), "float16"
        tensors = [
            {p: device.view(self._memory, _offset(layer, i, 0), *form) for i, p in enumerate("kv")}
            for layer in range(_LAYERS)
        ]
        self.engine.register(_LAYOUT, tensors)
        self.opened = open_device(tensors[0]["k"])

    def write(self, layer: int, table: list[int]) -> None:
        for at, data in _blocks(layer, table):
            self.device.write(self._memory, at, data)

    def verify(self, table: list[int]) -> None:
        """These blocks have been added, and nothing else has changed."""
        for layer in range(_LAYERS):
            for at, data in _blocks(layer, table):
                self._expected[at : at + len(data)] = data
        if self.device.read(self._memory) != self._expected:
            raise RuntimeError("the cache holds other bytes than were written")


def _offset(layer: int, plane: int, block: int) -> int:
    return ((2 * layer + plane) * _BLOCKS + block) * _BLOCK_BYTES


def _blocks(layer: int, table: list[int]) -> Iterator[tuple[int, bytes]]:
    noise = random.Random(layer)
    for plane in range(2):
        for block in table:
            yield _offset(layer, plane, block), noise.randbytes(_BLOCK_BYTES)


def _transfer(prefill: _Rank, decode: _Rank) -> None:
    into = decode.engine.receive("r", source=prefill.engine.address, blocks=_TARGET, tokens=_TOKENS)
    out = prefill.engine.send("r", blocks=_SOURCE, tokens=_TOKENS, slot=0)
    with prefill.engine.step([(0, 0, _TOKENS)]) as step:
        for layer in range(_LAYERS):
            prefill.write(layer, _SOURCE)
            step.layer_written(layer)
            if not into.wait_layer(layer, _TIMEOUT_SECONDS):
                raise RuntimeError(f"layer {layer} did not arrive after its signal")
    out.result(_TIMEOUT_SECONDS)
    into.result(_TIMEOUT_SECONDS)
    decode.verify(_TARGET)


def _save_and_load(rank: _Rank) -> None:
    engine, keys = rank.engine, [bytes([index]) for index in range(len(_TARGET))]
    engine.save(keys, blocks=_TARGET).result(_TIMEOUT_SECONDS)
    with engine.step([(0, 0, 1)]) as step:
        load = engine.load(keys, blocks=_RELOADED)
        for layer in range(_LAYERS):
            rank.device.synchronize()
            time.sleep(_SETTLE_SECONDS)
            if load.wait_layer(layer, 0):
                raise RuntimeError(f"layer {layer} was loaded before its window")
            step.attention_start(layer)
            _await_ungated(load, layer)
            step.attention_end(layer)
    load.result(_TIMEOUT_SECONDS)
    rank.verify(_RELOADED)


def _await_ungated(load: kvxferd.Transfer, layer: int) -> None:
    """Only looks, since a wait would open the gate."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not load.wait_layer(layer, 0):
        if time.monotonic() > deadline:
            raise RuntimeError(f"the window of layer {layer} did not open")
        time.sleep(0.001)
