"""A test here that uses `transport` or `nodes` runs on every registered transport, and on the one
in example/. What is special to one transport is in test_NAME_transport.py."""

import os
import pkgutil
from pathlib import Path

import pytest
from support.private_network import network_for

from kvxferd._daemon.config.transports import TRANSPORTS

_ALL = TRANSPORTS | {"example": "transports.example.example_transport:ExampleTransport"}


@pytest.fixture(scope="module", params=list(_ALL))
def transport(request):
    with pytest.MonkeyPatch.context() as patch, network_for(request.param):
        if request.param == "example":
            patch.setenv("PYTHONPATH", str(Path(__file__).parent / "example"), prepend=os.pathsep)
        yield request.param


@pytest.fixture
def abilities(transport):
    return pkgutil.resolve_name(_ALL[transport]).abilities
