"""Fetches a peer's test pattern through a private daemon that has this node's settings."""

import dataclasses
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any

import kvxferd
from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._cli.launch import ChildError, LocalDaemon, private_daemon
from kvxferd._core.address import Address
from kvxferd._core.protocol import pattern
from kvxferd._core.sources import is_allowed
from kvxferd._daemon.config.keys import Config

_ANSWER_SECONDS = 5.0
_TRANSFER_SECONDS = 20.0
_ENOUGH_SECONDS = 0.25  # for one transfer to show a link's speed
_SIZES = (2, 8, 32, *[pattern.BLOCKS_MAX] * 4)
_SLOW_BYTES_PER_SECOND = 0.5e9
_FIXES = {
    "unreachable": "Start its daemon with a `listen` that this node reaches, and open that port.",
    "protocol": "Give both daemons the same secret, or certificates from one authority.",
    "mismatch": "Set `transport` to auto on both daemons, or to the same.",
    "checksum": "Have the network between the two checked: it damages bytes.",
}


def examine(config: Config, address: Address) -> Iterator[Finding]:
    if not is_allowed(str(address), config.allowed_sources):
        yield failure(f"allowed_sources does not list {address}", "Add it there.")
        return
    try:
        with (
            private_daemon(**_settings(config)) as daemon,
            kvxferd.connect(daemon.socket, model=pattern.MODEL) as engine,
        ):
            yield _Trial(daemon, engine, address).run()
    except (ChildError, OSError, MemoryError) as error:
        yield failure(f"cannot try {address}: {error}", "Mend that, and the findings above.")


def _settings(config: Config) -> dict[str, Any]:
    """What decides how a daemon dials."""
    keys = "transport", "checksums", "connections_per_peer", "data_threads"
    files = dataclasses.asdict(config.auth).items()
    return {key: getattr(config, key) for key in (*keys, "allow_unauthenticated_peers")} | {
        "auth": {key: os.path.abspath(path) for key, path in files if path},
        "mooncake": {k: v for k, v in dataclasses.asdict(config.mooncake).items() if v},
    }


class _Trial:
    def __init__(self, daemon: LocalDaemon, engine: kvxferd.Engine, address: Address) -> None:
        self._daemon, self._engine, self._address = daemon, engine, address
        self._cache = engine.allocate(pattern.LAYOUT, pattern.BLOCKS_MAX)

    def run(self) -> Finding:
        try:
            self._fetch(1, _ANSWER_SECONDS)
        except kvxferd.TransferError as error:
            return self._unanswered(error)
        try:
            delay = min(self._fetch(1) for _ in range(3))
            rate, blocks = self._speed()
        except kvxferd.TransferError as error:
            return self._failed(error)
        if not self._holds_pattern(blocks):
            text = f"{self._address} has sent wrong bytes"
            return failure(text, "Turn `checksums` on, or report this if they are on.")
        link = self._link() or {}
        text = (
            f"{self._address} sends {rate / 1e9:.2f} GB/s over {link.get('transport')}, verified; "
            f"one token takes {delay * 1e3:.1f} ms"
        )
        if rate >= _SLOW_BYTES_PER_SECOND:
            return fine(text)
        return warning(
            text,
            "Check the route and the load of both nodes, and its send_rate_bytes_per_second. If "
            "the link has room, raise connections_per_peer and data_threads.",
        )

    def _speed(self) -> tuple[float, int]:
        """The best bytes a second, and the most blocks that have come."""
        best = 0.0
        for blocks in _SIZES:
            seconds = self._fetch(blocks * pattern.LAYOUT.block_size)
            best = max(best, blocks * len(pattern.PLANES) * pattern.BLOCK_BYTES / seconds)
            if seconds > _ENOUGH_SECONDS:
                break
        return best, blocks

    def _fetch(self, tokens: int, timeout: float = _TRANSFER_SECONDS) -> float:
        request, table = f"doctor-{secrets.token_hex(8)}", range(pattern.BLOCKS_MAX)
        began = time.monotonic()
        self._engine.receive(
            request, source=str(self._address), blocks=table, tokens=tokens, timeout=timeout
        ).result()
        return time.monotonic() - began

    def _holds_pattern(self, blocks: int) -> bool:
        size, repeats = blocks * pattern.BLOCK_BYTES, blocks // pattern.PERIOD + 1
        return all(
            self._cache.memory(*plane)[:size].tobytes()
            == (pattern.content(*plane) * repeats)[:size]
            for plane in pattern.PLANES
        )

    def _unanswered(self, error: kvxferd.TransferError) -> Finding:
        if error.reason != "timeout":
            return self._failed(error)
        if self._link() is None:
            text = f"{self._address} has not answered in {_ANSWER_SECONDS:g} s"
            return failure(text, _FIXES["unreachable"])
        text = f"{self._address} lets us in, but has not sent its test pattern"
        return warning(text, "Upgrade it. If it is up to date, run `kvxferd doctor` there.")

    def _failed(self, error: kvxferd.TransferError) -> Finding:
        return failure(error, _FIXES.get(error.reason, "Run `kvxferd doctor` on that node."))

    def _link(self) -> dict[str, Any] | None:
        lines = self._daemon.log()
        return next((line for line in lines if line["message"] == "connected to a source"), None)
