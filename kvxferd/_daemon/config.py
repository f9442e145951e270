"""The daemon's settings: each key with its type, default and limits. See docs/configuration.md."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from kvxferd._core import limits
from kvxferd._core.address import DEFAULT_SOCKET, Address
from kvxferd._core.checks import brief
from kvxferd._core.sources import SourceRule

# Turns a scalar's text into its value, or raises ValueError. YAML's own guess at the type plays no
# part, so a quoted number means what the plain one does.
Parse = Callable[[str], Any]

_NUMBER = r"\+?(?P<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?) *(?P<unit>[A-Za-z/%]*)"
_SECONDS = {
    "": 1,
    "s": 1,
    "us": Decimal("1e-6"),
    "ms": Decimal("0.001"),
    "m": 60,
    "min": 60,
    "h": 3600,
}
_BYTES: dict[str, int | Decimal] = {"": 1, "B": 1, "kB": 1000}
for _power, _prefix in enumerate("KMGT", start=1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}B": 1000**_power}
    _BYTES |= {f"{_prefix}i": 1024**_power, f"{_prefix}iB": 1024**_power}
_RATES = _BYTES | {f"{unit}/s": factor for unit, factor in _BYTES.items() if unit.endswith("B")}


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"


def _quantity(text: str, units: dict[str, Any], example: str) -> Decimal:
    match = re.fullmatch(_NUMBER, text, re.ASCII)
    if match is None or match["unit"] not in units:
        raise ValueError(f"{brief(text)} is not understood; write {example}")
    return Decimal(match["number"].replace("_", "")) * Decimal(units[match["unit"]])


def _seconds(low: float, high: float = 1e6) -> Parse:
    def parse(text: str) -> float:
        value = float(_quantity(text, _SECONDS, "seconds, such as 30, 0.5, 500ms or 5min"))
        if not low <= value <= high:
            raise ValueError(f"{text} is out of range; give {low:g} to {high:.7g} seconds")
        return value

    return parse


def _bytes(units: dict[str, Any], low: int) -> Parse:
    def parse(text: str) -> int:
        value = _quantity(text, units, "bytes, such as 1048576, 2GiB or 500MB")
        if value != 0 and not low <= value <= 1 << 50:
            raise ValueError(f"{text} is out of range; give 0, or {low} bytes to 1024TiB")
        return int(value)

    return parse


def _ring_bytes(may_be_off: bool) -> Parse:
    def parse(text: str) -> int:
        value = _quantity(text, _BYTES, "bytes, such as 67108864 or 64MiB")
        if not limits.RING_BYTES_MIN <= value <= limits.RING_BYTES_MAX and (
            value or not may_be_off
        ):
            raise ValueError(f"{text} is out of range; give {'0, or ' * may_be_off}64KiB to 4GiB")
        return int(value)

    return parse


def _mebibytes(low: int, high: int) -> Parse:
    def parse(text: str) -> int:
        value = _quantity(text, _BYTES, "bytes, such as 67108864 or 64MiB")
        if not low << 20 <= value <= high << 20:
            raise ValueError(f"{text} is out of range; give {low}MiB to {high}MiB")
        return int(value)

    return parse


def _share(text: str) -> float:
    value = _quantity(text, {"": 1, "%": Decimal("0.01")}, "a share, such as 0.5 or 50%")
    if value > 1:
        raise ValueError(f"{text} is out of range; give 0 to 1")
    return float(value)


def _integer(low: int, high: int) -> Parse:
    def parse(text: str) -> int:
        try:
            value = int(re.sub(r"\.0*$", "", text), 16 if "x" in text.lower() else 10)
        except ValueError:
            value = None
        if value is None or not low <= value <= high:
            raise ValueError(f"{brief(text)} will not do; give an integer from {low} to {high}")
        return value

    return parse


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"{brief(text)} is not understood; write true or false")
    return text.lower() in ("true", "yes", "on")


def _choice(*words: str) -> Parse:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"{brief(text)} is not known; {suggestion(text, words)}")
        return text.lower()

    return parse


def _word(pattern: str, example: str) -> Parse:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{brief(text)} will not do; give {example}")
        return text

    return parse


def _path(bytes_max: int) -> Parse:
    def parse(text: str) -> str:
        if not text.isprintable() or not 0 < len(text.encode()) <= bytes_max:
            raise ValueError(f"{brief(text)} will not do; give a path of 1 to {bytes_max} bytes")
        return text

    return parse


def _mode(text: str) -> int:
    if not re.fullmatch(r"(0o?)?[67][0-7]{2}", text):
        raise ValueError(f"{brief(text)} will not do; give an octal mode such as 0660 or 0600")
    return int(text, 8)


_group = _word(r"[ -~]{1,256}", "a group's name or number")
_device = _word(r"[\w.-]{1,64}", "a list of devices, such as [mlx5_0, mlx5_1]")
_host = _word(r"[\w.-]{1,253}|[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F:.]+", "a host, without a port")
_metadata_server = _word(
    r"P2PHANDSHAKE|[a-z]+://[!-~]{1,1000}", "P2PHANDSHAKE, or a URL such as etcd://10.0.0.1:2379"
)
_namespace = _word(r"[ -~]{1,256}", "up to 256 ASCII characters")
_queue_key = _integer(-(1 << 31), (1 << 32) - 1)


def _key(default: Any, parse: Parse) -> Any:
    return field(default=default, metadata={"parse": parse})


def _list(parse: Parse) -> Any:
    return field(default=(), metadata={"parse": parse, "list": True})


def _section(kind: type) -> Any:
    return field(default_factory=kind, metadata={"section": kind})


@dataclass(frozen=True)
class AuthConfig:
    secret_file: str = _key("", _path(4095))
    tls_cert_file: str = _key("", _path(4095))
    tls_key_file: str = _key("", _path(4095))
    tls_ca_file: str = _key("", _path(4095))


@dataclass(frozen=True)
class QueueConfig:
    path: str = _key("/opt/", _path(4095))
    scheme: str = _key("ftok", _choice("ftok", "custom", "custom_shift"))
    base_ids: tuple[int, ...] = _list(_integer(1, limits.INT32_MAX))
    keys: tuple[int, ...] = _list(_queue_key)
    dp_ranks_per_node: int = _key(0, _integer(0, limits.RANKS_MAX))


@dataclass(frozen=True)
class MetricsConfig:
    listen: Address = _key(Address("127.0.0.1", 9440), Address.parse)


@dataclass(frozen=True)
class PoolConfig:
    host_bytes: int = _key(0, _bytes(_BYTES, 1))
    load_rate_bytes_per_second: int = _key(0, _bytes(_RATES, 4096))


@dataclass(frozen=True)
class StoreConfig:
    kind: str = _key("none", _choice("none", "mooncake", "memcache"))
    master: Address | None = _key(None, Address.parse_dialable)
    metadata_server: str = _key("P2PHANDSHAKE", _metadata_server)
    config_file: str = _key("", _path(4095))
    device_id: int = _key(0, _integer(0, 1023))
    namespace: str = _key("", _namespace)
    required_at_start: bool = _key(True, _boolean)
    timeout_seconds: float = _key(2.0, _seconds(0.05, 600))
    lookup_timeout_seconds: float = _key(0.1, _seconds(0.001, 0.2))
    staging_bytes: int = _key(192 << 20, _mebibytes(1, 4096))


@dataclass(frozen=True)
class MooncakeConfig:
    allow_open_ports: bool = _key(False, _boolean)
    protocol: str = _key("rdma", _choice("rdma", "tcp"))
    devices: tuple[str, ...] = _list(_device)
    host: str = _key("", _host)
    staging_bytes: int = _key(64 << 20, _mebibytes(4, 256))


@dataclass(frozen=True)
class StagingConfig:
    ring_bytes: int = _key(64 << 20, _ring_bytes(may_be_off=False))
    shared_bytes: int = _key(0, _ring_bytes(may_be_off=True))


@dataclass(frozen=True)
class DpConfig:
    sizing: str = _key("auto", _choice("auto", "equal"))


@dataclass(frozen=True)
class GateConfig:
    loads: bool = _key(True, _boolean)
    saves: bool = _key(True, _boolean)
    sends: bool = _key(False, _boolean)
    window_bytes: int = _key(0, _bytes(_BYTES, 4096))
    prefetch_layers: int = _key(2, _integer(0, limits.LAYERS_MAX))
    prefetch_share: float = _key(1.0, _share)
    stagger_seconds: float = _key(0.0, _seconds(0, 1))
    deadline_seconds: float = _key(0.25, _seconds(0.001))


@dataclass(frozen=True)
class LogConfig:
    level: str = _key("info", _choice("debug", "info", "warning", "error"))
    format: str = _key("text", _choice("text", "json"))


@dataclass(frozen=True)
class Config:
    socket: str = _key(DEFAULT_SOCKET, _path(107))
    socket_mode: int = _key(0o660, _mode)
    socket_group: str | None = _key(None, _group)
    listen: Address = _key(Address("127.0.0.1", 7440), Address.parse)
    advertise: Address | None = _key(None, Address.parse_dialable)
    allow_unauthenticated_peers: bool = _key(False, _boolean)
    allowed_sources: tuple[SourceRule, ...] = _list(SourceRule.parse)
    transport: str = _key("auto", _choice("auto", "tcp", "shm", "mooncake"))
    checksums: bool = _key(True, _boolean)
    send_rate_bytes_per_second: int = _key(0, _bytes(_RATES, 4096))
    connections_per_peer: int = _key(2, _integer(1, limits.LANES_MAX))
    data_threads: int = _key(2, _integer(1, 256))
    stall_timeout_seconds: float = _key(30.0, _seconds(0.05))
    wait_timeout_seconds: float = _key(300.0, _seconds(0.05))
    heartbeat_timeout_seconds: float = _key(3.0, _seconds(0.05))
    drain_timeout_seconds: float = _key(20.0, _seconds(0))
    auth: AuthConfig = _section(AuthConfig)
    queue: QueueConfig = _section(QueueConfig)
    metrics: MetricsConfig = _section(MetricsConfig)
    pool: PoolConfig = _section(PoolConfig)
    store: StoreConfig = _section(StoreConfig)
    mooncake: MooncakeConfig = _section(MooncakeConfig)
    staging: StagingConfig = _section(StagingConfig)
    gate: GateConfig = _section(GateConfig)
    dp: DpConfig = _section(DpConfig)
    log: LogConfig = _section(LogConfig)

    def contradiction(self) -> tuple[str, str] | None:
        """A key that does not fit the others, and what to do about it."""
        tls_keys = ("tls_cert_file", "tls_key_file", "tls_ca_file")
        missing = [key for key in tls_keys if not getattr(self.auth, key)]
        if 0 < len(missing) < len(tls_keys):
            return "auth", f"TLS also needs {' and '.join(missing)}"
        closed = self.listen.is_loopback or self.auth != AuthConfig()
        if not closed and not self.allow_unauthenticated_peers:
            return "listen", (
                f"anyone who reaches {self.listen} could fetch KV, since peers are not "
                f"authenticated; set auth.secret_file or auth.tls_cert_file, or on a trusted "
                f"network allow_unauthenticated_peers: true"
            )
        if self.queue.base_ids and self.queue.scheme != "custom_shift":
            return "queue.base_ids", "only one scheme uses it; set queue.scheme: custom_shift"
        return self._store_contradiction() or self._mooncake_contradiction()

    def _store_contradiction(self) -> tuple[str, str] | None:
        store = self.store
        for kind, key in (("mooncake", "master"), ("memcache", "config_file")):
            if store.kind == kind and not getattr(store, key):
                return "store.kind", f"{kind} also needs store.{key}"
            if store.kind != kind and getattr(store, key):
                return f"store.{key}", f"only one kind of store uses it; set store.kind: {kind}"
        if store.kind != "none" and not self.pool.host_bytes:
            return "store.kind", "blocks pass through the prefix pool; set pool.host_bytes"
        return None

    def _mooncake_contradiction(self) -> tuple[str, str] | None:
        for key, value in (("transport", self.transport), ("store.kind", self.store.kind)):
            if value == "mooncake" and not self.mooncake.allow_open_ports:
                return key, (
                    "Mooncake listens on every address, and whoever reaches it can read and write "
                    "KV; on a trusted network, set mooncake.allow_open_ports: true"
                )
        if self.transport == "mooncake" and self.auth.tls_cert_file:
            return "transport", "Mooncake does not encrypt; use tcp, or a secret in place of TLS"
        if self.mooncake.devices and self.mooncake.protocol != "rdma":
            return "mooncake.devices", "only RDMA uses them; set mooncake.protocol: rdma"
        return None
