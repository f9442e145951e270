"""Finds a silent partner, with no traffic while nothing depends on it."""

from enum import Enum, auto


class Verdict(Enum):
    FINE = auto()
    ASK = auto()  # send a ping now
    SILENT = auto()


class Liveness:
    def __init__(self, patience_seconds: float) -> None:
        self._patience = patience_seconds
        self._heard = True
        self._quiet_since = 0.0
        self._asked_at: float | None = None

    def heard(self) -> None:
        self._heard = True

    def check(self, now: float, needed: bool) -> Verdict:
        """Call several times per patience. `needed`: some transfer waits on the partner."""
        if self._heard:
            self._heard, self._quiet_since, self._asked_at = False, now, None
        if self._asked_at is not None:
            # Counted from the ping, so that a pause of our own is not held against the partner.
            late = now - self._asked_at >= 0.75 * self._patience
            return Verdict.SILENT if late and needed else Verdict.FINE
        if needed and now - self._quiet_since >= 0.25 * self._patience:
            self._asked_at = now
            return Verdict.ASK
        return Verdict.FINE
