"""How many tokens each row of a batch has, from whichever of xLLM's fields the host can read."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from kvxferd._client.metadata.fields import Field, field_of, flag_of
from kvxferd._core import limits

_KV = ("kv_seq_lens_host_values", "kv_seq_lens_host", "kv_seq_lens", "kv_cu_seq_lens")
_NEW = ("q_seq_lens_host", "q_seq_lens_host_values", "q_seq_lens", "q_cu_seq_lens", "qo_indptr")
EXPANDED = "expanded_decode_metadata."


class Row(NamedTuple):
    """A row of the batch that has a slot."""

    number: int
    slot: int
    cached: int
    tokens: int  # cached plus new


class _Lengths(NamedTuple):
    source: str
    values: list[int]


def rows_of(metadata: object, slots: Sequence[int | None]) -> tuple[list[Row], list[int]]:
    """The rows with a slot, and every row's new tokens.

    The others are not held against each other, since padding has whatever suits a kernel.
    """
    kv, new = _lengths(metadata, _KV, slots), _lengths(metadata, _NEW, slots)
    if all(slot is None for slot in slots):
        return [], new.values if new else []
    plain = flag_of(metadata, "is_prefill") and not flag_of(metadata, "is_chunked_prefill")
    if plain:
        kv, new = kv or new, new or kv
    if kv is None or new is None:
        wanted = "kv_seq_lens_host_values" if kv is None else "q_seq_lens_host"
        raise ValueError(
            f"the metadata lacks lengths on the host, and reading a device's would wait for it: "
            f"give it {wanted}, or pass chunks instead of slots"
        )
    rows = []
    for number, (slot, tokens, added) in enumerate(zip(slots, kv.values, new.values, strict=True)):
        if slot is None:
            continue
        if added > tokens or (plain and added < tokens):
            raise ValueError(
                f"{new.source} gives sequence {number} {added} new tokens, and {kv.source} "
                f"{tokens} in all" + (", but is_prefill says that none is cached" if plain else "")
            )
        rows.append(Row(number, slot, tokens - added, tokens))
    return rows, new.values


def check_idle(metadata: object) -> None:
    """A batch without sequences may still hold the one fake token that an idle DP rank runs."""
    for name in (*_KV, *_NEW):
        field = field_of(metadata, name)
        if field is not None and field.on_host and field.tolist() not in ([0], [1], [0, 1]):
            raise ValueError(f"slots is empty, and {name} holds more than an idle rank's one token")


def check_expanded(expanded: object, rows: Sequence[Row], ends: Sequence[int]) -> None:
    """Each new token has a row there, one token longer than the last. `ends` are their sums."""
    for name in _KV[:3]:
        field = field_of(expanded, name, prefix=EXPANDED)
        if field is None or not field.on_host:
            continue
        values = _per_row(field, name, ends[-1], "new tokens")
        for row in rows:
            end, due = ends[row.number], list(range(row.cached + 1, row.tokens + 1))
            if values[end - len(due) : end] != due:
                raise ValueError(
                    f"{field.name} must count from {row.cached + 1} to {row.tokens} "
                    f"for sequence {row.number}"
                )


def check_offsets(name: str, offsets: list[int]) -> None:
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, not at {offsets[0]}")
    if offsets != sorted(offsets):
        raise ValueError(f"{name} is out of order: its entries must never decrease")


def _lengths(
    metadata: object, names: Sequence[str], slots: Sequence[int | None]
) -> _Lengths | None:
    first = None
    for name in names:
        field = field_of(metadata, name)
        if field is None or not field.on_host:
            continue
        values = _per_row(field, name, len(slots), "slots")
        if first is None:
            first = _Lengths(name, values)
        elif values != first.values:
            for number, (one, other) in enumerate(zip(first.values, values, strict=True)):
                if one != other and slots[number] is not None:
                    raise ValueError(
                        f"{name} gives sequence {number} {other} tokens, and {first.source} {one}"
                    )
    return first


def _per_row(field: Field, name: str, rows: int, unit: str) -> list[int]:
    """The size tells the two conventions apart: prefix sums have one entry more."""
    if len(field) - rows not in ((1,) if name == "qo_indptr" else (0, 1)):
        raise ValueError(f"{field.name} has size {len(field)}, which does not fit {rows} {unit}")
    values = field.tolist()
    if min(values) < 0 or max(values) > limits.INT32_MAX:
        raise ValueError(f"{field.name} must hold integers from 0 to {limits.INT32_MAX}")
    if len(values) == rows and name == "q_cu_seq_lens":  # an NPU's sums lack the leading 0
        values.insert(0, 0)
    if len(values) == rows:
        return values
    check_offsets(f"{field.name}, as prefix sums for {rows} {unit},", values)
    return list(map(operator.sub, values[1:], values))
