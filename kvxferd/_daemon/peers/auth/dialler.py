"""Opens the connections of one link, each authenticated in the same way."""

import socket

from kvxferd._core.address import Address
from kvxferd._core.protocol.authentication import NONE
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.peers.auth.handshake import Handshake, NoMethodError
from kvxferd._daemon.peers.auth.peer_socket import PeerSocket, method_of
from kvxferd._daemon.runtime import sockets


class Dialler:
    """Its methods raise OSError if nobody is there, and AuthenticationError."""

    def __init__(self, credentials: Credentials) -> None:
        self.method = NONE
        self._credentials = credentials

    async def dial_first(self, address: Address) -> socket.socket:
        """Agrees on the method. A wrong secret or certificate never leads to a weaker one."""
        credentials = self._credentials
        try:
            sock = await self._authenticate(await sockets.dial_tcp(address), credentials.methods)
        except NoMethodError:
            if NONE not in credentials.accepted:
                raise
            sock = await sockets.dial_tcp(address)
        self.method = method_of(sock)
        credentials.note_link(str(address), self.method)
        return sock

    async def authenticate(self, plain: socket.socket) -> socket.socket:
        """A further connection, which it takes over."""
        return await self._authenticate(plain, () if self.method == NONE else (self.method,))

    async def _authenticate(self, plain: socket.socket, offered: tuple[str, ...]) -> socket.socket:
        if not offered:
            return plain
        sock = PeerSocket(plain.detach())
        try:
            await Handshake(sock, self._credentials).dial(offered)
        except BaseException:
            sock.close()
            raise
        return sock
