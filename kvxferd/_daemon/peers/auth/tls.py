"""Finds OpenSSL, and turns a certificate, its key and the authorities into a context."""

import functools
import importlib.util
import socket
from collections.abc import Callable

from kvxferd import _native
from kvxferd._daemon.peers.auth.files import CredentialError, File
from kvxferd._memory import sealed_memfd

_TRIAL_ROUNDS_MAX = 64


def libraries() -> list[str]:
    """Python's own ssl module comes first: a look-up in it reaches the libssl that it uses."""
    module = importlib.util.find_spec("_ssl")
    pythons = [module.origin] if module and module.has_location and module.origin else []
    return [*pythons, "libssl.so.3", "libssl.so.1.1"]


@functools.cache
def _openssl(*paths: str) -> _native.OpenSsl:
    problems = []
    for path in paths:
        try:
            return _native.OpenSsl(path)
        except RuntimeError as error:
            problems.append(str(error))
    raise CredentialError(
        f"TLS needs OpenSSL 1.1.1 or 3; install it (on Debian: libssl3). {'; '.join(problems)}"
    )


def new_context(certificate: File, key: File, authorities: File) -> _native.TlsContext:
    context = _native.TlsContext(_openssl(*libraries()))
    _load(context.use_certificate, certificate, "a certificate in PEM")
    _load(context.use_key, key, "that certificate's key, in PEM and without a passphrase")
    _load(context.trust, authorities, "certificates in PEM")
    try:
        _handshake_with_itself(context)
    except OSError as error:
        raise certificate.error(
            f"peers would refuse it ({error}); it must be valid now, for servers and clients, "
            f"and come from an authority in {authorities.path}"
        ) from None
    return context


def _load(load: Callable[[str], None], file: File, expected: str) -> None:
    """OpenSSL gets the bytes that were checked, even if the file has changed since."""
    try:
        with open(sealed_memfd("kvxferd-pem", len(file.content)), "wb") as copy:
            copy.write(file.content)
            copy.flush()
            load(f"/proc/self/fd/{copy.fileno()}")
    except ValueError as error:
        raise file.error(f"expected {expected} ({error})") from None
    except OSError as error:
        raise file.error(error.strerror) from None


def _handshake_with_itself(context: _native.TlsContext) -> None:
    near, far = socket.socketpair()
    with near, far:
        ends = [(_native.TlsSession(context, sock is far), sock.fileno()) for sock in (near, far)]
        for _ in range(_TRIAL_ROUNDS_MAX):
            if {session.handshake(fd) for session, fd in ends} == {_native.Awaits.NOTHING}:
                return
    raise ConnectionError("the handshake does not end")
