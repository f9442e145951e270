"""Opening and tuning the daemon's sockets."""

import asyncio
import contextlib
import errno
import fcntl
import grp
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kvxferd._core.address import Address
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.errors import StartError
from kvxferd._daemon.runtime.tasks import in_thread
from kvxferd._wire import explain

_TCP_NOTSENT_LOWAT = 25  # conda's Python lacks the name
_BACKLOG = 1024


def listen_tcp(address: Address, key: str) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        both = address.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            problem = f"port {address.port} is taken; stop what uses it, or change `{key}`"
        else:
            problem = f"{error}; check `{key}`"
        raise StartError(f"cannot listen on {address}: {problem}") from None


@contextlib.contextmanager
def listen_unix(name: str, mode: int, group: str | None) -> Iterator[socket.socket]:
    """A lock beside the socket tells a running daemon's from one that a killed daemon left."""
    path = Path(name)
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = os.open(f"{name}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_stale_socket(path)
            sock.bind(name)
            stack.callback(path.unlink, missing_ok=True)
            if group is not None:
                _give_to_group(path, group)
            path.chmod(mode)
            sock.listen(_BACKLOG)
        except BlockingIOError:
            raise StartError(
                f"the socket {name} is taken by a running daemon; stop it, or change `socket`"
            ) from None
        except OSError as error:
            raise StartError(
                f"cannot listen on {name}: {error.strerror or error}; set `socket` to a free path "
                f"that this user may write"
            ) from None
        yield sock


def _give_to_group(path: Path, group: str) -> None:
    try:
        os.chown(path, -1, int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid)
    except (KeyError, OverflowError):
        raise StartError(f"socket_group: there is no group {group}") from None
    except OSError as error:
        raise StartError(
            f"socket_group: cannot give the socket to {group}: {error.strerror}; "
            f"the daemon's user must be in that group"
        ) from None


def _remove_stale_socket(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError("a file that is no socket is there")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError("the socket is taken by another program")
    path.unlink()


def listen_abstract(address: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    sock.bind(address)
    sock.listen(_BACKLOG)
    return sock


def bound_address(sock: socket.socket) -> Address:
    return Address(*sock.getsockname()[:2])


def peer_name(sock: socket.socket) -> str:
    try:
        local = sock.family == socket.AF_UNIX
        return "on this host" if local else str(Address(*sock.getpeername()[:2]))
    except OSError:
        return "that has gone"


def peer_uid(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


async def accept_forever(listener: socket.socket, adopt: Callable[[socket.socket], None]) -> None:
    listener.setblocking(False)
    loop = asyncio.get_running_loop()
    while True:
        try:
            sock, _ = await loop.sock_accept(listener)
            _tune(sock)
            adopt(sock)
        except OSError as error:
            logs.warning("cannot accept a connection", error=explain(error))
            await asyncio.sleep(0.1)  # out of descriptors, most likely


async def dial(family: int, where: Any) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        _tune(sock)
        await asyncio.get_running_loop().sock_connect(sock, where)
    except BaseException:
        sock.close()
        raise
    return sock


async def dial_tcp(address: Address) -> socket.socket:
    """Tries each of the host's addresses in turn."""
    found: Sequence[tuple[int, int, int, str, Any]]
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await _resolve(address)
    for family, _, _, _, where in found[:-1]:
        with contextlib.suppress(OSError):
            return await dial(family, where)
    return await dial(found[-1][0], found[-1][4])


async def _resolve(address: Address) -> Sequence[tuple[int, int, int, str, Any]]:
    """Not in the loop's executor, which a few names without an answer would fill."""
    try:
        return await in_thread(lambda: socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
    except RuntimeError as error:
        raise OSError(f"cannot look up {address.host}: {error}") from None


def reset_on_close(sock: socket.socket, wanted: bool) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", wanted, 0))


def tune_send_connection(sock: socket.socket, timeout_seconds: float) -> None:
    """Keeps little unsent in the kernel, so that a new transfer gets its turn soon. Unless
    the timeout is 0, bytes that are not acknowledged within it break the connection."""
    if sock.family == socket.AF_UNIX:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 << 10)
    else:
        # One large segment. Under BBR, both more and less cost CPU time.
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 64 << 10)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout_seconds * 1000))


def _tune(sock: socket.socket) -> None:
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Idle links have no pings. This keeps them open in firewalls, and finds a vanished host.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
