"""A control connection on the event loop."""

import asyncio
import contextlib
import socket
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol.framing import (
    DamagedError,
    Grammar,
    Handler,
    Handlers,
    Message,
    ProtocolError,
)
from kvxferd._wire import Wire, explain


class Channel:
    """Calls a handler for each message, and `on_broken` once if the other end fails.

    `on_broken` must close the channel. A handler's ProtocolError or ValueError breaks it too, so
    that one caller's nonsense costs only that caller.
    """

    def __init__(
        self,
        sock: socket.socket,
        grammar: Grammar,
        on_message: Callable[[Message], None],
        on_broken: Callable[[Failure], None],
    ) -> None:
        self.wire = Wire(sock, grammar)
        # It never calls back. What one turn of the loop sends goes out in one write.
        self.send: Callable[[Message], None] = self.wire.writer.write
        self.replay_log: _native.ReplayLog | None = None  # counts what is heard
        self.on_heard: Callable[[], None] = lambda: None  # before each run of messages is handled
        self.on_broken = on_broken
        self.on_drained: Callable[[], None] = lambda: None  # the socket has taken all that was sent
        self.closed = False
        self.finished = False  # we send no more
        self.broken = False
        self.hung_up = False  # the other end closed it, as the kernel does for a dead process
        self._loop = asyncio.get_running_loop()
        self._fd = sock.fileno()
        self._kinds = grammar.kinds
        self._handlers: dict[type[Message], Handler] = dict.fromkeys(self._kinds, on_message)
        self._watching_writes = False
        self._loop.add_reader(self._fd, self._read)
        self._flush_after_next_send()

    def handle(self, handlers: Handlers, otherwise: Handler) -> None:
        """From the next message on."""
        self._handlers.clear()  # which ends a run of messages that is being handled
        self._handlers = {**dict.fromkeys(self._kinds, otherwise), **handlers}

    def send_with(self, message: Message, fds: Sequence[int]) -> None:
        """Takes copies of `fds`. If it cannot, it raises OSError and sends nothing."""
        if not (self.closed or self.finished):
            self.wire.queue(message, fds)

    def catch_up(self) -> None:
        """Handles what has arrived, without waiting for the loop to notice it."""
        for _ in range(64):
            if not self._read():
                return

    def finish(self) -> None:
        """Sends nothing more. The other end closes in turn, once it has read everything."""
        self.finished = True
        self.wire.writer.stop()
        with contextlib.suppress(OSError):
            self.wire.flush()
            self.wire.socket.shutdown(socket.SHUT_WR)

    def set_aside(self) -> socket.socket:
        """Closes the channel, but leaves its connection open for the caller to close."""
        sock = socket.socket(fileno=self.wire.socket.detach())
        self.close()
        return sock

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        # The handlers' owner holds this channel in turn, and may hold mappings that should go now.
        self._handlers.clear()
        self.on_broken = lambda _: None
        self.on_heard = self.on_drained = lambda: None
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        with contextlib.suppress(OSError):
            self.wire.flush()
        self.wire.close()

    def _read(self) -> bool:
        """Returns whether there may be more."""
        if self.closed:
            return False
        try:
            if not self.wire.read():
                return False
            self._handle_messages()
        except EOFError as error:
            self.hung_up = True
            self._break(Failure(Reason.PEER_LOST, str(error)))
        except OSError as error:
            self._break(Failure(Reason.PEER_LOST, explain(error)))
        except DamagedError as error:
            self._break(Failure(Reason.CHECKSUM, str(error)))
        except (ProtocolError, ValueError) as error:
            self._break(Failure(Reason.PROTOCOL, str(error)))
        return not self.closed

    def _handle_messages(self) -> None:
        messages = self.wire.messages()
        for first in messages:
            self.on_heard()
            _native.dispatch(first, messages, self._handlers, self.replay_log)
            if self.closed:
                return

    def _break(self, failure: Failure) -> None:
        self.broken = True
        self.on_broken(failure)

    def _flush_after_next_send(self) -> None:
        """The loop keeps an open channel alive, and a closed one's writer has stopped."""
        self.wire.writer.on_next_write(partial(Channel._flush_soon, weakref.proxy(self)))

    def _flush_soon(self) -> None:
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if self.closed:
            return
        self._flush_after_next_send()
        try:
            backed_up = not self.wire.flush()
        except OSError:
            backed_up = False  # reading finds the end, after any last words
        if self.wire.unsent_bytes > limits.UNSENT_BYTES_MAX:
            detail = f"it has stopped reading, with over {limits.UNSENT_BYTES_MAX} bytes unsent"
            self._break(Failure(Reason.STALLED, detail))
        elif backed_up and not self._watching_writes:
            self._loop.add_writer(self._fd, self._flush)
        elif self._watching_writes and not backed_up:
            self._loop.remove_writer(self._fd)
        self._watching_writes = backed_up
        if not self.wire.unsent_bytes:
            self.on_drained()
