import pytest
from support.router import Rig


@pytest.fixture
def new_rig(tmp_path, cleanup):
    return lambda *flags, **options: Rig(tmp_path, cleanup, *flags, **options)
