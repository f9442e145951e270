"""What the links of one daemon have in common."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvxferd import _native
from kvxferd._core.transfer.lifecycle import Timeouts
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.fabric import Fabric
from kvxferd._daemon.peers.auth.credentials import Credentials


@dataclass
class Node:
    config: Config
    credentials: Credentials
    timeouts: Timeouts
    heartbeat_seconds: float
    tick_seconds: float
    data_plane: _native.DataPlane
    workers: _native.Workers
    ids: Iterator[int]
    fabric: Fabric | None = None  # once it has started
    why_no_fabric: str = ""
    resumptions: int = 0  # of links to a source
