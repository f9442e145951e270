"""The daemon's settings. configs/generate.py makes the schema and the reference from these keys."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields
from typing import Any, get_args

from kvxferd._core import limits
from kvxferd._core.address import DEFAULT_SOCKET, Address
from kvxferd._core.protocol.peer import CompressionMode
from kvxferd._core.sources import SourceRule
from kvxferd._daemon.config.transports import TRANSPORTS
from kvxferd._daemon.config.values import (
    BOOLEAN,
    CPUS,
    MODE,
    RATE,
    SHARE,
    Kind,
    choice,
    integer,
    or_auto,
    parsed_by,
    path,
    seconds,
    size,
    word,
)

_GROUP = word(r"[ -~]{1,256}", "a group's name or number")
_DEVICE = word(r"[\w.-]{1,64}", "a list of devices, such as [mlx5_0, mlx5_1]")
_HOST = word(r"[\w.-]{1,253}|[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F:.]+", "a host, without a port")
_METADATA_SERVER = word(
    r"P2PHANDSHAKE|[a-z]+://[!-~]{1,1000}", "P2PHANDSHAKE, or a URL such as etcd://10.0.0.1:2379"
)
_NAMESPACE = word(r"[ -~]{1,256}", "up to 256 ASCII characters")
_QUEUE_KEY = integer(-(1 << 31), (1 << 32) - 1)
_NODE = integer(0, 1023)
_RING = f"{limits.RING_BYTES_MIN >> 10}KiB", f"{limits.RING_BYTES_MAX >> 30}GiB"


def _master(text: str) -> str:
    if (servers := text.removeprefix("etcd://")) == text:
        return str(Address.parse_dialable(text))
    if len(addresses := servers.replace(",", ";").split(";")) > limits.SOURCES_MAX:
        raise ValueError(f"give at most {limits.SOURCES_MAX} of etcd's addresses")
    return "etcd://" + ";".join(str(Address.parse_dialable(each)) for each in addresses)


def _key(default: str, kind: Kind, meaning: str, live: bool = False) -> Any:
    """`default` is as a user would write it. A reload may change a key that is `live`."""
    return _field(kind.parse(default), kind=kind, meaning=meaning, live=live, default=default)


def _optional(kind: Kind, meaning: str, unset: str, value: str | None = "") -> Any:
    """`unset` says what holds without the key, which then has this value."""
    return _field(value, kind=kind, meaning=meaning, live=False, unset=unset)


def _list(kind: Kind, meaning: str, unset: str, live: bool = False) -> Any:
    return _field((), kind=kind, meaning=meaning, live=live, unset=unset, list=True)


def _field(value: Any, **spec: Any) -> Any:
    return field(default=value, metadata=spec)


def _section(kind: type) -> Any:
    return field(default_factory=kind, metadata={"section": kind})


@dataclass(frozen=True)
class AuthConfig:
    secret_file: str = _optional(
        path(), "Peers [authenticate](security.md) with a secret from this file", unset="none"
    )
    tls_cert_file: str = _optional(
        path(),
        "Peers authenticate and encrypt with [mutual TLS](security.md#mutual-tls): this daemon's "
        "certificate",
        unset="none",
    )
    tls_key_file: str = _optional(path(), "The certificate's private key", unset="none")
    tls_ca_file: str = _optional(
        path(), "The authorities that issue peers' certificates", unset="none"
    )


@dataclass(frozen=True)
class QueueConfig:
    path: str = _key(
        "/opt/",
        path(),
        "The path from which the [queue keys](signals.md#keys) of external signals are derived",
        live=True,
    )
    scheme: str = _key(
        "ftok",
        choice("ftok", "ftok_device", "ftok_shift", "custom", "custom_shift"),
        "`ftok`, `ftok_device`, `ftok_shift`, `custom` or `custom_shift`",
        live=True,
    )
    base_ids: tuple[int, ...] = _list(
        integer(1, limits.INT32_MAX),
        "For `ftok_shift` and `custom_shift`: a list with one id per node-local DP rank",
        unset="1024 for all",
        live=True,
    )
    devices: tuple[int, ...] = _list(
        integer(0, 1023),
        "For `ftok_device`: the engine's `CUDA_VISIBLE_DEVICES`, as a list",
        unset="each rank's index",
        live=True,
    )
    keys: tuple[int, ...] = _list(
        _QUEUE_KEY,
        "A list with one explicit key per node-local rank, in place of the scheme",
        unset="none",
        live=True,
    )
    dp_ranks_per_node: int = _key(
        "0",
        integer(0, limits.RANKS_MAX),
        "A rank's node-local DP rank is `dp` modulo this number. With 0, it is `dp`",
        live=True,
    )


@dataclass(frozen=True)
class MetricsConfig:
    listen: Address = _key(
        "127.0.0.1:9440", parsed_by(Address.parse), "Serves `/metrics`, `/healthz` and `/readyz`"
    )


@dataclass(frozen=True)
class PoolConfig:
    host_bytes: int = _key(
        "0",
        size("1B", or_zero=True),
        "The size of the [prefix pool](prefix-pool.md), all taken at start. 0 turns it off",
    )
    disk_path: str = _optional(
        path(), "The folder of [the disk tier](disk-pool.md), for this daemon alone", unset="none"
    )
    disk_bytes: int = _key(
        "0",
        size("64KiB", or_zero=True),
        "The most that the disk tier's files take. At least 64 KiB",
    )
    disk_timeout_seconds: float = _key(
        "2", seconds(0.05, 600), "How far a load may fall behind the next key's rate, 0.05 to 600"
    )
    disk_min_read_bytes_per_second: int = _key(
        "32MiB",
        size("1KiB", "1024GiB"),
        "A load that falls behind this rate fails. Lookups then skip the disk for 10 s",
    )
    disk_staging_bytes: int = _key(
        "192MiB",
        size("1MiB", "4096MiB"),
        "The buffer between the pool and the disk, as `store.staging_bytes` is for the store",
    )
    load_rate_bytes_per_second: int = _key(
        "0",
        RATE,
        "Caps all loads from the pool, even those being waited for. At least 4096, or 0 for no cap",
        live=True,
    )


@dataclass(frozen=True)
class StoreConfig:
    kind: str = _key(
        "none",
        choice("none", "mooncake", "memcache"),
        "`mooncake` or `memcache`: the [cluster store](cluster-pool.md) behind the prefix pool",
    )
    master: str | None = _optional(
        parsed_by(_master),
        "For Mooncake: its master's `host:port`, or `etcd://host:port;host:port` for masters that "
        "elect a leader there",
        unset="none",
        value=None,
    )
    metadata_server: str = _key(
        "P2PHANDSHAKE",
        _METADATA_SERVER,
        "For Mooncake: what the store's other clients use, such as `etcd://10.0.0.1:2379`",
    )
    config_file: str = _optional(path(), "For MemCache: its `mmc-local.conf`", unset="none")
    device_id: int = _key("0", integer(0, 1023), "For MemCache: the NPU that its client starts on")
    namespace: str = _optional(
        _NAMESPACE,
        "Only nodes with the same namespace share prefixes. Up to 256 ASCII characters",
        unset="empty",
    )
    required_at_start: bool = _key(
        "true", BOOLEAN, "Whether a store that cannot be used stops the start"
    )
    timeout_seconds: float = _key(
        "2", seconds(0.05, 600), "The store counts as down when a call takes longer, 0.05 to 600"
    )
    lookup_timeout_seconds: float = _key(
        "0.1", seconds(0.001, 0.2), "How long a lookup waits for the store, 0.001 to 0.2"
    )
    min_read_bytes_per_second: int = _key(
        "128MiB",
        size("1KiB", "1024GiB"),
        "A load fails if it falls `timeout_seconds` behind this rate. Lookups then skip the store "
        "for 10 s",
    )
    staging_bytes: int = _key(
        "192MiB",
        size("1MiB", "4096MiB"),
        "The buffer between the pool and the store, 1 MiB to 4 GiB. It must hold three to six "
        "blocks. If it is too small, the log gives the size that it needs",
    )


@dataclass(frozen=True)
class MooncakeConfig:
    allow_open_ports: bool = _key(
        "false",
        BOOLEAN,
        "Must be true for any use of Mooncake, which [is open to its "
        "network](security.md#mooncake-and-memcache)",
    )
    protocol: str = _key(
        "rdma",
        choice("rdma", "tcp"),
        "`rdma` or `tcp`, for the transport, the store and the direct path",
    )
    devices: tuple[str, ...] = _list(
        _DEVICE, "A list of the RDMA devices to use, such as `[mlx5_0, mlx5_1]`", unset="all"
    )
    host: str = _optional(
        _HOST,
        "Where other nodes reach this node's Mooncake. For RDMA, the host's name replaces a "
        "loopback address",
        unset="that of `advertise`",
    )
    staging_bytes: int = _key(
        "64MiB",
        size("4MiB", "256MiB"),
        "The transport's registered memory, half for each direction, 4 to 256 MiB",
    )


@dataclass(frozen=True)
class DirectConfig:
    library: str = _key(
        "none",
        choice("none", "nixl", "mooncake"),
        "`nixl` or `mooncake`: registered caches move [device to device](direct.md) through that "
        "library, which the engines need",
    )
    allow_open_ports: bool = _key(
        "false",
        BOOLEAN,
        "Must be true for the direct path, which [is open to its "
        "network](security.md#the-direct-path)",
    )
    ring_bytes: int = _key(
        "64MiB",
        size(*_RING),
        "The device memory that each rank gives the direct path, 64 KiB to 4 GiB. It takes up to a "
        "sixteenth more",
    )


@dataclass(frozen=True)
class StagingConfig:
    ring_bytes: int = _key(
        "64MiB",
        size(*_RING),
        "The pinned [ring](accelerators.md#the-ring) of each rank that calls `register`, 64 KiB "
        "to 4 GiB",
        live=True,
    )
    shared_bytes: int = _key(
        "0",
        size(*_RING, or_zero=True),
        "Pinned memory that the [DP ranks](dp.md#shared-staging) of each engine borrow beyond "
        "their rings. 0 turns it off; else 64 KiB to 4 GiB",
    )


@dataclass(frozen=True)
class DpConfig:
    sizing: str = _key(
        "auto",
        choice("auto", "equal"),
        "`auto` divides windows, shared staging and links [by need](dp.md). `equal` gives fixed "
        "shares, and transfers take turns",
    )
    across_nodes: bool = _key(
        "false",
        BOOLEAN,
        "Whether an engine's nodes share a link, and so [pool their windows](dp.md#across-nodes). "
        "Set it alike on all of them",
    )


@dataclass(frozen=True)
class GateConfig:
    loads: bool = _key(
        "true", BOOLEAN, "Whether loads (H2D) wait for [the gate](gate.md)", live=True
    )
    saves: bool = _key("true", BOOLEAN, "Whether saves (L2G) wait for the gate", live=True)
    sends: bool = _key("false", BOOLEAN, "Whether sends to decode wait for the gate", live=True)
    window_bytes: int = _key(
        "0",
        size("4KiB", or_zero=True),
        "The gated bytes that one rank may copy in one window; DP ranks pool theirs. 0 is no "
        "limit; else at least 4096",
        live=True,
    )
    prefetch_layers: int = _key(
        "2",
        integer(0, limits.LAYERS_MAX),
        "How many layers a gated load may run ahead of attention, 0 to 512",
        live=True,
    )
    prefetch_share: float = _key(
        "1",
        SHARE,
        "How much of each of those layers the load may copy: 0 to 1, or a percentage",
        live=True,
    )
    stagger_seconds: float = _key(
        "0",
        seconds(0, 1),
        "The delay between one rank's window and the next rank's, up to 1 s",
        live=True,
    )
    deadline_seconds: float = _key(
        "0.25",
        seconds(0.001),
        "A layer that has waited this long at the gate goes anyway, and is counted. At least 1 ms",
        live=True,
    )


@dataclass(frozen=True)
class AffinityConfig:
    cpus: tuple[range, ...] = _list(
        CPUS,
        "A list of CPUs and ranges, such as `[0-3, 8]`, for [the threads that move KV](#pinning)",
        unset="the NUMA node's, or any",
    )
    numa_node: int | None = _optional(
        _NODE,
        "The NUMA node for the daemon's memory and for staging rings",
        unset="any",
        value=None,
    )
    ring_nodes: tuple[int, ...] = _list(
        _NODE,
        "A list with the NUMA node of each node-local rank's staging ring",
        unset="as `numa_node`",
    )


@dataclass(frozen=True)
class LogConfig:
    level: str = _key(
        "info",
        choice("debug", "info", "warning", "error"),
        "`debug`, `info`, `warning` or `error`",
        live=True,
    )
    format: str = _key(
        "text", choice("text", "json"), "`text` or `json`, one line per event on stderr", live=True
    )


@dataclass(frozen=True)
class Config:
    socket: str = _key(
        DEFAULT_SOCKET, path(107), "The Unix socket for ranks. A `.lock` file is made beside it"
    )
    socket_mode: int = _key("0660", MODE, "The socket's permissions, in octal")
    socket_group: str | None = _optional(
        _GROUP,
        "The socket's group, by name or number. The daemon's user must be in that group",
        unset="the daemon's",
        value=None,
    )
    listen: Address = _key(
        "127.0.0.1:7440",
        parsed_by(Address.parse),
        'The one port for peers. Quote IPv6: `"[::1]:7440"`. Port 0 takes a free one',
    )
    advertise: Address | None = _optional(
        parsed_by(Address.parse_dialable),
        "What engines get as `engine.address`",
        unset="`listen`, or the host's name if that is a wildcard",
        value=None,
    )
    allow_unauthenticated_peers: bool = _key(
        "false",
        BOOLEAN,
        "Accepts peers that have no credentials, even with `auth`. Without `auth`, any `listen` "
        "other than loopback needs this",
    )
    allowed_sources: tuple[SourceRule, ...] = _list(
        parsed_by(SourceRule.parse),
        "A list of [the sources](security.md#allowed-sources) that this daemon may dial",
        unset="any",
        live=True,
    )
    transport: str = _key(
        "auto",
        choice("auto", *TRANSPORTS),
        "`auto`, `tcp`, `shm` or [`mooncake`](rdma.md). `auto` takes shared memory, else Mooncake"
        " over RDMA, else TCP. A named transport never falls back",
    )
    checksums: bool = _key(
        "true",
        BOOLEAN,
        "Checks all KV on TCP with CRC32C. A link goes without only if both daemons turn this "
        "off, or under TLS, which checks every byte itself",
        live=True,
    )
    compression: CompressionMode = _key(
        "auto",
        choice(*get_args(CompressionMode)),
        "`auto`, `always` or `never`: when bfloat16 KV is [compressed](compression.md) between "
        "hosts, with no bit changed",
        live=True,
    )
    send_rate_bytes_per_second: int = _key(
        "0",
        RATE,
        "Caps all the KV that this daemon sends, on any transport, as it is after compression. "
        "At least 4096, or 0 for no cap",
        live=True,
    )
    connections_per_peer: int | str = _key(
        "auto",
        or_auto(integer(1, limits.DATA_CONNECTIONS_MAX)),
        "Data connections that this daemon opens to each source, 1 to 16. `auto` is one for each "
        "attached rank, at least 2, and otherwise no more than the data threads",
        live=True,
    )
    data_threads: int | str = _key(
        "auto",
        or_auto(integer(1, limits.DATA_THREADS_MAX)),
        "Native threads that serve all data connections, 1 to 256. `auto` is two for each attached "
        "rank, as far as the daemon's CPUs and its cgroup's quota allow",
    )
    stall_timeout_seconds: float = _key(
        "30",
        seconds(0.05),
        "A transfer fails if, for this long, its bytes are ready and do not move, its daemon or "
        "peer does not answer, or its device finishes no copy",
    )
    wait_timeout_seconds: float = _key(
        "300",
        seconds(0.05),
        "A transfer fails if it waits this long for the other side's call or for prefill's work",
    )
    heartbeat_timeout_seconds: float = _key(
        "3",
        seconds(0.05),
        "A transfer that is under way fails if its peer is silent for this long. A broken link "
        "ends if it is not back in this time. The stall timeout applies instead if it is less",
    )
    drain_timeout_seconds: float = _key(
        "20", seconds(0), "How long open transfers may go on after SIGTERM", live=True
    )
    auth: AuthConfig = _section(AuthConfig)
    queue: QueueConfig = _section(QueueConfig)
    metrics: MetricsConfig = _section(MetricsConfig)
    pool: PoolConfig = _section(PoolConfig)
    store: StoreConfig = _section(StoreConfig)
    mooncake: MooncakeConfig = _section(MooncakeConfig)
    direct: DirectConfig = _section(DirectConfig)
    staging: StagingConfig = _section(StagingConfig)
    gate: GateConfig = _section(GateConfig)
    dp: DpConfig = _section(DpConfig)
    affinity: AffinityConfig = _section(AffinityConfig)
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
        if self.queue.base_ids and not self.queue.scheme.endswith("_shift"):
            return "queue.base_ids", "it needs queue.scheme: custom_shift or ftok_shift"
        if self.queue.devices and self.queue.scheme != "ftok_device":
            return "queue.devices", "it needs queue.scheme: ftok_device"
        return (
            self._disk_contradiction()
            or self._store_contradiction()
            or self._mooncake_contradiction()
            or self._direct_contradiction()
        )

    def _disk_contradiction(self) -> tuple[str, str] | None:
        pool = self.pool
        if pool.disk_bytes and not pool.disk_path:
            return "pool.disk_bytes", "the disk tier also needs pool.disk_path"
        if pool.disk_path and not pool.disk_bytes:
            return "pool.disk_path", "the disk tier also needs pool.disk_bytes"
        if pool.disk_path and not pool.host_bytes:
            return "pool.disk_path", "blocks pass through the pool's memory; set pool.host_bytes"
        return None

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

    def _direct_contradiction(self) -> tuple[str, str] | None:
        if self.direct.library == "none":
            return None
        if not self.direct.allow_open_ports:
            return "direct.library", (
                "the library listens in each engine, and whoever reaches it can read KV; on a "
                "trusted network, set direct.allow_open_ports: true"
            )
        if self.auth.tls_cert_file:
            return (
                "direct.library",
                "the direct path does not encrypt; use a secret in place of TLS",
            )
        if self.transport not in ("auto", "tcp"):
            return "direct.library", "its links need TCP beside it; set transport: auto or tcp"
        return None


def _keys(kind: Any, prefix: str) -> Iterator[tuple[str, Field[Any]]]:
    for each in fields(kind):
        if "section" in each.metadata:
            yield from _keys(each.metadata["section"], f"{each.name}.")
        else:
            yield prefix + each.name, each


KEYS = dict(_keys(Config, ""))  # by their full names, such as pool.host_bytes
