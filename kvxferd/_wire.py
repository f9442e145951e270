"""Control messages, and descriptors beside them, over a socket that never blocks."""

import array
import errno
import os
import resource
import socket
from collections import deque
from collections.abc import Iterator, Sequence

import msgspec

from kvxferd import _native
from kvxferd._core.protocol.framing import (
    DECODE_ERRORS,
    DamagedError,
    Grammar,
    Message,
    ProtocolError,
    malformed,
)

_READ_BYTES = 64 << 10
_FDS_MAX = 256  # received and not yet claimed by a message
_FDS_PER_MESSAGE_MAX = 4
_FDS_SPACE = socket.CMSG_SPACE(4 * _FDS_PER_MESSAGE_MAX)
_NO_SIGNAL, _CUT_SHORT = int(socket.MSG_NOSIGNAL), int(socket.MSG_CTRUNC)  # an enum's `&` is slow
_to_json = msgspec.json.Encoder().encode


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
    _native.append_message(data := bytearray(), _to_json(message), False)
    return data


def decode_all(splitter: _native.MessageSplitter, grammar: Grammar) -> Iterator[Message]:
    """Takes out each whole message that has been fed."""
    try:
        yield from map(grammar.decoder.decode, iter(splitter.take, None))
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
        self.unsent_bytes = 0
        self._grammar = grammar
        self._splitter = _native.MessageSplitter(grammar.bytes_max)
        self._checked = False
        self._outbox: deque[tuple[bytearray, list[int]]] = deque()
        self._fds: deque[int] = deque()

    def add_checksums(self) -> None:
        """To every further message, in both directions."""
        self._checked = self._splitter.checked = True

    def queue(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Takes copies of `fds`. If it raises, nothing is queued."""
        body = _to_json(message)
        if fds or not self._outbox:
            self._outbox.append((bytearray(), _copies_of(fds) if fds else []))
        self.unsent_bytes += _native.append_message(self._outbox[-1][0], body, self._checked)

    def flush(self) -> bool:
        """Sends what the socket takes now, and returns whether that was everything."""
        while self._outbox:
            data, fds = self._outbox[0]
            try:
                sent = self.socket.sendmsg([data], _rights(fds) if fds else (), _NO_SIGNAL)
            except BlockingIOError:
                return False
            if fds:
                _close_all(fds)
            del data[:sent]
            self.unsent_bytes -= sent
            if not data:
                self._outbox.popleft()
        return True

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
        self._splitter.feed(data)
        return True

    def messages(self) -> Iterator[Message]:
        return decode_all(self._splitter, self._grammar)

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
        while self._outbox:
            _close_all(self._outbox.pop()[1])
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
