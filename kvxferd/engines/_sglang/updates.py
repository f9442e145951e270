"""Follows the weights of a running server, in one of its scheduler processes."""

import contextlib
import hashlib
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from kvxferd.engines._sglang.releases import log


class WeightUpdates:
    """Its methods are hooks. Each gets SGLang's own method first."""

    def __init__(self) -> None:
        self.count = 0  # of all updates, also those that failed
        self.has_failed = False  # so the weights may be a mix that no other server has
        self._version: str | None = None  # the last that an update has named
        self._unnamed = 0  # updates since then
        self.digest = self._digest()  # equal on two servers that have had the same updates

    def recorded(self, original: Callable[..., None], new_version: str | None) -> None:
        """After each load that succeeds, and for /update_weight_version."""
        self._changed(new_version)
        original(new_version)

    def session_begins(self, original: Callable[..., Any], *args: Any) -> Any:
        """A trainer may then write the weights over RDMA, with no load."""
        reply = original(*args)
        if reply.success:
            self._changed(None)
        return reply

    @contextlib.contextmanager
    def loading(self, original: Callable[..., Any], *args: Any) -> Iterator[None]:
        count = self.count
        try:
            with original(*args):
                yield
        finally:
            if self.count == count:
                self.has_failed = True
                self._changed(None)
                log.error(
                    "An update of the weights has failed, so kvxferd pairs this server with no "
                    "other. Restart it, or repeat the update with a weight_version"
                )

    def _changed(self, version: str | None) -> None:
        self.count += 1
        self._unnamed += 1
        if version:
            self._version, self._unnamed, self.has_failed = version, 0, False
        self.digest = self._digest()

    def _digest(self) -> bytes:
        if self.has_failed:
            return secrets.token_bytes(32)
        return hashlib.sha256(repr((self._version, self._unnamed)).encode()).digest()
