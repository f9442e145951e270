"""How a node learns in which parts other engines have put a model's blocks into the store.

A store cannot list its names. So a node that writes parts also writes small objects whose names
others can guess: that there are parts at all, each TP size and each end of a stage, and each part.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence

from kvxferd._core.layout.layout import Layout
from kvxferd._core.prefix.entry_plan import BlockPart
from kvxferd._core.prefix.parts import TP_PARTS_MAX
from kvxferd._core.prefix.store_plan import ObjectFormat, digest_of, model_prefix

MARKER_BYTES = 64
_GUESSES_MAX, _PARTS_MAX = 4096, 64

_Name = tuple[str | int, ...]
_Model = tuple[str, Layout]


class Markers:
    """Its calls raise HelperError."""

    def __init__(
        self,
        namespace: str,
        exists: Callable[[str, bytes], Awaitable[bytes]],
        write: Callable[[str, bytes], Awaitable[None]],
    ) -> None:
        self._namespace, self._exists, self._write = namespace, exists, write
        self._parts: dict[_Model, list[BlockPart]] = {}

    def parts(self, model: str, layout: Layout) -> Sequence[BlockPart]:
        return self._parts.get((model, layout), ())

    async def announce(self, fmt: ObjectFormat) -> None:
        """Each time, since the store may have evicted them."""
        part, prefix = fmt.part, self._prefix(fmt.model, fmt.layout)
        edges = [("edge", edge) for edge in (part.layers.start, part.layers.stop)]
        names = [_name_of(part), ("tp_size", part.tp_size), *edges, ("any",)]
        held = await self._held(prefix, names)
        if lacking := [name for name in names if name not in held]:
            await self._write(prefix, _keys(lacking))

    async def refresh(self, models: Iterable[_Model]) -> None:
        self._parts = {model: await self._find(*model) for model in models}

    async def _find(self, model: str, layout: Layout) -> list[BlockPart]:
        prefix = self._prefix(model, layout)
        if not await self._held(prefix, [("any",)]):
            return []
        sizes: list[_Name] = [("tp_size", size) for size in range(1, TP_PARTS_MAX + 1)]
        edges: list[_Name] = [("edge", edge) for edge in range(layout.layers + 1)]
        held = await self._held(prefix, sizes + edges)
        ends = [edge for edge, name in enumerate(edges) if name in held]
        guesses = (
            BlockPart(tp, size, range(first, end))
            for size, name in enumerate(sizes, 1)
            if name in held
            for first, end in itertools.combinations(ends, 2)
            for tp in range(size)
        )
        parts = {_name_of(part): part for part in itertools.islice(guesses, _GUESSES_MAX)}
        held = await self._held(prefix, list(parts)) if parts else set()
        return [part for name, part in parts.items() if name in held][:_PARTS_MAX]

    async def _held(self, prefix: str, names: list[_Name]) -> set[_Name]:
        return set(itertools.compress(names, await self._exists(prefix, _keys(names))))

    def _prefix(self, model: str, layout: Layout) -> str:
        digest = digest_of(self._namespace, model, layout, "markers")
        return f"{model_prefix(self._namespace, model)}{digest.hex()}-"


def _name_of(part: BlockPart) -> _Name:
    return "part", part.tp, part.tp_size, part.layers.start, part.layers.stop


def _keys(names: list[_Name]) -> bytes:
    return b"".join(digest_of(*name) for name in names)
