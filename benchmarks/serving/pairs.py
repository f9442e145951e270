"""A prefill and a decode server over TCP, with kvxferd's connector or with NixlConnector."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serving.processes import Server, connector

from benchmarks.ports import free_port
from kvxferd._cli.launch import LocalDaemon

ROLES = "kv_producer", "kv_consumer"
KV_BITS = 46080 * 8  # for one token of the model
FLAGS = "--max-model-len", 4096, "--max-num-batched-tokens", 2048, "--no-enable-prefix-caching"


def nixl_config(role: str, sleeping: bool = True) -> dict[str, Any]:
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    if not sleeping:
        return config
    best = {"num_threads": 0}  # its pool of threads for posting only adds hand-overs here
    module = "benchmarks.serving.sleeping_nixl"
    return config | {"kv_connector_module_path": module, "kv_connector_extra_config": best}


def nixl_environment(device: str, host: str) -> dict[str, str]:
    return {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": device,
        "UCX_TCP_TX_SEG_SIZE": "64k",
        "UCX_TCP_RX_SEG_SIZE": "64k",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }


@contextlib.contextmanager
def ours(folder: Path) -> Iterator[list[Any]]:
    with contextlib.ExitStack() as stack:
        servers = []
        for role in ROLES:
            daemon = stack.enter_context(LocalDaemon(folder, role, transport="tcp"))
            server = Server(folder, connector(role, daemon), *FLAGS)
            servers.append(stack.enter_context(contextlib.closing(server)))
        yield [server.ready() for server in servers]


@contextlib.contextmanager
def nixl(folder: Path, sleeping: bool = True) -> Iterator[list[Any]]:
    with contextlib.ExitStack() as stack:
        servers = []
        for role in ROLES:
            environment = nixl_environment("lo", "127.0.0.1")
            server = Server(folder, nixl_config(role, sleeping), *FLAGS, environment=environment)
            servers.append(stack.enter_context(contextlib.closing(server)))
        yield [server.ready() for server in servers]


def computed_tokens(server: Any) -> float:
    return float(server.metric("vllm:prompt_tokens_by_source_total", source="local_compute"))
