"""Runs the handshakes of the callers at the peer port, so many at most and each by a deadline."""

import asyncio
import os
import socket
from collections.abc import Callable
from functools import partial

from kvxferd._core import limits
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.authentication import NONE
from kvxferd._core.protocol.framing import Message, ProtocolError
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.peers.auth.handshake import AuthenticationError, Handshake
from kvxferd._daemon.peers.auth.peer_socket import PeerSocket, method_of
from kvxferd._daemon.runtime import logs, sockets
from kvxferd._daemon.runtime.deadline import within
from kvxferd._daemon.runtime.tasks import watched


class HandshakeLimiter:
    def __init__(
        self, credentials: Credentials, seconds: float, admit: Callable[[socket.socket], None]
    ) -> None:
        self._credentials = credentials
        self._seconds = seconds
        self._admit = admit
        self._handshakes: dict[asyncio.Task[None], None] = {}  # the oldest first

    def takes_over(self, sock: socket.socket, first: Message) -> bool:
        """If so, it has a copy of the socket, and passes that to `admit` once the caller has proved
        itself. Raises ProtocolError for a caller that may not go on."""
        if method_of(sock) != NONE:
            return False
        offered = first.authentication if isinstance(first, messages.Hello) else ()
        if not offered and NONE in self._credentials.accepted:
            return False
        ours = self._credentials.methods
        method = next((method for method in ours if method in offered), None)
        if method is None:
            raise ProtocolError(
                f"no authentication in common: the source has {' or '.join(ours) or NONE}, "
                f"its caller {' or '.join(offered) or NONE}; see `auth` in their configs"
            )
        self._begin(PeerSocket(os.dup(sock.fileno())), offered, method)
        return True

    def _begin(self, sock: PeerSocket, offered: tuple[str, ...], method: str) -> None:
        if len(self._handshakes) >= limits.GREETINGS_MAX:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
        task = watched(self._shake(sock, offered, method))
        self._handshakes[task] = None
        task.add_done_callback(partial(self._end, sock))

    def _end(self, sock: PeerSocket, task: asyncio.Task[None]) -> None:
        self._handshakes.pop(task, None)
        if task.cancelled():
            sock.close()

    async def _shake(self, sock: PeerSocket, offered: tuple[str, ...], method: str) -> None:
        peer = sockets.peer_name(sock)
        try:
            handshake = Handshake(sock, self._credentials)
            await within(self._seconds, handshake.accept(offered, method))
        except (AuthenticationError, asyncio.TimeoutError) as error:
            detail = str(error) or f"it did not authenticate in {self._seconds:g} s"
            logs.warning("refused a peer", peer=peer, detail=detail)
            sock.close()
        else:
            self._admit(sock)
