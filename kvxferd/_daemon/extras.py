"""Starts Mooncake, if the config asks for it."""

import contextlib

from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.fabric import Fabric
from kvxferd._daemon.node import Node
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.helper import HelperError
from kvxferd._daemon.runtime.sockets import StartError, memory_for


async def start(node: Node, stack: contextlib.AsyncExitStack) -> None:
    """Raises StartError."""
    node.why_no_fabric = _why_no_fabric(node.config)
    if not node.why_no_fabric:
        await _start_fabric(node, stack)


def _why_no_fabric(config: Config) -> str:
    if config.transport != "auto":
        return "" if config.transport == "mooncake" else f"transport is {config.transport}"
    if not config.mooncake.allow_open_ports:
        return "mooncake.allow_open_ports is false"
    if config.auth.tls_cert_file:
        return "it does not encrypt"
    return "" if config.mooncake.protocol == "rdma" else "its TCP is slower than ours"


async def _start_fabric(node: Node, stack: contextlib.AsyncExitStack) -> None:
    with memory_for("mooncake.staging_bytes"):
        fabric = Fabric(node.config, node.workers, node.heartbeat_seconds)
    try:
        await fabric.start()
    except HelperError as error:
        if node.config.transport == "mooncake":
            raise StartError(f"transport is mooncake, but {error}") from None
        node.why_no_fabric = str(error)
        logs.warning("going on without Mooncake", detail=error)
    else:
        stack.push_async_callback(fabric.close)
        node.fabric = fabric
        logs.info("Mooncake is ready", protocol=fabric.protocol)
