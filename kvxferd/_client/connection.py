"""The socket to the daemon: never blocks a caller, and comes back when the daemon does."""

import contextlib
import logging
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Protocol

from kvxferd._core import limits
from kvxferd._core.errors import DaemonError
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import Message, Ping, Pong, ProtocolError, Refused
from kvxferd._core.protocol.liveness import Liveness, Verdict
from kvxferd._wire import Wire, explain

log = logging.getLogger("kvxferd")

_HANDSHAKE_SECONDS = 10.0
_RETRY_SECONDS = 0.1
_CLOSE_SECONDS = 2.0
_DISCARD_BYTES = 64 << 10
_BATCH_BYTES = 4 << 10  # from so many on, the daemon may as well begin
_BATCHED = frozenset(
    (
        messages.Send,
        messages.Extend,
        messages.Receive,
        messages.Save,
        messages.Load,
        messages.StepBegin,
    )
)
_FROM_AN_OLDER_DAEMON = ("no common protocol version", "a message is malformed")


class _NoAnswerError(DaemonError):
    """The daemon may still be starting."""


class Owner(Protocol):
    """Each of these is called with the lock held."""

    def on_attached(self, attached: messages.Attached) -> None: ...

    def on_message(self, message: Message) -> None: ...

    def on_silent(self, detail: str) -> None:
        """The daemon does not answer, but may still be running."""

    def on_lost(self, detail: str) -> None:
        """The daemon has closed its end or died. Either way it touches no block any more."""

    def on_tick(self, now: float) -> float:
        """Returns when it next has something to do."""

    def on_closed(self) -> None: ...

    def is_waiting(self) -> bool: ...


