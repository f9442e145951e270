"""Reads and checks the files that hold credentials. No error quotes what is in one."""

import codecs
import os
import stat
from typing import NamedTuple

from kvxferd._core.protocol.authentication import SECRETS_MAX

_FILE_BYTES_MAX = 1 << 20
_SECRET_CHARS_MIN, _SECRET_CHARS_MAX = 32, 1024
_MAKE_ONE = "make one with `openssl rand -hex 32`"


class CredentialError(Exception):
    pass


class File(NamedTuple):
    key: str  # in the config
    path: str
    content: bytes = b""

    def error(self, problem: object) -> CredentialError:
        return CredentialError(f"{self.key}: {self.path}: {problem}")


def read(key: str, path: str, *, private: bool) -> File:
    file = File(key, path)
    try:
        # Without O_NONBLOCK, opening a pipe would stop the daemon.
        with open(path, "rb", opener=lambda at, how: os.open(at, how | os.O_NONBLOCK)) as opened:
            _check_mode(file, os.fstat(opened.fileno()).st_mode, private)
            content = opened.read(_FILE_BYTES_MAX + 1)
    except OSError as error:
        raise file.error(error.strerror) from None
    if len(content) > _FILE_BYTES_MAX:
        raise file.error(f"it is too large; the limit is {_FILE_BYTES_MAX} bytes")
    if not content.strip():
        raise file.error("it is empty")
    return file._replace(content=content.removeprefix(codecs.BOM_UTF8))


def _check_mode(file: File, mode: int, private: bool) -> None:
    if not stat.S_ISREG(mode):
        raise file.error("it is not a regular file")
    if mode & stat.S_IWOTH:
        raise file.error("every user may write it; run `chmod o-rw` on it")
    if private and mode & stat.S_IROTH:
        raise file.error(
            "every user may read it; run `chmod o-r` on it, or mount it with defaultMode: 0440"
        )


def secrets_in(file: File) -> tuple[bytes, ...]:
    """One a line. Blank lines and those that start with # are left out."""
    secrets = []
    for number, line in enumerate(map(bytes.strip, file.content.splitlines()), start=1):
        if not line or line.startswith(b"#"):
            continue
        if not (line.isascii() and line.decode().isprintable()):
            raise file.error(f"line {number} is not ASCII text; {_MAKE_ONE}")
        if not _SECRET_CHARS_MIN <= len(line) <= _SECRET_CHARS_MAX:
            raise file.error(
                f"line {number} is too {'short' if len(line) < _SECRET_CHARS_MIN else 'long'}: "
                f"a secret has {_SECRET_CHARS_MIN} to {_SECRET_CHARS_MAX} characters; {_MAKE_ONE}"
            )
        secrets.append(line)
    if not 1 <= len(secrets) <= SECRETS_MAX:
        raise file.error(f"it has {len(secrets)} secrets; give 1 to {SECRETS_MAX}, one a line")
    return tuple(secrets)
