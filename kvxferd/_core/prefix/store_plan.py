"""What blocks are called as objects of a tier, and in which ranges they are read from it.

docs/cluster-pool.md has the format, and native/prefix/store_objects.h writes it.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from kvxferd._core import limits
from kvxferd._core.layout.layout import Layout
from kvxferd._core.prefix.entry_plan import BlockPart, layer_bytes, whole_part
from kvxferd._core.prefix.hits import is_plain

FORMAT = 1
RECORD_HEADER_BYTES = 64

# Records in the staging memory, as in store_objects.h: first and end entry, first and end record,
# and where they start.
Stretch = tuple[int, int, int, int, int]


@dataclass(frozen=True, eq=False)
class ObjectFormat:
    """The objects that hold one part of one cache group's blocks, for one model and layout."""

    model: str
    layout: Layout
    group: int
    part: BlockPart
    prefix: str  # of their names
    digest: bytes
    layers: tuple[int, ...]  # of each record
    offsets: tuple[int, ...]  # of each record, and of the end

    @property
    def object_bytes(self) -> int:
        return self.offsets[-1]

    @functools.cached_property
    def record_bytes_max(self) -> int:
        return max(end - start for start, end in itertools.pairwise(self.offsets))

    def bytes_of(self, records: range) -> int:
        return self.offsets[records.stop] - self.offsets[records.start]

    def records_of(self, layers: range) -> range:
        numbers = [number for number, layer in enumerate(self.layers) if layer in layers]
        return range(numbers[0], numbers[-1] + 1)

    def stages(
        self, records: range, bytes_max: int, last_bytes: float = math.inf
    ) -> Iterator[range]:
        """Records that are read together. Each read has a fixed cost. So the first comes alone, and
        then each stage has three times as many as have come before it, up to `bytes_max`. The last
        stage goes to the engine after all reads, so the stages halve again to `last_bytes`."""
        first = records.start
        while rest := range(first, records.stop):
            most = len(rest) if self.bytes_of(rest) <= last_bytes else len(rest) // 2
            ends = range(first + 1, first + min(3 * (first - records.start), most) + 1)
            fitting = (end for end in ends if self.bytes_of(range(first, end)) <= bytes_max)
            yield (stage := range(first, max(fitting, default=first + 1)))
            first = stage.stop


def model_prefix(namespace: str, model: str) -> str:
    return f"kvxferd{FORMAT}-{digest_of(namespace, model).hex()}-"


@functools.lru_cache(maxsize=4 * limits.ENGINE_CONNECTIONS_MAX)
def object_format(
    namespace: str, model: str, layout: Layout, group: int, part: BlockPart
) -> ObjectFormat:
    sizes = {layer: layer_bytes(layout, group, part, layer) for layer in part.layers}
    if is_plain(layout) and part == whole_part(layout):
        digest = digest_of(namespace, model, layout)
    else:
        place = part.tp, part.tp_size, part.layers.start, part.layers.stop
        digest = digest_of(namespace, model, layout, layout.groups[group], place)
        sizes = {layer: size for layer, size in sizes.items() if size}
    offsets = 0, *itertools.accumulate(RECORD_HEADER_BYTES + size for size in sizes.values())
    prefix = f"{model_prefix(namespace, model)}{digest.hex()}-"
    return ObjectFormat(model, layout, group, part, prefix, digest, tuple(sizes), offsets)


def digest_of(*fields: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(fields), digest_size=16).digest()
