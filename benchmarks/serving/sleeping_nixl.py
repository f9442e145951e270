"""NixlConnector at its best on a host with few cores.

NIXL's Python API gives its progress thread a wait of 0, so that thread takes a whole core even when
nothing moves. vLLM has no option for that. With a wait, it sleeps until UCX has an event.
"""

from typing import Any

from nixl_cu12 import _api  # type: ignore[import-not-found, unused-ignore]
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector

__all__ = ["NixlConnector"]

_WAIT_MICROSECONDS = 100_000
_new_agent = _api.nixlBind.nixlAgent


def _new_sleeping_agent(name: str, config: Any) -> Any:
    config.pthrDelay = _WAIT_MICROSECONDS
    return _new_agent(name, config)


_api.nixlBind.nixlAgent = _new_sleeping_agent
