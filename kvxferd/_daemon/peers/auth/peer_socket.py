"""A connection to a peer that knows how it was authenticated, and encrypts if that was by TLS."""

import socket
from typing import Any

from kvxferd import _native
from kvxferd._core.protocol.authentication import NONE


class PeerSocket(socket.socket):
    """Only the calls that a `Wire` and a data connection's `join` make go through TLS."""

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        self.setblocking(False)
        self.method = NONE
        self.tls: _native.TlsSession | None = None

    def send(self, data: Any, flags: int = 0, /) -> int:
        if self.tls is None:
            return super().send(data, flags)
        return self.tls.send(self.fileno(), data)

    def sendmsg(self, buffers: Any, *others: Any) -> int:
        if self.tls is None:
            return super().sendmsg(buffers, *others)
        (data,) = buffers
        return self.send(data)

    def recvmsg(self, *arguments: Any) -> tuple[bytes, list[tuple[int, int, bytes]], int, Any]:
        if self.tls is None:
            return super().recvmsg(*arguments)
        return self.tls.receive(self.fileno()), [], 0, None


def method_of(sock: socket.socket) -> str:
    return sock.method if isinstance(sock, PeerSocket) else NONE


def tls_of(sock: socket.socket) -> _native.TlsSession | None:
    """Once a native data connection has it, close the socket without another read or write."""
    return sock.tls if isinstance(sock, PeerSocket) else None
