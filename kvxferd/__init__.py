"""Move an LLM's KV cache from prefill to decode nodes, layer by layer, while prefill still runs.

The names below, `kvxferd.ops` and the adapters in `kvxferd.engines` are the whole public API.
Everything whose name, or whose package's name, starts with an underscore may change in any release.
"""

from kvxferd import gate
from kvxferd._client.cache import Cache
from kvxferd._client.engine import Engine, connect, parse_sources
from kvxferd._client.step import Step
from kvxferd._client.transfer import Send, Transfer
from kvxferd._client.watch import PoolChange
from kvxferd._core.errors import DaemonError, TransferError
from kvxferd._core.layout.layout import Layout
from kvxferd._core.layout.rank import Rank
from kvxferd._core.planes import Plane
from kvxferd._native import AttentionMetadataView, ExpandedDecodeMetadataView

__all__ = [
    "AttentionMetadataView",
    "Cache",
    "DaemonError",
    "Engine",
    "ExpandedDecodeMetadataView",
    "Layout",
    "Plane",
    "PoolChange",
    "Rank",
    "Send",
    "Step",
    "Transfer",
    "TransferError",
    "connect",
    "gate",
    "parse_sources",
]
