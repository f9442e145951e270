"""Checks on what callers pass. Each returns the clean value or raises ValueError with its name."""

import operator
import re
import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import Any

from kvxferd._core import limits

_LABEL = re.compile(rf"[\w .:/+-]{{1,{limits.LABEL_CHARS_MAX}}}", re.ASCII)
# The plain types go first, since a check against an abstract one is slow.
_MAPPINGS, _NUMBERS = (dict, Mapping), (float, int, Real)


def integer(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {brief(value)}")
    return number


def text(name: str, value: Any) -> str:
    try:
        size = len(value.encode()) if isinstance(value, str) else 0
    except UnicodeEncodeError:
        size = 0
    if not 1 <= size <= limits.NAME_BYTES_MAX:
        raise ValueError(
            f"{name} must be a string of 1 to {limits.NAME_BYTES_MAX} bytes of UTF-8, "
            f"not {brief(value)}"
        )
    return str(value)


def label(name: str, value: Any) -> str:
    if not isinstance(value, str) or not _LABEL.fullmatch(value):
        most = limits.LABEL_CHARS_MAX
        raise ValueError(
            f"{name} must be 1 to {most} ASCII letters, digits, spaces or any of _.:/+-, "
            f"not {brief(value)}"
        )
    return value


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, _NUMBERS) or isinstance(value, bool) or not float(value) >= 0:
        raise ValueError(f"{name} must be None or a number of seconds from 0, not {brief(value)}")
    return min(float(value), limits.TIMEOUT_SECONDS_MAX)


def tag(value: Any, name: str = "tag") -> bytes | None:
    """A string stands for its UTF-8, and an integer for its decimal digits."""
    if value is None or (type(value) is bytes and len(value) <= limits.TAG_BYTES_MAX):
        return value
    data = str(value).encode() if isinstance(value, str | int) else value
    if not isinstance(data, bytes | bytearray) or len(data) > limits.TAG_BYTES_MAX:
        raise ValueError(
            f"{name} must be None, or bytes, a string or an integer of at most "
            f"{limits.TAG_BYTES_MAX} bytes, not {brief(value)}"
        )
    return bytes(data)


def inputs(given: Any) -> dict[str, bytes] | None:
    if given is None:
        return None
    if not isinstance(given, _MAPPINGS) or len(given) > limits.INPUTS_MAX:
        raise ValueError(
            f"inputs must be None or a dict of at most {limits.INPUTS_MAX} hashes, "
            f"not {brief(given)}"
        )
    return {
        label("an input's name", name): tag(value, f"the input {name!r}") or b""
        for name, value in given.items()
    }


def settings(given: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping) or len(given) > limits.SETTINGS_MAX:
        raise ValueError(
            f"settings must be a dict of at most {limits.SETTINGS_MAX} strings, not {brief(given)}"
        )
    bounds = limits.SETTING_NAME_CHARS_MAX, limits.SETTING_VALUE_CHARS_MAX
    for pair in given.items():
        for part, most in zip(pair, bounds, strict=True):
            if not isinstance(part, str) or len(part) > most or not part.isprintable():
                raise ValueError(
                    f"a setting has a name of at most {bounds[0]} printable characters and a "
                    f"value of at most {bounds[1]}, unlike {brief(pair)}"
                )
    return tuple(given.items())


def block_table(blocks: Any, cache_blocks: int) -> list[int]:
    """Accepts any sequence of integers, an array or a tensor."""
    if hasattr(blocks, "tolist"):
        blocks = blocks.tolist()
    try:
        if isinstance(blocks, (str, bytes, dict, set)):
            raise TypeError
        if len(blocks) > limits.TABLE_BLOCKS_MAX:
            raise ValueError(f"a block table holds at most {limits.TABLE_BLOCKS_MAX} blocks")
        table = list(map(operator.index, blocks))
    except TypeError:
        raise ValueError(f"blocks must be a list of block ids, not {brief(blocks)}") from None
    if table and not 0 <= min(table) <= max(table) < cache_blocks:
        wrong = next(block for block in table if not 0 <= block < cache_blocks)
        raise ValueError(f"block id {wrong} is out of range: the pool has {cache_blocks} blocks")
    return table


def brief(value: Any) -> str:
    """A repr that is short and on one line, whatever the value."""
    return reprlib.repr(value)
