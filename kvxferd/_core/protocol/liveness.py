"""Finds a silent partner, with no traffic while nothing depends on it."""

from enum import Enum, auto

# Shares of the timeout. Silence counts from a ping, which follows the start of a pause within
# 0.05 if checks are that frequent. So a pause of 0.9 passes, and a longer silence is found in time.
_ASK_SHARE, SILENT_SHARE = 0.025, 0.94
_GAP_SHARE_MAX = 0.25  # a longer gap between two checks is a pause of our own


class Verdict(Enum):
    FINE = auto()
    ASK = auto()  # send a ping now
    SILENT = auto()


class Liveness:
    def __init__(self, timeout_seconds: float) -> None:
        self.silent_seconds = 0.0  # for which a ping has had no answer, as of the last check
        self._timeout = timeout_seconds
        self._unanswered = False
        self._checked_at = self._ask_at = 0.0

    def heard(self) -> None:
        self._unanswered, self.silent_seconds = False, 0.0

    def check(self, now: float, needed: bool) -> Verdict:
        """Call at least eight times per timeout. `needed`: some transfer waits on the partner."""
        gap, self._checked_at = now - self._checked_at, now
        if self._unanswered:
            self.silent_seconds += min(gap, _GAP_SHARE_MAX * self._timeout)
            late = self.silent_seconds >= SILENT_SHARE * self._timeout
            return Verdict.SILENT if late and needed else Verdict.FINE
        if needed and now < self._ask_at:
            return Verdict.FINE
        self._unanswered, self._ask_at = needed, now + _ASK_SHARE * self._timeout
        return Verdict.ASK if needed else Verdict.FINE
