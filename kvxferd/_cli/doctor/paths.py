"""Says which path the KV of each attached rank takes, and measures that path on each device."""

import contextlib
import dataclasses
import importlib
import random
import time
from collections.abc import Iterator
from typing import Any

import kvxferd
from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._cli.doctor.round_trip import TorchMemory
from kvxferd._cli.launch import private_daemon
from kvxferd._cli.output import place
from kvxferd._core.protocol.overview import Details
from kvxferd._daemon.config.keys import Config

_LAYERS, _BLOCKS, _BLOCK_SHAPE, _BLOCK_BYTES = 8, 64, (16, 8, 128), 32 << 10
_PLANE_BYTES = _BLOCKS * _BLOCK_BYTES
_BYTES = 2 * _LAYERS * _PLANE_BYTES
_LAYOUT = kvxferd.Layout.attention(
    layers=_LAYERS, kv_heads=8, head_dim=128, block_size=16, dtype="float16"
)
_ROUNDS, _TIMEOUT_SECONDS = 5, 30.0


def of_ranks(details: Details | None) -> Iterator[Finding]:
    for rank in details.ranks if details else ():
        if rank.cache is not None:
            staged = "staged" if rank.cache == "registered" else "mapped"
            path = f"direct through {rank.direct}" if rank.direct else staged
            yield fine(f"{place(rank.rank)} of {rank.model!r} ({rank.name!r}) is {path}")


def of_devices(config: Config, kind: str) -> Iterator[Finding]:
    """Call it once a round trip on that kind of device has passed."""
    if kind == "cpu":
        yield measure(config, TorchMemory(kind), kind)
        return
    api = getattr(importlib.import_module("torch"), kind)
    for index in range(api.device_count()):
        try:
            api.set_device(index)
            device = TorchMemory(kind)
        except RuntimeError as error:
            yield warning(f"{kind}:{index} cannot be tried: {error}", "Stop its engine first.")
        else:
            yield measure(config, device, f"{kind}:{index}")


def measure(config: Config, device: TorchMemory, name: str) -> Finding:
    """Between two ranks on that device, through a private daemon that has this node's settings."""
    try:
        with private_daemon(**_settings(config)) as daemon, contextlib.ExitStack() as stack:
            rate = _rate(stack, daemon.socket, device)
            because = [line["because"] for line in daemon.log() if "staged" in line["message"]]
    except Exception as error:  # noqa: BLE001 - whatever a vendor's library raises is a finding
        problem = str(error) or type(error).__name__
        return failure(f"no rate on {name}: {problem}", "Mend that, and the findings above.")
    path = "staged" if because or config.direct.library == "none" else "direct"
    through = f" through {config.direct.library}" * (path == "direct")
    text = f"a rank on {name} is {path}{through}: {rate / 1e9:.2f} GB/s on this host, verified"
    return warning(text, f"For the direct path, mend this: {because[0]}") if because else fine(text)


def _settings(config: Config) -> dict[str, Any]:
    return {
        "transport": "tcp",  # as between nodes
        "staging": {"ring_bytes": config.staging.ring_bytes},
        "direct": dataclasses.asdict(config.direct),
        "mooncake": {
            key: value for key, value in dataclasses.asdict(config.mooncake).items() if value
        },
    }


def _rate(stack: contextlib.ExitStack, socket: str, device: TorchMemory) -> float:
    (prefill, source), (decode, target) = (_rank(stack, socket, name, device) for name in "ab")
    content = random.Random(0).randbytes(_BYTES)
    device.write(source, 0, content)
    device.synchronize()
    table, seconds = random.Random(1).sample(range(_BLOCKS), _BLOCKS), []
    tokens = _BLOCKS * _LAYOUT.block_size
    for round in range(_ROUNDS):
        began = time.monotonic()
        out = prefill.send(f"r{round}", blocks=table, tokens=tokens)
        into = decode.receive(f"r{round}", source=prefill.address, blocks=table, tokens=tokens)
        into.result(_TIMEOUT_SECONDS)
        seconds.append(time.monotonic() - began)
        out.result(_TIMEOUT_SECONDS)
    if device.read(target) != content:
        raise RuntimeError("the cache holds other bytes than were sent")
    return _BYTES / min(seconds)


def _rank(
    stack: contextlib.ExitStack, socket: str, name: str, device: TorchMemory
) -> tuple[kvxferd.Engine, Any]:
    engine = stack.enter_context(kvxferd.connect(socket, model="doctor", name=name))
    memory = device.allocate(_BYTES)
    form = (_BLOCKS, *_BLOCK_SHAPE), (16 * 8 * 128, 8 * 128, 128, 1), "float16"
    planes = [device.view(memory, at, *form) for at in range(0, _BYTES, _PLANE_BYTES)]
    engine.register(
        _LAYOUT, [{"k": k, "v": v} for k, v in zip(planes[::2], planes[1::2], strict=True)]
    )
    return engine, memory
