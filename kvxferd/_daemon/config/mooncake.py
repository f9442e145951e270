"""The settings that all uses of Mooncake have in common."""

import socket
from typing import Any

from kvxferd._daemon.config.keys import Config


def mooncake_settings(config: Config) -> dict[str, Any]:
    ours, dialled = config.mooncake, config.advertise or config.listen
    # Over RDMA a reader is dialled too, although its daemon may listen on loopback alone.
    unnamed = dialled.is_wildcard or (dialled.is_loopback and ours.protocol == "rdma")
    host = ours.host or (socket.gethostname() if unnamed else dialled.host)
    return {"host": host, "protocol": ours.protocol, "devices": ours.devices}
