"""The disk tier's files as the daemon knows them: their sizes, their blocks and their order of use.

The least recently written or looked up goes first, and it goes whole.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from kvxferd import _native
from kvxferd._core.prefix.disk_plan import PAGE_BYTES, STEM, whole_pages
from kvxferd._core.prefix.store_plan import ObjectFormat
from kvxferd._daemon.prefix.turns import KEY_BYTES, Work, slices
from kvxferd._daemon.prefix.watchers import Watchers

# A file is at most this share of the tier, so an eviction takes little. On a large disk, it is more
# than this size only so that there are no more than so many.
_FILES_MIN, _FILE_BYTES, _FILES_MAX = 32, 64 << 20, 1 << 14


@dataclass(eq=False)
class DiskFile:
    """A file of blocks, with its list of keys."""

    number: int  # in the index
    stem: str
    digest: bytes  # of its objects' format
    blocks_bytes: int
    keys_bytes: int
    is_going: bool = False  # it is being deleted, or has been

    @property
    def size(self) -> int:
        return whole_pages(self.blocks_bytes) + whole_pages(self.keys_bytes)


class DiskFiles:
    def __init__(self, capacity: int, watchers: Watchers) -> None:
        self.index = _native.DiskIndex()
        self.capacity = capacity
        self.used_bytes = 0
        self.file_bytes = min(capacity // _FILES_MIN, max(_FILE_BYTES, capacity // _FILES_MAX))
        self.by_age: OrderedDict[int, DiskFile] = OrderedDict()  # by number
        self.last_serial = 0  # in any name of the folder
        self._open: dict[bytes, DiskFile] = {}  # for more blocks, by digest
        self._numbers = itertools.count(1)
        self._watchers = watchers

    def add(self, stem: str, blocks_bytes: int = 0, keys_bytes: int = 0) -> DiskFile:
        name = STEM.fullmatch(stem)
        assert name is not None
        file = DiskFile(next(self._numbers), stem, bytes.fromhex(name[1]), blocks_bytes, keys_bytes)
        self.by_age[file.number] = file
        self.used_bytes += file.size
        return file

    def open_file(self, fmt: ObjectFormat, size: int) -> DiskFile:
        """The one to which so many bytes of blocks go. No file of an earlier run is added to."""
        file = self._open.get(fmt.digest)
        if file is None or file.blocks_bytes + size > self.file_bytes:
            self.last_serial += 1
            file = self._open[fmt.digest] = self.add(f"{fmt.prefix}{self.last_serial}")
        self.use([file.number])
        return file

    def seal(self, file: DiskFile) -> None:
        if self._open.get(file.digest) is file:
            del self._open[file.digest]

    def grow(self, file: DiskFile, blocks_bytes: int, keys_bytes: int) -> None:
        self.used_bytes -= file.size
        file.blocks_bytes += blocks_bytes
        file.keys_bytes += keys_bytes
        self.used_bytes += file.size

    def add_rows(self, file: DiskFile, rows: bytes) -> int:
        """Returns how many were damaged."""
        return self.index.add(file.number, file.digest, rows, file.blocks_bytes // PAGE_BYTES)

    def use(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.by_age.move_to_end(number)

    def forget_rows(self, file: DiskFile, rows: range) -> int:
        """Returns how many blocks that were."""
        keys = self.index.forget(file.number, rows.start, rows.stop)
        self._watchers.tell(file.digest, "disk", False, keys)
        return len(keys) // KEY_BYTES

    def forget_blocks(self, file: DiskFile) -> Work[int]:
        self.seal(file)
        count = 0
        for rows in slices(range(self.index.rows_of(file.number))):
            count += self.forget_rows(file, rows)
            yield len(rows)
        return count

    def remove(self, file: DiskFile) -> None:
        """Once its blocks are forgotten."""
        if self.by_age.pop(file.number, None):
            self.index.close(file.number)
            self.used_bytes -= file.size
