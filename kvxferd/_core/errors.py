"""Why a transfer fails, and the exceptions that callers see."""

from dataclasses import dataclass
from enum import Enum

from kvxferd._core import limits


class Reason(Enum):
    """docs/reliability.md explains each. They are metric labels too, so the set stays small."""

    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    STALLED = "stalled"
    MISMATCH = "mismatch"
    TAKEN = "taken"
    CHECKSUM = "checksum"
    PROTOCOL = "protocol"
    UNREACHABLE = "unreachable"
    PEER_LOST = "peer_lost"
    ENGINE_LOST = "engine_lost"
    DAEMON_LOST = "daemon_lost"
    STEP_FAILED = "step_failed"
    SHUTDOWN = "shutdown"
    OVERLOADED = "overloaded"
    DEVICE = "device"
    EVICTED = "evicted"
    POOL_FULL = "pool_full"


@dataclass(frozen=True)
class Failure:
    reason: Reason
    detail: str

    def __post_init__(self) -> None:
        # A detail may quote a peer or an exception. It must stay one short line that encodes.
        detail = self.detail[: limits.DETAIL_CHARS_MAX]
        if not detail.isprintable():
            detail = "".join(c if c.isprintable() else "?" for c in detail)
        object.__setattr__(self, "detail", detail)


def failed_load(failure: Failure, label: str = "a load") -> Failure:
    """What a send or save fails with when a load of its blocks has."""
    return Failure(failure.reason, f"{label} of its blocks failed: {failure.detail}")


class TransferError(Exception):
    """A transfer failed. `reason` is a short fixed word to branch on; `detail` is for people."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class DaemonError(ConnectionError):
    """The daemon is not running, or cannot do what was asked."""
