"""Mooncake listens on every address, so its tests run where there is only loopback."""

import contextlib
import importlib.util
import os
import shutil

import pytest

from benchmarks.namespaces import inside, new_namespace, run
from kvxferd._daemon.config.transports import TRANSPORTS

OVER_TCP = {"allow_open_ports": True, "protocol": "tcp", "staging_bytes": "16MiB"}
# Names that the tests give the direct path, as if it were a transport.
DIRECT = {"direct-nixl": "nixl", "direct-mooncake": "mooncake"}
# For suites that take long. `make test-direct` runs them with both libraries.
DIRECT_IN_LONG_SUITES = list(DIRECT)[: 2 if os.environ.get("ALL_DIRECT_LIBRARIES") else 1]


def direct_over_tcp(library, **direct):
    """A daemon's settings."""
    direct = {"library": library, "allow_open_ports": True, "ring_bytes": "8MiB", **direct}
    others = {"mooncake": {"protocol": "tcp"}} if library == "mooncake" else {}
    return {"transport": "tcp", "direct": direct, **others}


def _namespace():
    return os.readlink("/proc/thread-self/ns/net")


_HOME = _namespace()


def is_private():
    return _namespace() != _HOME


def require(module, extra):
    """Without importing it, which would start its threads in this process."""
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"this needs `pip install '.[{extra}]'`, in the clone")


@contextlib.contextmanager
def private_network():
    """For this thread, and the threads and processes that it starts."""
    if not shutil.which("ip"):
        pytest.skip("a private network needs iproute2")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(inside(None))
        except PermissionError:
            pytest.skip("a private network needs root, or `unshare --map-root-user --net`")
        run("ip link set lo up")
        yield


@contextlib.contextmanager
def second_host():
    """Moves from a private network to one more that is wired to it, and gives its address."""
    assert is_private()
    other = new_namespace()
    run(f"ip link add name eth0 up type veth peer name eth0 netns /proc/{os.getpid()}/fd/{other}")
    run("ip address add 10.78.0.1/24 dev eth0")
    with inside(other):
        os.close(other)
        for command in ("link set lo up", "address add 10.78.0.2/24 dev eth0", "link set eth0 up"):
            run(f"ip {command}")
        yield "10.78.0.2"


@contextlib.contextmanager
def network_for(transport):
    library = DIRECT.get(transport, transport)
    if library not in ("mooncake", "nixl"):
        yield transport
        return
    require(library, library)
    network = private_network() if library == "mooncake" else contextlib.nullcontext()
    with network, pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", "lo")  # NIXL then listens nowhere else
        patch.setenv("UCX_TLS", "^sm")
        yield transport


@pytest.fixture(name="transport", scope="module", params=list(TRANSPORTS))
def any_transport(request):
    """For a module to import, in place of the fixture without Mooncake."""
    with network_for(request.param):
        yield request.param
