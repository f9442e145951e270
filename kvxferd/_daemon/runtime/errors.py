"""Why a daemon cannot start."""

import contextlib
from collections.abc import Iterator


class StartError(Exception):
    """The daemon cannot start. The text names the cause and the fix."""


@contextlib.contextmanager
def memory_for(key: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise StartError(f"{key}: {error}") from None
