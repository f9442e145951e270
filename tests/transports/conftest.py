"""A test here that uses `transport` or `nodes` runs on every registered transport, on the one in
example/, and on the direct path. What is special to one is in test_NAME_transport.py."""

import os
import pkgutil
from pathlib import Path

import pytest
from support.devices import unshared_device  # noqa: F401
from support.private_network import DIRECT_IN_LONG_SUITES, network_for

from kvxferd._daemon.config.transports import DIRECT as DIRECT_TRANSPORT
from kvxferd._daemon.config.transports import TRANSPORTS

_ALL = TRANSPORTS | {"example": "transports.example.example_transport:ExampleTransport"}
_ALL |= dict.fromkeys(DIRECT_IN_LONG_SUITES, DIRECT_TRANSPORT[1])


@pytest.fixture(scope="module", params=list(_ALL))
def transport(request):
    with pytest.MonkeyPatch.context() as patch, network_for(request.param):
        if request.param == "example":
            patch.setenv("PYTHONPATH", str(Path(__file__).parent / "example"), prepend=os.pathsep)
        yield request.param


@pytest.fixture
def abilities(transport):
    return pkgutil.resolve_name(_ALL[transport]).abilities
