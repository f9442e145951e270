"""One rank's state at its daemon. It outlives any one connection, and handles what comes back."""

import contextlib
import os
import threading
from collections.abc import Sequence
from concurrent import futures
from functools import partial

from kvxferd import _native
from kvxferd._client.cache import AttachedCache
from kvxferd._client.connection import Connection, log, refusal
from kvxferd._client.fallbacks import FallbackReporter
from kvxferd._client.metadata.readback import Readback
from kvxferd._client.open_transfers import OpenTransfers
from kvxferd._client.prefix import Lookups
from kvxferd._client.signals import Counters, KeyedQueue, OwnQueue, Signals
from kvxferd._client.watch import Watch
from kvxferd._core.errors import DaemonError, Failure, Reason
from kvxferd._core.layout.layout import version_of
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import Message, Refused, unexpected
from kvxferd._memory import sealed_memfd

_MAP_SECONDS = 30.0
_NO_SHARED_STAGING = "this rank goes without the daemon's shared staging memory: %s"


class Session:
    def __init__(
        self, path: str, hello: messages.Attach, counter_suffix: str, wait_seconds: float
    ) -> None:
        self.lock = threading.Lock()
        self.cache: AttachedCache | None = None
        self.address = ""
        self.ring_bytes = 0
        self.ring_node: int | None = None
        self.has_prefix_pool = False
        self.closed = False
        self._layout_version = 1  # the newest that the daemon reads
        self._mapping: futures.Future[None] | None = None
        self._daemons_lost = 0
        self.direct_settings: messages.DirectSettings | None = None
        self._pinning: threading.Thread | None = None
        self._connection = Connection(path, self.lock)
        self.signals = Signals(self._connection)
        self.lookups = Lookups(self.lock, self._connection)
        self.watch = Watch()
        self.readback = Readback(self.lock)
        self._fallbacks = FallbackReporter(self._connection)
        self._control_table_fd = sealed_memfd("kvxferd-board", _native.CONTROL_TABLE_BYTES)
        try:
            control_table = _native.ControlTable(self._control_table_fd)
            self.transfers = OpenTransfers(self.lock, self._connection, control_table)
            if hello.rank is None:
                pass  # it only looks up
            elif hello.signals == "client":
                self.signals = OwnQueue(self._connection)
            elif hello.signals == "external":
                self.signals = KeyedQueue(self._connection, control_table)
            else:
                self.signals = Counters(self._connection, counter_suffix)
            self._connection.start(
                self, hello, [self._control_table_fd, *self.signals.fds], wait_seconds
            )
        except BaseException:
            self.on_closed()
            raise

    def check_can_map(self) -> None:
        if self.closed:
            raise RuntimeError("the connection is closed")
        if self.cache is not None:
            raise ValueError("this rank has its cache already; a connection holds one")

    def map(self, cache: AttachedCache) -> None:
        """Hands the cache to the daemon and waits for its answer. If it raises, that is closed."""
        mapping: futures.Future[None] = futures.Future()
        with contextlib.ExitStack() as undo:
            undo.callback(cache.close)
            with self.lock:
                self.check_can_map()
                self._post_map(cache)
                undo.pop_all()
                self.cache = cache
                self.transfers.device_progress = cache.progress
                self.transfers.device_copier = cache.copier
                if not self._connection.up:
                    return  # it goes to the daemon when that is back
                self._mapping = mapping
        try:
            mapping.result(_MAP_SECONDS)
        except futures.TimeoutError:
            log.warning("the daemon has not confirmed the cache in %g s", _MAP_SECONDS)
        if cache.direct is not None:  # so that even the first transfer can take it
            cache.direct.await_start(_MAP_SECONDS)
            with self.lock:
                self._fallbacks.update(cache.fallbacks())

    def close(self) -> None:
        if self._connection.inherited:
            return
        with self.lock:
            self.closed = True
            self.transfers.abort_all(Failure(Reason.CANCELLED, "an engine closed its connection"))
        self.readback.close()
        self._connection.close()

    # What the connection calls.

    def on_attached(self, attached: messages.Attached) -> None:
        self.signals.attached(attached)
        self.address, self.ring_bytes = attached.address, attached.ring_bytes
        self.ring_node, self.direct_settings = attached.ring_node, attached.direct
        self.has_prefix_pool = attached.pool_bytes > 0
        if self.has_prefix_pool:
            self.transfers.expect_loads()
        self._layout_version = messages.LAYOUT_VERSIONS[attached.version]
        if self.cache is not None:
            try:
                self._post_map(self.cache)
            except BaseException:
                self.signals.lost()
                raise

    def on_message(self, message: Message) -> None:
        if isinstance(message, messages.Ended):
            self.transfers.release(message.handle, message.failure, message.payload)
        elif isinstance(message, messages.Found):
            self.lookups.answer(message)
        elif isinstance(message, messages.Held):
            self.watch.hear(message)
        elif isinstance(message, messages.Mapped):
            self._fallbacks.mapped()
            if self.cache is not None and self.cache.direct is not None:
                post = partial(self._post_unless_lost, self._daemons_lost)
                self.cache.direct.use(self.direct_settings, post)
            if message.shared_staging_bytes is None:
                self._answer_map(None)
            else:
                self._start_pinning(message.shared_staging_bytes)
        elif isinstance(message, messages.AddSource | messages.RemoveSource):
            if self.cache is not None and self.cache.direct is not None:
                self.cache.direct.hear(message)
        elif isinstance(message, Refused):
            self._answer_map(refusal(message))
        else:
            raise unexpected(message)

    def on_silent(self, detail: str) -> None:
        self.transfers.abort_all(Failure(Reason.DAEMON_LOST, detail))

    def on_lost(self, detail: str) -> None:
        self._daemons_lost += 1
        self.transfers.release_all(Failure(Reason.DAEMON_LOST, f"the daemon is gone: {detail}"))
        self.lookups.lost()
        self.watch.lost()
        self._fallbacks.lost()
        self.signals.lost()
        self._answer_map(DaemonError("the connection is closed") if self.closed else None)

    def on_tick(self, now: float) -> float:
        self.signals.tick(now)
        if self.cache is not None:
            self._fallbacks.update(self.cache.fallbacks())
        return self.transfers.expire(now)

    def on_closed(self) -> None:
        self.signals.close()
        os.close(self._control_table_fd)
        self._drop_cache()

    def is_waiting(self) -> bool:
        return bool(self.transfers)

    def _post_map(self, cache: AttachedCache) -> None:
        if version_of(cache.shape.layout) > self._layout_version:
            raise DaemonError("this daemon is too old for dcp_size, chunked or rows: upgrade it")
        first, *others = cache.shape.block_counts
        call = messages.Map(cache.shape.rank_desc, first, cache.ring_bytes, others)
        self._connection.post(call, [cache.fd, cache.progress_fd])
        self.signals.mapped(cache)

    def _post_unless_lost(self, lost: int, message: Message, fds: Sequence[int]) -> None:
        """For a thread without the lock, which answers the daemon that came after so many."""
        with self.lock:
            if lost == self._daemons_lost:
                self._connection.post(message, fds)

    def _start_pinning(self, size: int) -> None:
        """Lets the device copier use the daemon's shared staging. Pinning is slow and may wait for
        the device, so a thread does it, without the lock."""
        fd = self._connection.take_fd()
        arguments = self._pinning, self._daemons_lost, self.cache, fd, size
        thread = threading.Thread(target=self._pin, args=arguments, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            os.close(fd)
            log.warning(_NO_SHARED_STAGING, error)
            self._answer_map(None)
        else:
            self._pinning = thread

    def _pin(
        self, earlier: threading.Thread | None, lost: int, cache: AttachedCache, fd: int, size: int
    ) -> None:
        if earlier is not None:
            earlier.join()  # the device copier keeps the last shared staging that it is given
        number = None
        try:
            if (copier := cache.copier) is not None:
                number = copier.borrow(_native.Ring(fd, size, _native.RingUse.SHARED_STAGING))
        except Exception as error:  # noqa: BLE001
            log.warning(_NO_SHARED_STAGING, error)
        os.close(fd)
        with self.lock:
            if lost == self._daemons_lost:
                if number is not None:
                    self._connection.post(messages.Borrow(number))
                self._answer_map(None)

    def _answer_map(self, error: Exception | None) -> None:
        mapping, self._mapping = self._mapping, None
        if mapping is None:
            if error is not None and not self.closed:
                log.error("%s", error)
        elif error is None:
            mapping.set_result(None)
        else:
            self._drop_cache()
            mapping.set_exception(error)

    def _drop_cache(self) -> None:
        if self.cache is not None:
            self.cache.close()
            self.transfers.device_copier = self.cache.copier  # still there if a copy hangs
            self.cache = None
