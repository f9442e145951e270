"""What the daemon asks of a cluster store. A back end fills in the methods at the end."""

import abc

from kvxferd._core import limits
from kvxferd._helpers.process import Staging

_KEY_CHARS = 2 * limits.KEY_DIGEST_BYTES


class Store(abc.ABC):
    """An object's name is `prefix` and its key. `keys` has them all, in hex, and their bytes lie
    one after another in the staging memory, from `at` on.

    A method raises VendorError if the store has failed. Calls of different methods may overlap,
    and those of one method if `threads` gives it several.
    """

    def __init__(self, memory_fd: int) -> None:
        self._staging = Staging(memory_fd)

    def exists(self, prefix: str, keys: str) -> list[bool]:
        return self._exists(_names(prefix, keys))

    def write(self, prefix: str, keys: str, at: int, size: int) -> int:
        """Returns how many it took."""
        names = _names(prefix, keys)
        return self._write(names, self._addresses(at, size, len(names)), size)

    def read(self, prefix: str, keys: str, at: int, offset: int, size: int) -> list[int] | None:
        """Brings that range of each object. Returns which of them lie on an SSD, and so can only be
        read whole, or None if one is missing."""
        names = _names(prefix, keys)
        return self._read(names, self._addresses(at, size, len(names)), offset, size)

    def read_whole(self, prefix: str, keys: str, at: int, size: int) -> bool:
        """Returns whether it had them all."""
        names = _names(prefix, keys)
        return self._read_whole(names, self._addresses(at, size, len(names)), size)

    def remove(self, prefix: str, keys: str) -> None:
        self._remove(_names(prefix, keys))

    def _addresses(self, at: int, size: int, count: int) -> list[int]:
        assert at + count * size <= self._staging.size
        return [self._staging.address + at + index * size for index in range(count)]

    @abc.abstractmethod
    def _exists(self, names: list[str]) -> list[bool]: ...

    @abc.abstractmethod
    def _write(self, names: list[str], addresses: list[int], size: int) -> int: ...

    @abc.abstractmethod
    def _read(
        self, names: list[str], addresses: list[int], offset: int, size: int
    ) -> list[int] | None:
        """It removes an object that is too short."""

    @abc.abstractmethod
    def _read_whole(self, names: list[str], addresses: list[int], size: int) -> bool: ...

    @abc.abstractmethod
    def _remove(self, names: list[str]) -> None: ...


def _names(prefix: str, keys: str) -> list[str]:
    return [prefix + keys[at : at + _KEY_CHARS] for at in range(0, len(keys), _KEY_CHARS)]
