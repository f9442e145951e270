"""Adds and removes the sources that one daemon names. A library may wait for a peer, so a few
threads make those calls, and end when there are none left."""

import contextlib
import threading
from collections.abc import Callable

from kvxferd._client.direct.running import RunningPath
from kvxferd._core.protocol.direct import RingOffer

_THREADS_MAX = 8


class Sources:
    def __init__(self, path: RunningPath, answer: Callable[[int, str | None], None]) -> None:
        """`answer` hears of each source that was tried, and why it cannot be read."""
        self._path, self._answer = path, answer
        self._lock = threading.Lock()
        self._waiting: dict[int, RingOffer | None] = {}  # None is a removal
        self._known: set[int] = set()  # to the library, or about to be
        self._busy: set[int] = set()
        self._threads: set[threading.Thread] = set()

    def add(self, id: int, offer: RingOffer) -> None:
        with self._lock:
            self._waiting[id] = offer
            self._start_thread()

    def remove(self, id: int) -> None:
        with self._lock:
            self._waiting.pop(id, None)
            if id in self._known:
                self._waiting[id] = None
                self._start_thread()

    def remove_all(self) -> list[threading.Thread]:
        """That is done when these threads have ended."""
        with self._lock:
            self._waiting = dict.fromkeys(self._known)
            if self._waiting:
                self._start_thread()
            return list(self._threads)

    def abandon(self) -> list[threading.Thread]:
        """No more calls begin. Returns the threads that may be in one."""
        with self._lock:
            self._waiting.clear()
            return list(self._threads)

    def _start_thread(self) -> None:
        if len(self._threads) < _THREADS_MAX:
            thread = threading.Thread(target=self._work, name="kvxferd-sources", daemon=True)
            with contextlib.suppress(RuntimeError):  # the call waits for the next thread
                thread.start()
                self._threads.add(thread)

    def _work(self) -> None:
        id = None
        while (call := self._next_after(id)) is not None:
            id, offer = call
            if offer is None:
                self._path.remove_source(id)
            else:
                self._answer(id, self._path.add_source(id, offer))

    def _next_after(self, done: int | None) -> tuple[int, RingOffer | None] | None:
        with self._lock:
            self._busy -= {done}
            id = next((id for id in self._waiting if id not in self._busy), None)
            if id is None:
                self._threads.remove(threading.current_thread())
                return None
            offer = self._waiting.pop(id)
            self._busy.add(id)
            (self._known.discard if offer is None else self._known.add)(id)
            return id, offer
