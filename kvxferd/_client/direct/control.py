"""Starts a rank's direct path as its daemon's config says, and does what the daemon asks of it.

A library's calls may wait for a peer. So each runs in a thread of its own, and neither the engine
nor the connection to the daemon ever waits for one.
"""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvxferd import _native
from kvxferd._client.direct.running import RunningPath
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
        self._copier: _native.DeviceCopier | None = copier  # until close()
        self._lock = threading.Lock()  # for `_path` and `_copier`
        self._path: RunningPath | None = None
        self._problem: str | None = None
        self._post: Post | None = None
        self._starting: threading.Thread | None = None
        self._sources: dict[int, threading.Thread] = {}  # the latest call for each
        self._threads: list[threading.Thread] = []

    def use(self, settings: messages.DirectSettings | None, post: Post) -> None:
        """For each daemon, once it has mapped the cache. The sources of the last one are gone."""
        for id in list(self._sources):
            self._remove(id)
        self._post = post
        if settings is not None or self._starting is not None:
            self._starting = self._run(partial(self._start, settings, post), *self._threads)

    def await_start(self, seconds: float) -> None:
        """Any thread may call this."""
        if (starting := self._starting) is not None:
            starting.join(seconds)

    def hear(self, message: messages.AddSource | messages.RemoveSource) -> None:
        id = message.source
        if isinstance(message, messages.AddSource):
            assert self._post is not None
            add = partial(self._add, message, self._post)
            self._sources[id] = self._run(add, self._sources.get(id))
        elif id in self._sources:
            self._remove(id)

    def fallbacks(self) -> list[tuple[str, str, str]]:
        return [] if self._problem is None else [("direct", self._problem, _FIX)]

    def close(self) -> bool:
        """Returns whether nothing touches the engine's tensors any more."""
        with self._lock:
            path, self._path, self._copier = self._path, None, None
        stopped = path is None or path.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return stopped

    def _run(self, work: Callable[[], None], *after: threading.Thread | None) -> threading.Thread:
        def run() -> None:
            for earlier in filter(None, after):
                earlier.join()
            work()

        thread = threading.Thread(target=run, name="kvxferd-direct", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def _start(self, settings: messages.DirectSettings | None, post: Post) -> None:
        with self._lock:
            path, copier = self._path, self._copier
            outdated = path is not None and path.settings != settings
            self._path, self._problem = None if outdated else path, None
        if path is not None and outdated:
            path.close()
            path = None
        if settings is None or copier is None:
            return
        try:
            path = path or RunningPath(self._device, copier, settings)
        except Exception as error:  # noqa: BLE001 - whatever a library raises, staging still works
            self._problem = str(error).rstrip(".") or type(error).__name__
            return
        with self._lock:
            closed, new = self._copier is None, self._path is None
            self._path = None if closed else path
        if not closed:
            post(messages.DirectRing(settings.ring_bytes, path.offer), [path.fd])
        elif new:
            path.close()

    def _add(self, message: messages.AddSource, post: Post) -> None:
        if path := self._path:
            problem = path.add_source(message.source, message.offer)
            detail = problem and problem[: limits.DETAIL_CHARS_MAX]
            post(messages.SourceTried(message.source, detail), ())

    def _remove(self, id: int) -> None:
        if path := self._path:
            self._run(partial(path.remove_source, id), self._sources[id])
        del self._sources[id]
