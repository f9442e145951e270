"""Reads of many ranges at once."""

import errno
import os
import random

import pytest

from kvxferd import _native
from kvxferd._memory import new_shared

PAGE, PAGES = 4096, 300  # more than it has under way at once


@pytest.fixture(scope="module")
def reader():
    return _native.DiskReader()


@pytest.fixture
def memory():
    fd, mapping = new_shared("test", PAGES * PAGE)
    os.close(fd)
    return mapping


@pytest.fixture
def file(tmp_path):
    with (tmp_path / "blocks").open("w+b", buffering=0) as opened:
        opened.write(random.Random(1).randbytes(PAGES * PAGE))
        yield opened


def shuffled(file):
    pages = random.Random(2).sample(range(PAGES), PAGES)
    return [(file.fileno(), page * PAGE, PAGE, n * PAGE) for n, page in enumerate(pages)]


def test_each_range_comes_to_its_place(reader, memory, file):
    assert reader.read(ranges := shuffled(file), memory) is None
    assert bytes(memory) == b"".join(os.pread(fd, size, at) for fd, at, size, _ in ranges)


@pytest.mark.parametrize("first", [0, 5, 200, PAGES - 2])
def test_the_first_failure_is_named_and_spoils_no_later_call(reader, memory, file, first):
    short, closed = (file.fileno(), (PAGES - 1) * PAGE, 2 * PAGE, 0), (1 << 20, 0, PAGE, 0)
    for faults, number in (([short, closed], errno.ENODATA), ([closed, short], errno.EBADF)):
        ranges = shuffled(file)
        ranges[first : first + 2] = faults
        assert reader.read(ranges, memory) == (first, number)
        assert reader.read(shuffled(file), memory) is None


def test_a_range_outside_the_memory_is_refused_before_any_read(reader, memory, file):
    with pytest.raises(ValueError, match="outside the memory"):
        reader.read([*shuffled(file), (file.fileno(), 0, PAGE, PAGES * PAGE - 1)], memory)
    assert not any(bytes(memory))
