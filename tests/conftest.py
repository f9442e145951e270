import contextlib
import os
import secrets
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import sysv_ipc
from hypothesis import settings
from support.cases import case, case_daemons, case_transport, pools, unshared  # noqa: F401
from support.cluster import new_cluster
from support.devices import HARDWARE, device, late_device  # noqa: F401
from support.engines import Engines
from support.foreign import ForeignSender
from support.proxy import Proxy
from support.waiting import WAIT_SECONDS

from kvxferd import _native
from kvxferd._cli.child import Child
from kvxferd._client import prefix
from kvxferd._core.address import Address

TESTS = Path(__file__).parent
_GIVEN_VARIABLES = frozenset(os.environ)
collect_ignore = ["release"]  # those need a build of the release: make test-release

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Users may lack what a test needs. CI may not, unless it is a matter of hardware."""
    report = yield
    if report.skipped and os.environ.get("CI") and HARDWARE not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def patient_lookups(monkeypatch):
    """Under the client's own deadline, a pause of the machine turns a hit into a miss."""
    monkeypatch.setattr(prefix, "_LOOKUP_SECONDS", WAIT_SECONDS)


@pytest.fixture(autouse=True)
def own_mooncake_settings():
    """The direct path puts Mooncake's timeouts into its engine's environment, which here is that
    of the tests. A later daemon would take them for its operator's choice."""
    yield
    for name in os.environ.keys() - _GIVEN_VARIABLES:
        if name.startswith("MC_"):
            del os.environ[name]


@pytest.fixture
def unguarded(monkeypatch):
    """A keyed queue's guard discards a burst of signals if the daemon pauses for 50 ms."""
    monkeypatch.setattr(_native, "QueueGuard", lambda *_: None)


@pytest.fixture
def cluster():
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["tcp", "shm"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def daemon_settings():
    return {}


@pytest.fixture(scope="module")
def shared_daemons(transport, daemon_settings):
    with new_cluster() as cluster:
        cluster.daemon(transport=transport, **daemon_settings)
        cluster.daemon(transport=transport, **daemon_settings)
        yield cluster


class Nodes:
    """Two daemons that a module's tests share. Each test's ranks have a model name of its own."""

    def __init__(self, cluster):
        self.near, self.far = cluster.daemons
        self._cluster = cluster
        self.model = f"test/{secrets.token_hex(4)}"

    def prefill(self, **options):
        return self._cluster.worker(self.near, **{"model": self.model, **options})

    def decode(self, **options):
        return self._cluster.worker(self.far, **{"model": self.model, **options})


@pytest.fixture
def nodes(shared_daemons):
    """After the test, no block may still be held."""
    nodes = Nodes(shared_daemons)
    yield nodes
    shared_daemons.close_workers()
    for daemon in (nodes.near, nodes.far):
        daemon.await_metric("held_blocks", 0)
        daemon.await_metric("ranks", 0)


@pytest.fixture
def prefill(nodes):
    return nodes.prefill()


@pytest.fixture
def decode(nodes):
    return nodes.decode()


@pytest.fixture
def engines(nodes):
    with contextlib.ExitStack() as stack:
        yield Engines(nodes, stack)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def dial(cleanup):
    def dial(daemon):
        return cleanup.enter_context(
            socket.create_connection(Address.parse(daemon.address), WAIT_SECONDS)
        )

    return dial


@pytest.fixture
def proxy_to(cleanup):
    return lambda daemon: cleanup.enter_context(contextlib.closing(Proxy(daemon.address)))


@pytest.fixture
def doomed(cleanup):
    def start(daemon, staged=False, dp_size=1):
        child = Child("support.doomed:Doomed", daemon.socket, staged, dp_size)
        cleanup.enter_context(child).result()
        return child

    return start


@pytest.fixture(scope="session")
def sender_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("sender") / "sender"
    subprocess.run(["cc", "-O1", "-o", program, TESTS / "support/sender.c", "-lrt"], check=True)
    return program


@pytest.fixture
def sender(sender_program, cleanup):
    return cleanup.enter_context(contextlib.closing(ForeignSender(sender_program)))


@pytest.fixture
def suffix():
    suffix = f"{secrets.token_hex(4)}.0"
    yield suffix
    for kind in ("step", "layer"):
        os.unlink(f"/dev/shm/splitwise_complete_prefilled_{kind}_{suffix}")


@pytest.fixture
def queue():
    """A new keyed queue of the default size, in which two of the engine's messages fit."""
    queue = sysv_ipc.MessageQueue(None, sysv_ipc.IPC_CREX, 0o666, max_message_size=8192)
    yield queue
    with contextlib.suppress(sysv_ipc.ExistentialError):
        queue.remove()
