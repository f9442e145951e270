"""What the scheduler tells every worker in a step, and what they answer. vLLM carries both."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import base

Tables = dict[str, list[int | None]]  # by group
LOCAL = "local"  # the outcome where one engine is both prefill and decode

# Each call names its transfer by a number from the scheduler.


class Send(NamedTuple):
    number: int
    id: str
    tokens: int
    slot: int
    tag: bytes | None
    inputs: dict[str, bytes] | None = None
    blocks: Tables | None = None  # if its request runs in the step that opens it


class Probe(NamedTuple):
    """A send of no tokens, which succeeds when a `Release` of its id has come."""

    number: int
    id: str


class Extend(NamedTuple):
    number: int
    blocks: Tables


class Restart(NamedTuple):
    number: int


class Cancel(NamedTuple):
    number: int
    outcome: str | None = None  # what the metrics count it as. With one, its request goes on


class Withdraw(NamedTuple):
    number: int


class Receive(NamedTuple):
    number: int
    request: str  # the one that waits for it
    id: str
    sources: tuple[str, ...]
    blocks: Tables
    have: int
    tokens: int
    tag: bytes | None
    inputs: dict[str, bytes] | None = None


class Release(NamedTuple):
    """A receive of no tokens, for which nobody waits."""

    number: int
    id: str
    sources: tuple[str, ...]
    outcome: str | None  # what the metrics count it as, if at all


class Load(NamedTuple):
    number: int
    request: str
    keys: list[bytes]
    blocks: Tables
    first_block: int


class Save(NamedTuple):
    number: int
    slot: int | None  # without one, its blocks are final
    keys: list[bytes]
    blocks: Tables
    first_block: int


class Written(NamedTuple):
    """The chunks of a send that were left out of their steps."""

    number: int
    slot: int
    tokens: int


class Barrier(NamedTuple):
    """Ends with this step's forward pass."""

    number: int


Opening = Send | Probe | Receive | Release | Load | Save
Change = Extend | Written | Restart | Cancel | Withdraw
Call = Opening | Change | Barrier


@dataclass
class ConnectorMetadata(base.KVConnectorMetadata):
    calls: list[Call]
    chunks: list[tuple[int, int, int]] | None  # None if the model does not run


@dataclass
class WorkerMetadata(base.KVConnectorWorkerMetadata):
    ended: Counter[int] = field(default_factory=Counter)  # on how many ranks
    failed: set[int] = field(default_factory=set)

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(self.ended + other.ended, self.failed | other.failed)


@dataclass
class HandshakeMetadata(base.KVConnectorHandshakeMetadata):
    address: str  # of the worker's daemon
    name: Any  # its name for the model
