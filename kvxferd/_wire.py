"""Control messages, and descriptors beside them, over a socket that never blocks."""

import array
import errno
import os
import resource
import socket
from collections import deque
from collections.abc import Iterator, Sequence

from kvxferd import _native
from kvxferd._core.protocol.framing import (
    DECODE_ERRORS,
    DamagedError,
    Grammar,
    Message,
    ProtocolError,
    malformed,
    to_json,
)

_READ_BYTES = 64 << 10
_FDS_MAX = 256  # received and not yet claimed by a message
_FDS_PER_MESSAGE_MAX = 4
_FDS_SPACE = socket.CMSG_SPACE(4 * _FDS_PER_MESSAGE_MAX)
_NO_SIGNAL, _CUT_SHORT = int(socket.MSG_NOSIGNAL), int(socket.MSG_CTRUNC)  # an enum's `&` is slow


def explain(error: OSError) -> str:
    """Its text, with the limit and the fix if it is about descriptors."""
    if error.errno == errno.EMFILE:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return (
            f"process {os.getpid()} is out of file descriptors: its limit is {limit}; raise that "
            f"with LimitNOFILE= in its systemd unit, or with `ulimit -n`"
        )
    if error.errno == errno.ENFILE:
        return "the host is out of file descriptors; raise the sysctl fs.file-max"
    return str(error)


def encode(message: Message) -> bytearray:
    """Without checksums."""
    _native.MessageWriter(data := bytearray(), to_json).write(message)
    return data


class Parser:
    def __init__(self, grammar: Grammar) -> None:
        self._decode = grammar.decoder.decode
        self._splitter = _native.MessageSplitter(grammar.bytes_max)

    def expect_checksums(self) -> None:
        self._splitter.checked = True

    def feed(self, data: bytes) -> None:
        self._splitter.feed(data)

    def messages(self) -> Iterator[Message]:
        """Takes out each whole message that has been fed."""
        try:
            yield from map(self._decode, iter(self._splitter.take, None))
        except DECODE_ERRORS as error:
            raise malformed(error) from None
        except _native.DamagedMessageError as error:
            raise DamagedError(str(error)) from None
        except _native.OversizedMessageError as error:
            raise ProtocolError(str(error)) from None


class Wire:
    def __init__(self, sock: socket.socket, grammar: Grammar) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._parser = Parser(grammar)
        self._unsent = bytearray()
        self._sent_bytes = 0
        self.writer = _native.MessageWriter(self._unsent, to_json)  # queues, without descriptors
        # Each with where its message starts among all the bytes that were ever queued.
        self._unsent_fds: deque[tuple[int, list[int]]] = deque()
        self._fds: deque[int] = deque()

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent)

    def add_checksums(self) -> None:
        """To every further message, in both directions."""
        self.writer.checked = True
        self._parser.expect_checksums()

    def queue(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Takes copies of `fds`. If it raises, nothing is queued."""
        if not fds:
            self.writer.write(message)
            return
        at, copies = self._sent_bytes + len(self._unsent), _copies_of(fds)
        try:
            self.writer.write(message)
        except BaseException:
            _close_all(copies)
            raise
        self._unsent_fds.append((at, copies))

    def flush(self) -> bool:
        """Sends what the socket takes now, and returns whether that was everything."""
        while self._unsent:
            data, fds = self._next_write() if self._unsent_fds else (self._unsent, [])
            try:
                sent = self.socket.sendmsg([data], _rights(fds) if fds else (), _NO_SIGNAL)
            except BlockingIOError:
                return False
            if fds:
                _close_all(self._unsent_fds.popleft()[1])
            del self._unsent[:sent]
            self._sent_bytes += sent
        return True

    def _next_write(self) -> tuple[bytearray, list[int]]:
        """Descriptors go with their message's first byte, so a write ends before the next such."""
        fds: list[int] = []
        for at, waiting in self._unsent_fds:
            if at > self._sent_bytes:
                return self._unsent[: min(at - self._sent_bytes, _READ_BYTES)], fds
            fds = waiting
        return self._unsent, fds

    def read(self) -> bool:
        """Reads once, and returns whether anything came. Raises EOFError at the end."""
        try:
            data, rights, flags, _ = self.socket.recvmsg(
                _READ_BYTES, _FDS_SPACE, socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return False
        before = len(self._fds)
        for level, kind, packed in rights:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self._fds.extend(array.array("i", packed))
        cut_short = flags & _CUT_SHORT
        if cut_short and len(self._fds) - before < _FDS_PER_MESSAGE_MAX:  # they would have fitted
            raise ProtocolError(explain(OSError(errno.EMFILE, "")))
        if cut_short or len(self._fds) > _FDS_MAX:
            raise ProtocolError("descriptors came that no message asked for")
        if not data:
            raise EOFError("the connection was closed")
        self._parser.feed(data)
        return True

    def messages(self) -> Iterator[Message]:
        return self._parser.messages()

    def take_fd(self) -> int:
        """The next descriptor that came with a message. The caller closes it."""
        if not self._fds:
            raise ProtocolError("a message came without its descriptor")
        return self._fds.popleft()

    def close(self) -> None:
        self.socket.close()
        self.close_fds()

    def close_fds(self) -> None:
        """Drops what is unsent or unclaimed, and leaves the socket open."""
        self.writer.stop()
        # A new one: in a forked child, the old may be held for good by a send of the parent's.
        self._unsent = bytearray()
        while self._unsent_fds:
            _close_all(self._unsent_fds.pop()[1])
        _close_all(self._fds)


def _rights(fds: list[int]) -> list[tuple[int, int, "array.array[int]"]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]


def _copies_of(fds: Sequence[int]) -> list[int]:
    copies: list[int] = []
    try:
        for fd in fds:
            copies.append(os.dup(fd))
    except OSError:
        _close_all(copies)
        raise
    return copies


def _close_all(fds: list[int] | deque[int]) -> None:
    while fds:
        os.close(fds.pop())
