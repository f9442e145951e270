import contextlib

import pytest

from deploy.api_server import ApiServer


@pytest.fixture(scope="package")
def api(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield ApiServer(tmp_path_factory.mktemp("api"), stack)
