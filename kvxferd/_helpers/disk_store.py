"""The disk tier's folder. Only this process touches it, so a disk that hangs holds up no other.

A call that the disk refuses returns the error's number, and else 0. Only a folder that cannot be
opened, or has gone, ends the process.
"""

import contextlib
import errno
import fcntl
import functools
import os
import queue
import stat
import threading
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec

from kvxferd import _native
from kvxferd._core.prefix.disk_plan import ANY_NAME, BLOCKS_SUFFIX, FORMAT, KEYS_SUFFIX, STEM
from kvxferd._helpers.process import Staging, VendorError

_LOCK_SECONDS = 1.0  # for the helper of a daemon that was killed just now
_LISTED_MAX = 512
_READS = 2  # calls at the disk. More wait here, so that the next starts as soon as one ends

P = ParamSpec("P")


def _error_number(method: Callable[P, None]) -> Callable[P, int]:
    @functools.wraps(method)
    def call(*arguments: P.args, **options: P.kwargs) -> int:
        try:
            method(*arguments, **options)
        except OSError as error:
            return error.errno or errno.EIO
        return 0

    return call


class DiskStore:
    def __init__(self, memory_fd: int, path: str) -> None:
        self.threads = {"read": _READS}
        self._staging = Staging(memory_fd)
        self._readers: queue.SimpleQueue[_native.DiskReader] = queue.SimpleQueue()
        try:
            for _ in range(_READS):
                self._readers.put(_native.DiskReader())
        except OSError as error:
            fix = "allow io_setup, or raise the sysctl fs.aio-max-nr"
            raise VendorError(f"{error.strerror}; {fix}") from None
        self._path = path
        self._listing: list[tuple[str, int, int]] = []
        self._unsynced: set[str] = set()
        self._lock = threading.Lock()  # for that set

    def open(self) -> str | None:
        """Returns why the folder is not this daemon's to use."""
        try:
            os.makedirs(self._path, 0o700, exist_ok=True)
            self._folder = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            if not self._take_lock():
                return f"another daemon uses {self._path}; give each daemon a folder of its own"
            names = filter(None, map(ANY_NAME.fullmatch, os.listdir(self._folder)))
            newest = max((int(name[1]) for name in names), default=FORMAT)
        except OSError as error:
            raise VendorError(f"cannot open {self._path}: {error.strerror}") from None
        if newest > FORMAT:
            return (
                f"{self._path} has files of format {newest}, and this daemon reads format "
                f"{FORMAT}; upgrade it, or give it another folder"
            )
        return None

    def list_files(self) -> tuple[int, int]:
        """How many there are for `listed`, and the highest serial number in any name."""
        found: dict[str, dict[str, os.stat_result]] = {}
        serial = 0
        for name in os.listdir(self._folder):
            stem, suffix = os.path.splitext(name)
            if match := STEM.fullmatch(stem):
                serial = max(serial, int(match[2]))
                with contextlib.suppress(OSError):  # a damaged inode costs only its own blocks
                    if status := self._own(name):
                        found.setdefault(stem, {})[suffix] = status

        def size(stem: str, suffix: str) -> int:
            return found[stem][suffix].st_size if suffix in found[stem] else 0

        def age(stem: str) -> tuple[int, int]:
            return max(s.st_mtime_ns for s in found[stem].values()), int(stem.rpartition("-")[2])

        stems = sorted(found, key=age)
        self._listing = [(s, size(s, BLOCKS_SUFFIX), size(s, KEYS_SUFFIX)) for s in stems]
        return len(stems), serial

    def listed(self, first: int) -> list[tuple[str, int, int]]:
        """Some stems, the oldest first, each with the bytes of its blocks and of its keys."""
        return self._listing[first : first + _LISTED_MAX]

    def read(self, ranges: list[tuple[str, int, int, int]]) -> tuple[int, int] | None:
        """Each is a stem, an offset, a size and a place. Returns the first that failed, and why."""
        with contextlib.ExitStack() as stack:
            fds: dict[str, int] = {}
            for index, (stem, *_) in enumerate(ranges):
                try:
                    if stem not in fds:
                        fds[stem] = stack.enter_context(self._opened(stem + BLOCKS_SUFFIX))
                except OSError as error:
                    return index, error.errno or errno.EIO
            stack.callback(self._readers.put, reader := self._readers.get())
            opened = [(fds[stem], offset, size, at) for stem, offset, size, at in ranges]
            return reader.read(opened, self._staging.mapping)

    @_error_number
    def read_keys(self, stem: str, offset: int, size: int, at: int) -> None:
        with self._opened(stem + KEYS_SUFFIX) as fd:
            if os.preadv(fd, [self._staging.view[at : at + size]], offset) < size:
                raise OSError(errno.ENODATA, "the file is cut short")

    @_error_number
    def write(
        self, stem: str, offset: int, at: int, size: int, keys_offset: int, rows: str
    ) -> None:
        """Appends blocks, and then their keys. If that fails, both files are as they were."""
        flags = os.O_WRONLY | (0 if offset else os.O_CREAT | os.O_EXCL)
        parts = [
            (stem + BLOCKS_SUFFIX, offset, self._staging.view[at : at + size]),
            (stem + KEYS_SUFFIX, keys_offset, memoryview(bytes.fromhex(rows))),
        ]
        with contextlib.ExitStack() as fds, contextlib.ExitStack() as undo:
            for name, start, data in parts:
                fd = fds.enter_context(self._opened(name, flags))
                if offset:
                    undo.callback(_error_number(os.ftruncate), fd, start)
                else:
                    undo.callback(_error_number(self._unlink), name)
                while data:
                    written = os.pwrite(fd, data, start)
                    data, start = data[written:], start + written
            undo.pop_all()
        with self._lock:
            self._unsynced.add(stem)

    @_error_number
    def erase_keys(self, stem: str, offset: int, size: int) -> None:
        with self._opened(stem + KEYS_SUFFIX, os.O_WRONLY) as fd:
            os.pwrite(fd, bytes(max(min(size, os.fstat(fd).st_size - offset), 0)), offset)

    @_error_number
    def remove(self, stem: str) -> None:
        for suffix in (KEYS_SUFFIX, BLOCKS_SUFFIX):
            self._unlink(stem + suffix)

    @_error_number
    def remove_all(self, prefix: str) -> None:
        for name in os.listdir(self._folder):
            if name.startswith(prefix) and STEM.fullmatch(os.path.splitext(name)[0]):
                self._unlink(name)
        os.fsync(self._folder)

    def sync(self) -> int:
        """Makes what was written outlast a loss of power."""
        try:
            same = os.path.samestat(os.stat(self._path), os.fstat(self._folder))
        except OSError as error:
            raise VendorError(f"cannot reach {self._path}: {error.strerror}") from None
        if not same:
            raise VendorError(f"{self._path} is no longer the folder that it was")
        with self._lock:
            stems, self._unsynced = self._unsynced, set()
        return self._sync(stems) if stems else 0

    @_error_number
    def _sync(self, stems: set[str]) -> None:
        for name in (stem + suffix for suffix in (BLOCKS_SUFFIX, KEYS_SUFFIX) for stem in stems):
            with contextlib.suppress(FileNotFoundError), self._opened(name) as fd:
                os.fdatasync(fd)
        os.fsync(self._folder)

    def _take_lock(self) -> bool:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(0.01)
        return False

    def _own(self, name: str) -> os.stat_result | None:
        """For a name whose stem is of our kind. Another user's file could hold any KV."""
        try:
            status = os.stat(name, dir_fd=self._folder, follow_symlinks=False)
        except FileNotFoundError:
            return None
        return status if name.endswith((BLOCKS_SUFFIX, KEYS_SUFFIX)) and _is_own(status) else None

    def _unlink(self, name: str) -> None:
        if self._own(name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._folder)

    @contextlib.contextmanager
    def _opened(self, name: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._folder)
        try:
            if not _is_own(os.fstat(fd)):
                raise OSError(errno.EPERM, name)
            # Blocks go past the page cache, on a file system that allows it.
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT * name.endswith(BLOCKS_SUFFIX))
            yield fd
        finally:
            os.close(fd)


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
