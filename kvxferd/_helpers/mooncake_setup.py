"""What Mooncake's Transfer Engine and its Store both need before they start."""

import importlib
import ipaddress
import json
import math
import os
import socket
from typing import Any

from kvxferd._helpers.process import Staging, VendorError

PEER_TO_PEER = "P2PHANDSHAKE"  # in place of a metadata server
_INSTALL = "pip install 'mooncake-transfer-engine-non-cuda>=0.3.13.post1,<0.4'"


def load(
    module: str, protocol: str, devices: list[str], seconds: float, install: str = _INSTALL
) -> Any:
    """Mooncake takes its settings from the environment, where the operator's own come first."""
    store = {
        "MC_RPC_TIMEOUT_MS": math.ceil(seconds * 1000),
        "MC_STORE_CLIENT_SETUP_RETRIES": 3,
        "MC_TCP_SLICE_SIZE": 2 << 20,  # so that the range of an object that is read is one request
    }
    for name, value in {
        "MC_LOG_LEVEL": "ERROR",
        "MC_TCP_ENABLE_CONNECTION_POOL": 1,
        "MC_TCP_SLICE_SIZE": 1 << 20,
        "MC_TCP_STATUS_TIMEOUT_SEC": math.ceil(seconds),
        "MC_TCP_PROGRESS_TIMEOUT_SEC": math.ceil(seconds),
        **(store if module == "store" else {}),
    }.items():
        os.environ.setdefault(name, str(value))
    # Whatever protocol it is told, it takes RDMA where it finds a device, and else TCP.
    if protocol == "tcp":
        os.environ["MC_FORCE_TCP"] = "1"
    else:
        os.environ.pop("MC_FORCE_TCP", None)
    loaded = _import(module, install)
    if protocol == "rdma":
        _check_devices(devices)
    return loaded


def start_engine(engine: Any, host: str, protocol: str, devices: list[str]) -> str:
    """Returns the address under which its peers know it."""
    address = numeric(host)
    if engine.initialize(address, PEER_TO_PEER, protocol, ",".join(devices)) != 0:
        raise VendorError(f"Mooncake's Transfer Engine did not start with {protocol} on {host}")
    return address


def numeric(host: str) -> str:
    try:
        found = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise VendorError(f"cannot resolve {host}: {error}; set mooncake.host") from None
    if host == socket.gethostname() != "localhost" and ipaddress.ip_address(found).is_loopback:
        raise VendorError(
            f"this host's name, {host}, means {found}, which no other host can dial; "
            f"set mooncake.host"
        )
    return f"[{found}]" if ":" in found else found


def check_registered(status: int, staging: Staging) -> None:
    if status != 0:
        raise VendorError(
            f"Mooncake cannot register {staging.size} bytes (error {status}); "
            f"raise the limit on locked memory (ulimit -l)"
        )


def _import(module: str, install: str = _INSTALL) -> Any:
    try:
        return importlib.import_module(f"mooncake.{module}")
    except ModuleNotFoundError:
        raise VendorError(f"Mooncake is not installed; {install}") from None
    except ImportError as error:
        raise VendorError(
            f"Mooncake cannot be loaded: {error}; on Debian it needs "
            f"apt-get install libibverbs1 libnuma1 libcurl4"
        ) from None


def _check_devices(wanted: list[str]) -> None:
    topology = json.loads(_import("engine").TransferEngine().get_local_topology(""))
    found = {name for place in (topology or {}).values() for names in place for name in names}
    if not found:
        raise VendorError(
            "there is no RDMA device; install its driver and ibverbs-providers, give the "
            "container /dev/infiniband, or set mooncake.protocol: tcp"
        )
    if missing := [name for name in wanted if name not in found]:
        raise VendorError(
            f"there is no RDMA device {missing[0]}; "
            f"in mooncake.devices, choose from {', '.join(sorted(found))}"
        )
