"""What this daemon proves itself with, kept up to date as the files change."""

from collections.abc import Callable
from typing import Generic, TypeVar

from kvxferd import _native
from kvxferd._core.protocol.authentication import NONE, SECRET, TLS
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.peers.auth import files, tls
from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.errors import StartError

_REFRESH_SECONDS = 1.0

T = TypeVar("T")


class Watched(Generic[T]):
    """A value made from files. Their contents are compared, which sees every way of replacing a
    file: in place, by a rename, or by turning a symbolic link as Kubernetes does."""

    def __init__(self, make: Callable[..., T], *sources: tuple[str, str, bool]) -> None:
        self._make = make
        self._sources = sources  # config key, path, whether it is private
        self._files = self._read()
        self._problem: str | None = None
        self.value = make(*self._files)

    def refresh(self) -> None:
        """Bad files are tried again each time: a certificate may become valid."""
        try:
            found = self._read()
            if found != self._files:
                self.value, self._files = self._make(*found), found
                logs.info("took up new credentials", files=" ".join(file.path for file in found))
            self._problem = None
        except files.CredentialError as error:
            if str(error) != self._problem:
                logs.warning("kept the old credentials", detail=error)
            self._problem = str(error)

    def _read(self) -> list[files.File]:
        return [files.read(key, path, private=private) for key, path, private in self._sources]


class Credentials:
    def __init__(self, config: Config) -> None:
        auth = config.auth
        self.secrets: Watched[tuple[bytes, ...]] | None = None
        self.tls: Watched[_native.TlsContext] | None = None
        self._refresh_at = 0.0
        try:
            if auth.secret_file:
                source = ("auth.secret_file", auth.secret_file, True)
                self.secrets = Watched(files.secrets_in, source)
            if auth.tls_cert_file:
                self.tls = Watched(
                    tls.new_context,
                    ("auth.tls_cert_file", auth.tls_cert_file, False),
                    ("auth.tls_key_file", auth.tls_key_file, True),
                    ("auth.tls_ca_file", auth.tls_ca_file, False),
                )
        except files.CredentialError as error:
            raise StartError(error) from None
        # Both are in order of strength.
        self.methods = tuple(m for m, held in ((TLS, self.tls), (SECRET, self.secrets)) if held)
        is_open = config.allow_unauthenticated_peers or not self.methods
        self.accepted = (*self.methods, NONE) if is_open else self.methods
        if len(self.accepted) > 1:
            logs.warning("weaker authentication is accepted too", accepted=",".join(self.accepted))

    def tick(self, now: float) -> None:
        if now >= self._refresh_at:
            self._refresh_at = now + _REFRESH_SECONDS
            for watched in (self.secrets, self.tls):
                if watched is not None:
                    watched.refresh()

    def note_link(self, peer: str, method: str) -> None:
        if method != self.accepted[0]:
            logs.warning("a link has weaker authentication", peer=peer, authentication=method)
