"""The SHA-256 of large files, each read at most once on a machine.

Every byte counts, since a fine-tune may change only a few rows. What keeps that cheap is that a
download from the Hugging Face Hub is already named by its SHA-256, and that any other file's is
kept on disk until the file changes.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

log = logging.getLogger("kvxferd")

_FOLDER = "digests-1"  # the format: a file for each version of a file, with its digest in hex
_CHUNK_BYTES = 32 << 20  # after each, the thread waits for the GIL, which a busy start makes slow
_SAMPLE_BYTES = 4096
_HEX = "[0-9a-f]{64}"
_BLOB = re.compile(rf"(?:\.\./)+blobs/({_HEX})")


class ChangedError(ValueError):
    def __init__(self, path: Path | str) -> None:
        super().__init__(
            f"kvxferd: {path} changed while the model was loading, so nobody knows which weights "
            "were loaded; start again"
        )


def version_of(path: Path) -> str:
    """Differs after any write, also one that restores the size and the modification time."""
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        identity = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        version = hashlib.sha256(os.fsencode(path.resolve()) + repr(identity).encode())
        # Read-only images may give all their files the same times.
        for offset in (status.st_size // 2, max(0, status.st_size - _SAMPLE_BYTES)):
            version.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return version.hexdigest()


class Digests:
    def __init__(self, cache: Path) -> None:
        self._folder = cache / "kvxferd" / _FOLDER

    def of(self, path: Path, version: str) -> str:
        """Raises ChangedError if the file is no longer that version, and nobody has read that."""
        if (digest := _hub_digest(path)) and version_of(path) == version:
            return digest
        with self._entry(version) as entry:
            if entry is not None and re.fullmatch(_HEX.encode(), known := entry.read(65)):
                return known.decode()
            digest = _read(path, version)
            if entry is not None:
                with contextlib.suppress(OSError):  # a full disk costs only the next start's time
                    entry.truncate(0)
                    entry.write(digest.encode())
            return digest

    @contextlib.contextmanager
    def _entry(self, version: str) -> Iterator[IO[bytes] | None]:
        """Locked, so that an engine's processes wait for the one that reads the file."""
        with contextlib.ExitStack() as stack:
            entry: IO[bytes] | None
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                entry = stack.enter_context((self._folder / version).open("a+b", buffering=0))
                fcntl.flock(entry, fcntl.LOCK_EX)
                # Closing is not enough, since a process that was forked meanwhile shares the lock.
                stack.callback(fcntl.flock, entry, fcntl.LOCK_UN)
                entry.seek(0)
            except OSError as error:
                log.warning("The weights' digests cannot be kept, so starts are slower: %s", error)
                entry = None
            yield entry


def _hub_digest(path: Path) -> str | None:
    """The Hub links a blob once it is complete. One that has changed since then must be read."""
    blob = _BLOB.fullmatch(os.readlink(path)) if path.is_symlink() else None
    return blob[1] if blob and path.stat().st_ctime_ns <= path.lstat().st_ctime_ns else None


def _read(path: Path, version: str) -> str:
    _settle(path)
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        if version_of(path) != version:
            raise ChangedError(path)
        chunk = memoryview(bytearray(min(_CHUNK_BYTES, os.fstat(file.fileno()).st_size + 1)))
        while count := file.readinto(chunk):
            digest.update(chunk[:count])
        if version_of(path) != version or not os.path.samestat(
            os.fstat(file.fileno()), path.stat()
        ):
            raise ChangedError(path)
    return digest.hexdigest()


def _settle(path: Path) -> None:
    """A write in the same tick of the file system's clock as the last leaves its times alone."""
    changed_ns = path.stat().st_ctime_ns
    tick = 0.02 if changed_ns % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, changed_ns / 1e9 + tick - time.time())))
