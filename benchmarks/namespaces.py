"""Network namespaces, held by their descriptors."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator

HOSTS = ("10.77.0.1", "10.77.0.2")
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


@contextlib.contextmanager
def joined_namespaces() -> Iterator[list[int]]:
    """The n-th has the n-th of HOSTS, on a device called linkN."""
    with contextlib.ExitStack() as stack:
        namespaces = []
        for _ in HOSTS:
            namespaces.append(new_namespace())
            stack.callback(os.close, namespaces[-1])
        with inside(namespaces[0]):
            there = f"/proc/{os.getpid()}/fd/{namespaces[1]}"
            run(f"ip link add name link0 type veth peer name link1 netns {there}")
        for index, namespace in enumerate(namespaces):
            with inside(namespace):
                run("ip link set lo up")
                run(f"ip address add {HOSTS[index]}/24 dev link{index}")
                run(f"ip link set link{index} up")
        yield namespaces


def cap_link(namespaces: list[int], bits_per_second: int) -> None:
    for index, namespace in enumerate(namespaces):
        with inside(namespace):
            shape = f"rate {bits_per_second}bit burst 64kb latency 50ms"
            run(f"tc qdisc replace dev link{index} root tbf {shape}")


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _current_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY | os.O_CLOEXEC)
