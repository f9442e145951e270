"""What the disk tier's files are called, and how a load's blocks are read from them.

docs/disk-pool.md has the format. Within a batch, the records of one layer lie side by side. So the
early layers of a prompt take a few long reads, however small its blocks are.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kvxferd._core.prefix.store_plan import ObjectFormat, Stretch

FORMAT = 1
PAGE_BYTES = 4096  # direct I/O needs whole ones
ROW_BYTES = 32  # as KeyRow in native/prefix/disk_index.h
BLOCKS_SUFFIX, KEYS_SUFFIX = ".blocks", ".keys"
# Every format's names must start like this, so that an older daemon knows to keep out.
ANY_NAME = re.compile(r"kvxferd(\d{1,9})-[\da-f]{32}-.*")
STEM = re.compile(rf"kvxferd{FORMAT}-[\da-f]{{32}}-([\da-f]{{32}})-(\d{{1,18}})")

_GAP_BYTES_MAX = 32 << 10  # reading so much in vain is cheaper than another call
_STRETCHES_MAX = 512

# As BatchRun in disk_index.h: file, first page, first row, the batch's blocks, position, blocks.
BatchRun = tuple[int, int, int, int, int, int]


def whole_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


@dataclass
class DiskRead:
    """What one call brings into an area of the staging memory. Places count from its start."""

    ranges: list[list[int]] = field(default_factory=list)  # file, offset, bytes, place
    stretches: list[Stretch] = field(default_factory=list)
    size: int = 0

    def add(self, file: int, offset: int, size: int, bytes_max: int) -> int | None:
        """Returns the place of those bytes, or None if it has no room for them."""
        start, end = offset - offset % PAGE_BYTES, whole_pages(offset + size)
        last = self.ranges[-1] if self.ranges else [0, 0, 0, 0]
        joins = last[0] == file and last[1] <= start <= last[1] + last[2] + _GAP_BYTES_MAX
        more = max(end - last[1] - last[2], 0) if joins else end - start
        if self.ranges and (self.size + more > bytes_max or len(self.stretches) == _STRETCHES_MAX):
            return None
        if joins:
            last[2] += more
        else:
            self.ranges.append(last := [file, start, more, self.size])
        self.size += more
        return last[3] + offset - last[1]


def plan_reads(
    fmt: ObjectFormat, stage: range, runs: Iterable[BatchRun], bytes_max: int
) -> Iterator[DiskRead]:
    """Of these records of all the runs' blocks. A read passes `bytes_max` only for one record."""
    read, entry = DiskRead(), 0
    for file, first_page, _, batch_blocks, position, blocks in runs:
        for among, records in _pieces(fmt, stage, blocks, batch_blocks, bytes_max - 2 * PAGE_BYTES):
            size = fmt.bytes_of(records)
            offset = first_page * PAGE_BYTES + batch_blocks * fmt.offsets[records.start]
            wanted = file, offset + (position + among.start) * size, len(among) * size, bytes_max
            while (at := read.add(*wanted)) is None:
                yield read
                read = DiskRead()
            entries = entry + among.start, entry + among.stop
            read.stretches.append((*entries, records.start, records.stop, at))
        entry += blocks
    yield read


def _pieces(
    fmt: ObjectFormat, stage: range, blocks: int, batch_blocks: int, bytes_max: int
) -> Iterator[tuple[range, range]]:
    """Blocks of a run, and those of their records that lie side by side."""
    if blocks == batch_blocks and blocks * fmt.bytes_of(stage) <= bytes_max:
        yield range(blocks), stage
        return
    for record in stage:
        records = range(record, record + 1)
        step = max(bytes_max // fmt.bytes_of(records), 1)
        yield from ((range(blocks)[at : at + step], records) for at in range(0, blocks, step))