class CallBatch:
    """What `Engine.batch` returns."""

    def __init__(self, connection: "Connection", lock: threading.Lock) -> None:
        self._connection, self._lock = connection, lock

    def __enter__(self) -> None:
        self._connection.batching.append(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        connection, thread = self._connection, threading.get_ident()
        connection.batching.remove(thread)
        if thread not in connection.batching:
            with self._lock:
                connection.send_held()


class Connection:
    def __init__(self, path: str, lock: threading.Lock) -> None:
        self.inherited = False  # this is a forked child, and the connection is its parent's
        self.version = 0  # of the protocol, as agreed with the latest daemon
        self.batching: list[int] = []  # a thread for each open batch
        self._holding = False  # what is unsent waits for a batch, and not for room in the socket
        self._path = path
        self._lock = lock
        self._wire: Wire | None = None
        self._hung_up = False  # we send no more on this wire, and wait for the daemon's close
        self._closing = False
        self._wakeup_fd = -1

    def start(
        self, owner: Owner, hello: messages.Attach, fds: Sequence[int], wait_seconds: float
    ) -> None:
        """If it raises, the rank is free again."""
        self._owner, self._hello, self._fds = owner, hello, fds
        self._thread = threading.Thread(target=self._run, name="kvxferd-client", daemon=True)
        self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        _connections.add(self)
        try:
            self._attach_within(wait_seconds)
            self._thread.start()
        except BaseException:
            if self._thread.ident is None:
                self._drop_wire()
                self._close_wakeup()
            raise

    @property
    def up(self) -> bool:
        return self._wire is not None and not self._hung_up

    def post(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Needs the lock. Without a daemon the message is dropped: `on_lost` has dealt with it."""
        if self._wire is None or self._hung_up:
            return
        backed_up = self._wire.unsent_bytes and not self._holding  # the thread sees to that
        self._wire.queue(message, fds)
        self._holding = not backed_up
        if (
            type(message) not in _BATCHED
            or threading.get_ident() not in self.batching
            or self._wire.unsent_bytes >= _BATCH_BYTES
        ):
            self.send_held()

    def send_held(self) -> None:
        """Needs the lock."""
        holding, self._holding = self._holding, False
        try:
            if holding and self._wire is not None and not self._hung_up and not self._wire.flush():
                self.wake()
        except OSError:
            return  # the thread reads the end of the connection next

    def take_fd(self) -> int:
        """For `on_message`: the descriptor that came with the message. The caller closes it."""
        assert self._wire is not None
        return self._wire.take_fd()

    def wake(self) -> None:
        """Needs the lock."""
        if self._wakeup_fd >= 0:
            os.eventfd_write(self._wakeup_fd, 1)

    def close(self) -> None:
        """Waits briefly for the daemon to let go, so that the rank is free on return."""
        with self._lock:
            self._closing = True
            self.wake()
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_SECONDS)

    def drop_in_child(self) -> None:
        """A forked child that kept the socket would hide its parent's death from the daemon."""
        self.inherited = True
        self._drop_wire()
        self._close_wakeup()
        if self._lock.locked():  # by a thread that the child does not have
            self._lock.release()

    def _attach_within(self, seconds: float) -> None:
        deadline, told = time.monotonic() + seconds, False
        while True:
            try:
                return self._attach()
            except _NoAnswerError as error:
                if time.monotonic() >= deadline:
                    waited = f" (waited {seconds:g} s)" if seconds else ""
                    raise DaemonError(f"{error}{waited}") from None
                if not told:
                    log.warning("waiting up to %g s for the daemon at %s", seconds, self._path)
                    told = True
                time.sleep(_RETRY_SECONDS)

    def _attach(self) -> None:
        wire = Wire(dial(self._path), messages.FROM_DAEMON)
        try:
            attached = self._greet(wire)
            with self._lock:
                self._wire, self._hung_up, self.version = wire, False, attached.version
                self._liveness = Liveness(attached.stall_seconds)
                self._stall_seconds = attached.stall_seconds
                try:
                    self._owner.on_attached(attached)
                except BaseException:
                    self._wire = None
                    raise
        except BaseException:
            wire.close()
            raise
        if attached.version < 4 and self._hello.renamed_model is not None:
            log.warning(
                "the daemon at %s is older than this client: it pairs engines by the model's "
                "former name and compares no inputs; upgrade it",
                self._path,
            )

    def _greet(self, wire: Wire) -> messages.Attached:
        deadline = time.monotonic() + _HANDSHAKE_SECONDS
        try:
            wire.queue(self._hello, self._fds)
            with contextlib.suppress(BrokenPipeError):  # a refusal may be waiting to be read
                wire.flush()
            while (reply := next(wire.messages(), None)) is None:
                if self._closing or time.monotonic() > deadline:
                    raise TimeoutError(f"no answer in {_HANDSHAKE_SECONDS:g} s")
                _wait([(wire.socket.fileno(), select.POLLIN)], _RETRY_SECONDS)
                wire.read()
        except (ConnectionError, TimeoutError, EOFError) as error:
            raise _NoAnswerError(f"cannot attach to the daemon at {self._path}: {error}") from None
        except (OSError, ProtocolError) as error:
            problem = explain(error) if isinstance(error, OSError) else error
            raise DaemonError(f"cannot attach to the daemon at {self._path}: {problem}") from None
        if isinstance(reply, messages.Attached):
            return reply
        if isinstance(reply, Refused):
            raise refusal(reply)
        raise DaemonError(f"{self._path} did not answer as a kvxferd daemon does")

    def _run(self) -> None:
        """Nothing else ends this rank's transfers, so no exception may end this thread."""
        while (wire := self._wire) is not None:
            try:
                detail = self._serve(wire)
            except Exception as error:
                detail = f"the client failed with {type(error).__name__}: {error}"
                self._give_up(wire, detail)
                log.exception("giving up the connection to the daemon at %s", self._path)
                self._await_close(wire)
            with self._lock, _logged():
                self._drop_wire()
                self._owner.on_lost(detail)
            if not self._closing:
                log.warning("lost the daemon at %s (%s); attaching again", self._path, detail)
                self._attach_again()
        with self._lock:
            self._close_wakeup()
            self._owner.on_closed()

    def _give_up(self, wire: Wire, detail: str) -> None:
        with self._lock, _logged():
            self._hang_up(wire)
            self._owner.on_silent(detail)

    def _await_close(self, wire: Wire) -> None:
        """Discards what the daemon still says."""
        while True:
            try:
                _wait([(wire.socket.fileno(), select.POLLIN)], 1.0)
                if not wire.socket.recv(_DISCARD_BYTES):
                    return
            except ConnectionError:
                return
            except (OSError, MemoryError):
                time.sleep(_RETRY_SECONDS)

    def _drop_wire(self) -> None:
        wire, self._wire = self._wire, None
        if wire is not None:
            wire.close()

    def _close_wakeup(self) -> None:
        fd, self._wakeup_fd = self._wakeup_fd, -1
        if fd >= 0:
            os.close(fd)

    def _attach_again(self) -> None:
        last_problem = ""
        while not self._closing:
            try:
                self._attach()
            except Exception as error:  # noqa: BLE001
                problem = explain(error) if isinstance(error, OSError) else str(error)
                if problem != last_problem:
                    log.warning("cannot attach again yet: %s", last_problem := problem)
                self._sleep([], _RETRY_SECONDS)
            else:
                log.info("attached to the daemon at %s again", self._path)
                return

    def _serve(self, wire: Wire) -> str:
        """Returns only at the end of the connection: nothing less proves that the daemon let go."""
        while True:
            with self._lock:
                try:
                    wire.read()
                except (EOFError, ConnectionError) as error:
                    return str(error)
                self._dispatch(wire)
                now = time.monotonic()
                self._watch(wire, now)
                due = min(self._owner.on_tick(now), now + min(self._stall_seconds / 8, 1.0))
                events = select.POLLIN | (0 if self._flush(wire) else select.POLLOUT)
            self._sleep([(wire.socket.fileno(), events)], due - now)

    def _dispatch(self, wire: Wire) -> None:
        try:
            for message in wire.messages():
                self._liveness.heard()
                if not isinstance(message, Pong):
                    self._owner.on_message(message)
        except ProtocolError as error:
            self._hang_up(wire)
            self._owner.on_silent(str(error))

    def _watch(self, wire: Wire, now: float) -> None:
        verdict = self._liveness.check(now, self._owner.is_waiting())
        if verdict is Verdict.ASK:
            self.post(Ping())
        elif verdict is Verdict.SILENT:
            self._owner.on_silent(f"the daemon has not answered for {self._stall_seconds:g} s")
        if wire.unsent_bytes > limits.UNSENT_BYTES_MAX and not self._hung_up:
            self._hang_up(wire)
            self._owner.on_silent("the daemon has stopped reading")

    def _flush(self, wire: Wire) -> bool:
        """Returns whether there is nothing more to send."""
        with contextlib.suppress(OSError):
            if not self._hung_up and not wire.flush():
                return False
        if self._closing:
            self._hang_up(wire)
        return True

    def _hang_up(self, wire: Wire) -> None:
        self._hung_up = True
        with contextlib.suppress(OSError):
            wire.socket.shutdown(socket.SHUT_WR)

    def _sleep(self, watched: list[tuple[int, int]], seconds: float) -> None:
        if self._wakeup_fd in _wait([*watched, (self._wakeup_fd, select.POLLIN)], seconds):
            os.eventfd_read(self._wakeup_fd)


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("the client could not end its transfers")


def refusal(reply: Refused) -> Exception:
    advice = "; upgrade the daemon" if reply.detail.startswith(_FROM_AN_OLDER_DAEMON) else ""
    return (ValueError if reply.wrong_argument else DaemonError)(reply.detail + advice)


def _wait(watched: list[tuple[int, int]], seconds: float) -> list[int]:
    poll = select.poll()
    for fd, events in watched:
        poll.register(fd, events)
    return [fd for fd, _ in poll.poll(max(seconds, 0) * 1000)]


def dial(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    sock.settimeout(_HANDSHAKE_SECONDS)
    try:
        sock.connect(path)
    except OSError as error:
        sock.close()
        if "/" not in path and path.rpartition(":")[2].isdigit():
            raise ValueError(
                f"connect takes the path of the daemon's Unix socket, not {path}"
            ) from None
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise _NoAnswerError(
                f"no kvxferd daemon is running at {path}: start one with "
                f"`kvxferd serve --config FILE`, with `socket: {path}` in that file"
            ) from None
        raise DaemonError(f"cannot reach the daemon at {path}: {error}") from None
    return sock


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _drop_sockets_in_child() -> None:
    for connection in _connections:
        connection.drop_in_child()


os.register_at_fork(after_in_child=_drop_sockets_in_child)
