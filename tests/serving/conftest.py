import contextlib
import os
import sys

import pytest
from support.cluster import new_cluster
from support.devices import late_device  # noqa: F401

from serving.processes import ENVIRONMENT

os.environ.update(ENVIRONMENT)  # before anything imports vLLM
sys.dont_write_bytecode = False


@pytest.fixture
def cluster():
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster():
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture
def started():
    """Closes what it is given when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture(scope="module")
def shared():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))
