import contextlib
import os
import sys

import pytest
from support.cluster import new_cluster
from support.private_network import private_network

from sglang_serving.models import Model
from sglang_serving.pair import Pair
from sglang_serving.processes import ENVIRONMENT, SHIMS, Server

os.environ.update(ENVIRONMENT)  # before anything imports SGLang
sys.path.append(str(SHIMS))
sys.dont_write_bytecode = False


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))  # a test may start several servers


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    """SGLang listens on every address."""
    with private_network():
        yield


class Site:
    """Daemons and servers, which end with it."""

    def __init__(self, stack):
        self._stack = stack
        self.cluster = stack.enter_context(new_cluster())
        self.folder = self.cluster.folder

    def started(self, thing):
        return self._stack.enter_context(contextlib.closing(thing))

    def daemon(self, **settings):
        return self.cluster.daemon(transport="tcp", **settings)

    def server(self, model, mode, flags="", daemon=None, **options):
        return self.started(
            Server(self.folder, model, mode, daemon or self.daemon(), flags, **options)
        )

    def pair(self, model, prefill="", decode="", both="", settings=(), **options):
        """With each side's flags, and the daemons' settings."""
        servers = [
            self.server(model, mode, f"{both} {flags}", self.daemon(**dict(settings)), **options)
            for mode, flags in (("prefill", prefill), ("decode", decode))
        ]
        return Pair(model, *(server.ready() for server in servers))


def _site():
    with contextlib.ExitStack() as stack:
        yield Site(stack)


site = pytest.fixture(_site, name="site")
shared_site = pytest.fixture(_site, name="shared_site", scope="module")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("models"))
