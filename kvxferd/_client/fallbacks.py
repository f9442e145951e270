"""Tells the engine's log and the daemon where a rank's device goes a slower way than it could."""

from collections.abc import Iterable

from kvxferd._client.connection import Connection, log
from kvxferd._core import limits
from kvxferd._core.protocol.client import Fallback, Fallbacks


class FallbackReporter:
    """Every method needs the lock."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._logged: list[Fallback] = []
        self._told: list[Fallback] | None = None  # None while no daemon would listen

    def mapped(self) -> None:
        self._told = [] if self._connection.version >= 5 else None

    def lost(self) -> None:
        self._told = None

    def update(self, found: Iterable[tuple[str, str, str]]) -> None:
        """Takes all that hold now: the feature, the cause and the fix of each."""
        most = limits.FALLBACK_CHARS_MAX
        fallbacks = [Fallback(feature, cause[:most], fix[:most]) for feature, cause, fix in found]
        for new in fallbacks:
            if new not in self._logged:
                log.warning("this rank goes without %s: %s. %s", new.title, new.cause, new.fix)
        self._logged = fallbacks
        if self._told is not None and self._told != fallbacks:
            self._connection.post(Fallbacks(fallbacks))
            self._told = fallbacks
