"""Starts a rank's direct path as its daemon's config says, and passes on what the daemon asks.

A library is slow to start and to end. So a thread does that, and the connection to the daemon never
waits for it.
"""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvxferd import _native
from kvxferd._client.direct.running import RunningPath
from kvxferd._client.direct.sources import Sources
from kvxferd._core import limits
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import Message
from kvxferd._devices import Device

Post = Callable[[Message, Sequence[int]], None]  # to one daemon, and to none that comes after it

_FIX = "Its transfers are staged until that is mended and the engine is restarted."
_CLOSE_SECONDS = 1.0


class DirectControl:
    """Its caller makes one call at a time."""

    def __init__(self, device: Device, copier: _native.DeviceCopier) -> None:
        self._device = device
        self._lock = threading.Lock()  # for these three
        self._copier: _native.DeviceCopier | None = copier  # until close()
        self._path: RunningPath | None = None
        self._sources: Sources | None = None
        self._problem: str | None = None
        self._starting: threading.Thread | None = None

    def use(self, settings: messages.DirectSettings | None, post: Post) -> None:
        """For each daemon, once it has mapped the cache."""
        if settings is None and self._starting is None:
            return
        arguments = self._starting, settings, post
        thread = threading.Thread(target=self._start, args=arguments, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            self._problem = str(error)
        else:
            self._starting = thread

    def await_start(self, seconds: float) -> None:
        """Any thread may call this."""
        if (starting := self._starting) is not None:
            starting.join(seconds)

    def hear(self, message: messages.AddSource | messages.RemoveSource) -> None:
        if (sources := self._sources) is None:
            return
        if isinstance(message, messages.AddSource):
            sources.add(message.source, message.offer)
        else:
            sources.remove(message.source)

    def fallbacks(self) -> list[tuple[str, str, str]]:
        return [] if self._problem is None else [("direct", self._problem, _FIX)]

    def close(self) -> bool:
        """Returns whether nothing touches the engine's tensors any more."""
        with self._lock:
            path, sources = self._path, self._sources
            self._path = self._sources = self._copier = None
        stopped = path is None or path.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in filter(None, [self._starting, *(sources.abandon() if sources else ())]):
            thread.join(max(deadline - time.monotonic(), 0))
        return stopped

    def _start(
        self, earlier: threading.Thread | None, settings: messages.DirectSettings | None, post: Post
    ) -> None:
        if earlier is not None:
            earlier.join()
        path = self._forget_last_daemon(settings)
        if settings is None or (copier := self._copier) is None:
            return
        try:
            path = path or RunningPath(self._device, copier, settings)
        except Exception as error:  # noqa: BLE001 - whatever a library raises, staging still works
            self._problem = str(error).rstrip(".") or type(error).__name__
            return
        with self._lock:
            closed = self._copier is None
            if not closed:
                self._path, self._sources = path, Sources(path, partial(_answer, post))
        if closed:
            path.close()
        else:
            post(messages.DirectRing(settings.ring_bytes, path.offer), [path.fd])

    def _forget_last_daemon(self, settings: messages.DirectSettings | None) -> RunningPath | None:
        """Returns the running path, if it has these settings."""
        with self._lock:
            sources, self._sources, self._problem = self._sources, None, None
        for thread in sources.remove_all() if sources else ():
            thread.join()
        with self._lock:
            if (path := self._path) is None or path.settings == settings:
                return path
            self._path = None
        path.close()
        return None


def _answer(post: Post, source: int, problem: str | None) -> None:
    post(messages.SourceTried(source, problem and problem[: limits.DETAIL_CHARS_MAX]), ())
