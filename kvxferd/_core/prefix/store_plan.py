"""What blocks are called in a cluster store, and in which ranges they are read from it.

docs/cluster-pool.md has the format, and native/prefix/store_objects.h writes it.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout
from kvxferd._core.prefix.entry_plan import layer_sizes

FORMAT = 1
RECORD_HEADER_BYTES = 64
_READ_BYTES_MAX = 2 << 20  # of one object, unless a layer has more


class LayerRange(NamedTuple):
    """Layers that are read together."""

    layers: range
    offset: int  # in an object
    size: int


class ObjectFormat(NamedTuple):
    """The objects of one model and layout."""

    prefix: str  # of their names
    digest: bytes
    offsets: tuple[int, ...]  # of each layer's record, and of the end

    @property
    def object_bytes(self) -> int:
        return self.offsets[-1]

    def record_names(self, keys: Iterable[bytes]) -> bytes:
        return b"".join(self.digest + key for key in keys)

    def layer_ranges(self) -> list[LayerRange]:
        """Each read has a fixed cost. So the first layer comes alone, and then each range has
        three times as many as have come before it, up to a size."""
        ranges, first, offsets = [], 0, self.offsets
        while first < len(offsets) - 1:
            ends = range(first + 1, min(4 * first + 1, len(offsets)))
            fitting = (end for end in ends if offsets[end] - offsets[first] <= _READ_BYTES_MAX)
            end = max(fitting, default=first + 1)
            size = offsets[end] - offsets[first]
            ranges.append(LayerRange(range(first, end), offsets[first], size))
            first = end
        return ranges


def model_prefix(namespace: str, model: str) -> str:
    return f"kvxferd{FORMAT}-{_digest(namespace, model).hex()}-"


@functools.lru_cache(maxsize=limits.ENGINE_CONNECTIONS_MAX)
def object_format(namespace: str, model: str, layout: Layout) -> ObjectFormat:
    digest = _digest(namespace, model, layout)
    sizes = (RECORD_HEADER_BYTES + size for size in layer_sizes(layout))
    offsets = 0, *itertools.accumulate(sizes)
    return ObjectFormat(f"{model_prefix(namespace, model)}{digest.hex()}-", digest, offsets)


def _digest(*fields: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(fields), digest_size=16).digest()
