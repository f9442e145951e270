"""For a module that chooses the `transport` or the `daemon_settings` of its shared daemons."""

import pytest


def fixed(value):
    return pytest.fixture(scope="module")(lambda: value)
