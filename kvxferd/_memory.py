"""Shared memory that can be handed to another process, and how much of it can be had."""

import ctypes
import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from kvxferd import _native

# A Python that was built for an old glibc, as conda's is, has neither this call nor these numbers.
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4


def sealed_memfd(name: str, size: int) -> int:
    fd: int = _memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return fd


def reopen_read_only(fd: int) -> int:
    return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_CLOEXEC)


def check_room(what: str, size: int, free: int) -> None:
    if size > free:
        raise MemoryError(f"the {what} needs {size} bytes of memory, and {free} are available")


def new_shared(what: str, size: int, numa_node: int | None = None) -> tuple[int, _native.Mapping]:
    """Takes every page now, so that a shortage is an error here and not a SIGBUS later."""
    fd = new_unfilled(what, size)
    try:
        return fd, fill(what, fd, numa_node)
    except BaseException:
        os.close(fd)
        raise


def new_unfilled(what: str, size: int) -> int:
    """The quick part of `new_shared`."""
    check_room(what, size, available_bytes())
    return sealed_memfd(f"kvxferd-{what.replace(' ', '-')}", size)


def fill(what: str, fd: int, numa_node: int | None = None) -> _native.Mapping:
    """The slow part, during which other threads can run."""
    size, free = os.fstat(fd).st_size, available_bytes()
    try:
        mapping = _native.Mapping(fd)
        if numa_node is not None:
            _place(what, mapping, numa_node)
        mapping.prefer_huge_pages()
        os.posix_fallocate(fd, 0, size)
        mapping.populate(0, size)
    except OSError as error:
        if error.errno in (errno.ENOMEM, errno.ENOSPC):
            raise MemoryError(
                f"the {what} needs {size} bytes of memory, and the system refused them "
                f"with {free} available"
            ) from error
        raise
    return mapping


def _place(what: str, mapping: _native.Mapping, numa_node: int) -> None:
    try:
        mapping.prefer_node(numa_node)
    except OSError as error:  # it costs only speed
        logging.getLogger("kvxferd").warning("the %s is on any NUMA node: %s", what, error)


def available_bytes(root: Path = Path("/")) -> int:
    """What this process can still take: the least that the host or any of its cgroups has left."""
    return max(min([host_available_bytes(root), *_cgroup_headroom(root)]), 0)


def host_available_bytes(root: Path = Path("/")) -> int:
    return _numbers(root / "proc/meminfo")["MemAvailable:"] * 1024


def _cgroup_headroom(root: Path) -> Iterator[int]:
    top = root / "sys/fs/cgroup"
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        if not line.startswith("0::"):
            continue
        own = Path(line[3:].lstrip("/"))
        for group in (top / path for path in (own, *own.parents)):
            try:
                limit = int((group / "memory.max").read_text())
                used = int((group / "memory.current").read_text())
                stat = _numbers(group / "memory.stat")
            except (OSError, ValueError):
                continue  # no memory controller here, or no limit
            yield limit - used + stat.get("active_file", 0) + stat.get("inactive_file", 0)


def _numbers(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
