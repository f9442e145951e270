"""Network namespaces, held by their descriptors."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def new_namespace() -> int:
    with inside(None):
        return _current_namespace()


@contextlib.contextmanager
def inside(namespace: int | None) -> Iterator[None]:
    """Moves this thread, and so the processes that it starts, into a namespace or a new one."""
    home = _current_namespace()
    try:
        moved = _libc.unshare(_CLONE_NEWNET) if namespace is None else _libc.setns(namespace, 0)
        if moved != 0:
            raise OSError(ctypes.get_errno(), "cannot change the network namespace")
        yield
    finally:
        _libc.setns(home, 0)
        os.close(home)


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _current_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY | os.O_CLOEXEC)
