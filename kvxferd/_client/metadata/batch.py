"""What a step computes: from its chunks, or from the engine's attention metadata."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvxferd._client.metadata.fields import field_of, flag_of
from kvxferd._client.metadata.lengths import Row, check_idle, rows_of
from kvxferd._client.metadata.tables import Tables
from kvxferd._core import checks, limits
from kvxferd._core.protocol.client import Chunk

# xLLM has renamed these twice. The raw counts go first: the others give an idle rank a token.
_DP_TOKENS = (
    "dp_token_counts",
    "raw_dp_execution_token_counts",
    "raw_dp_global_token_nums",
    "dp_execution_token_counts",
    "dp_global_token_nums",
)


class Batch(NamedTuple):
    chunks: list[Chunk]
    tables: Tables | None
    dp_tokens: list[int]  # empty if not given, as is the next
    dp_is_decode: list[int]


def checked_batch(
    chunks: Any, metadata: object, slots: Any, dp_size: int, block_size: int
) -> Batch:
    if (chunks is None) == (slots is None) or (slots is not None and metadata is None):
        raise ValueError("a step takes either chunks, or metadata and slots")
    if metadata is None:
        return Batch(_checked_chunks(chunks), None, [], [])
    if isinstance(metadata, Mapping | Sequence | int | float):
        raise ValueError(
            f"metadata must be an AttentionMetadataView or have its attributes, "
            f"not {checks.brief(metadata)}"
        )
    _check_not_split(metadata)
    for name in _DP_TOKENS:
        if dp_tokens := _per_dp_rank(metadata, name, dp_size, limits.INT32_MAX):
            break
    dp_is_decode = _per_dp_rank(metadata, "dp_is_decode", dp_size, 1)
    if slots is None:
        return Batch(_checked_chunks(chunks), None, dp_tokens, dp_is_decode)
    slots = _checked_slots(slots)
    if not slots:
        check_idle(metadata)
        return Batch([], None, dp_tokens, dp_is_decode)
    rows, new = rows_of(metadata, slots)
    if rows:
        _check_kv_is_in_the_table(metadata)
    tables = Tables(metadata, len(slots), rows, new, block_size)
    return Batch(_chunks_of(rows), tables, dp_tokens, dp_is_decode)


def _check_not_split(metadata: object) -> None:
    size = getattr(metadata, "kv_split_size", None)
    if size is not None and checks.integer("kv_split_size", size, 0, limits.INT32_MAX) > 1:
        raise ValueError(
            f"kv_split_size is {size}, so this rank holds only a part of each block's tokens, "
            f"and kvxferd needs them all: run the engine with a kv_split_size of 1"
        )


def _check_kv_is_in_the_table(metadata: object) -> None:
    tables = getattr(metadata, "multi_block_tables", None)
    if tables is not None and (
        not isinstance(tables, list | tuple) or any(table is not None for table in tables)
    ):
        raise ValueError(
            "multi_block_tables does not say which of the layout's groups each table is for: "
            "pass chunks instead of slots, and give each send its own tables"
        )
    for flag in ("is_dummy", "prefill_without_cache"):
        if flag_of(metadata, flag):
            raise ValueError(f"{flag} says that the step writes no KV, so each slot must be None")


def _per_dp_rank(metadata: object, name: str, dp_size: int, high: int) -> list[int]:
    field = field_of(metadata, name)
    if field is None:
        return []
    if not field.on_host:
        raise ValueError(f"{name} must be a list or be in host memory, not on {field.array.place}")
    field.check_size(dp_size, "the rank's dp_size")
    values = field.tolist()
    if min(values) < 0 or max(values) > high:
        raise ValueError(f"{name} must hold integers from 0 to {high}, not {checks.brief(values)}")
    return values


def _checked_slots(slots: Any) -> list[int | None]:
    try:
        if isinstance(slots, str | bytes | dict | set):
            raise TypeError
        if len(slots) > limits.STEP_CHUNKS_MAX:
            raise ValueError(f"a step holds at most {limits.STEP_CHUNKS_MAX} slots")
    except TypeError:
        raise ValueError(
            f"slots must be a list with a slot or None for each sequence, not {checks.brief(slots)}"
        ) from None
    return [
        None if slot is None else checks.integer("each of slots", slot, 0, limits.INT32_MAX)
        for slot in slots
    ]


def _chunks_of(rows: Iterable[Row]) -> list[Chunk]:
    """A slot may have a row for each token, as when drafts are verified by a decode kernel."""
    chunks: dict[int, Chunk] = {}
    for _, slot, cached, tokens in rows:
        _, first, new = chunks.get(slot, (slot, cached, 0))
        if first + new != cached:
            raise ValueError(
                f"slot {slot} is in slots twice, and the later row does not continue the earlier"
            )
        chunks[slot] = (slot, first, tokens - first)
    return list(chunks.values())


def _checked_chunks(rows: Iterable[Any]) -> list[Chunk]:
    chunks: dict[int, Chunk] = {}
    try:
        for row in rows:
            if len(row) != 3:
                raise TypeError
            slot, cached, new = row
            slot = checks.integer("a step's slot", slot, 0, limits.INT32_MAX)
            cached = checks.integer("a step's cached tokens", cached, 0, limits.INT32_MAX)
            new = checks.integer("a step's new tokens", new, 0, limits.INT32_MAX - cached)
            if slot in chunks:
                raise ValueError(f"slot {slot} is in the step twice")
            if len(chunks) == limits.STEP_CHUNKS_MAX:
                raise ValueError(f"a step holds at most {limits.STEP_CHUNKS_MAX} slots")
            chunks[slot] = (slot, cached, new)
    except TypeError:
        raise ValueError("a step is a list of (slot, tokens cached, tokens new)") from None
    return list(chunks.values())
