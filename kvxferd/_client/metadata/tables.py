"""The block tables in a step's metadata, in either of xLLM's two forms."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvxferd._client.metadata.fields import Excerpt, Field, field_of, flag_of
from kvxferd._client.metadata.lengths import EXPANDED, Row, check_expanded, check_offsets
from kvxferd._core import checks, limits

_NO_STATE = -1


class Entry(NamedTuple):
    """What the metadata says of one sequence."""

    source: str  # the field that has the blocks
    blocks: list[int]
    state: int | None
    state_source: str = ""


class Reading:
    """The excerpts that one step takes. Those on a device have yet to be copied."""

    def __init__(self) -> None:
        self.on_device: list[Excerpt] = []
        self._wholes: dict[Field, Excerpt] = {}

    def part(self, field: Field, row: int, start: int, count: int) -> Excerpt:
        excerpt = Excerpt(field, row, start, count)
        if not field.on_host:
            self.on_device.append(excerpt)
        return excerpt

    def whole(self, field: Field) -> Excerpt:
        if field not in self._wholes:
            self._wholes[field] = self.part(field, 0, 0, len(field))
        return self._wholes[field]


class _Dense:
    """A row of blocks for each sequence, padded to one width."""

    def __init__(self, table: Field, block_size: int) -> None:
        self.name, self.on_host = table.name, table.on_host
        self.fields = [table]
        self._table = table
        self._block_size = block_size

    def check(self, rows: Sequence[Row], count: int, why: str) -> None:
        self._table.check_size(count, why)
        longest = max((row.tokens for row in rows), default=0)
        if longest > (width := self._table.shape[1]) * self._block_size:
            raise ValueError(f"{self.name} is {width} blocks wide, too few for {longest} tokens")

    def take(self, reading: Reading, row: Row, blocks: int) -> Callable[[], Sequence[int]]:
        return reading.part(self._table, row.number, 0, blocks).values


class _Paged:
    """All sequences' blocks in one list, and offsets into it."""

    def __init__(self, indices: Field, indptr: Field, last: Field | None, block_size: int) -> None:
        self.name, self.on_host = indices.name, indices.on_host and indptr.on_host
        self.fields = [field for field in (indices, indptr, last) if field is not None]
        self._indices, self._indptr, self._last = indices, indptr, last
        self._block_size = block_size
        self._offsets: list[int] = []  # once they are on the host, and checked

    def check(self, rows: Sequence[Row], count: int, why: str) -> None:
        self._indptr.check_size(count + 1, f"{why}, and one more")
        if self._indptr.on_host:
            self._set_offsets(self._indptr.tolist())
            for row in rows:
                self._start_of(row)
        if self._last is not None:
            self._last.check_size(count, why)
            if self._last.on_host:
                self._check_last(self._last.name, self._last.tolist(), rows)

    def take(self, reading: Reading, row: Row, blocks: int) -> Callable[[], Sequence[int]]:
        if self._indptr.on_host:
            return reading.part(self._indices, 0, self._start_of(row), blocks).values
        indices, indptr = reading.whole(self._indices), reading.whole(self._indptr)
        last = reading.whole(self._last) if self._last is not None else None

        def values() -> Sequence[int]:
            if not self._offsets:
                self._set_offsets(list(indptr.values()))
            if last is not None:
                self._check_last(last.field.name, last.values(), [row])
            start = self._start_of(row)
            return indices.values()[start : start + blocks]

        return values

    def _set_offsets(self, offsets: list[int]) -> None:
        name = self._indptr.name
        check_offsets(name, offsets)
        if offsets[-1] > len(self._indices):
            raise ValueError(
                f"{name} ends at {offsets[-1]}, and {self.name} has size {len(self._indices)}"
            )
        self._offsets = offsets

    def _start_of(self, row: Row) -> int:
        start, end = self._offsets[row.number : row.number + 2]
        if row.tokens > (end - start) * self._block_size:
            raise ValueError(
                f"{self._indptr.name} gives sequence {row.number} {end - start} blocks, "
                f"too few for {row.tokens} tokens"
            )
        return start

    def _check_last(self, name: str, lengths: Sequence[int], rows: Sequence[Row]) -> None:
        for row in rows:
            due = (row.tokens - 1) % self._block_size + 1
            if row.tokens and lengths[row.number] != due:
                raise ValueError(
                    f"{name} is {lengths[row.number]} for sequence {row.number}, and its "
                    f"{row.tokens} tokens leave {due} in a block of {self._block_size}"
                )


class Tables:
    """Making it checks all that can be known without a block id and without a device."""

    def __init__(
        self, metadata: object, count: int, rows: list[Row], new: list[int], block_size: int
    ) -> None:
        self._block_size = block_size
        self._rows = {row.slot: row for row in rows}  # a sequence's last row has all its blocks
        self._table_rows = self._rows
        self._forms = _forms(metadata, "", block_size)
        for form in self._forms:
            form.check(rows, count, "one for each of slots")
        expanded = getattr(metadata, "expanded_decode_metadata", None)
        if rows and flag_of(expanded, "enabled", EXPANDED):
            self._add_expanded(expanded, rows, list(itertools.accumulate(new)))
        written = field_of(metadata, "linear_state_write_indices")
        self._states = written or field_of(metadata, "linear_state_indices")
        if self._states is not None:
            self._states.check_size(count, "one for each of slots")
        self._forms = [form for form in self._forms if form.on_host] or self._forms[:1]
        fields = [field for form in self._forms for field in form.fields]
        _check_devices(fields if self._states is None else [*fields, self._states])

    def has(self, slot: int, with_state: bool) -> bool:
        return (
            bool(self._forms or (with_state and self._states is not None))
            and slot in self._table_rows
        )

    def take(
        self, reading: Reading, slot: int, tokens: int, with_state: bool
    ) -> Callable[[], Entry]:
        """For the slot's first `tokens` tokens. Call the result once the reading is on the host."""
        row, count = self._table_rows[slot], -(-tokens // self._block_size)
        parts = [(form.name, form.take(reading, row, count)) for form in self._forms]
        states = reading.whole(self._states) if with_state and self._states is not None else None
        number = self._rows[slot].number

        def entry() -> Entry:
            found = [(name, list(values())) for name, values in parts]
            (source, blocks), *others = found or [("", [])]
            for name, other in others:
                if other != blocks:
                    raise ValueError(f"{source} and {name} give sequence {number} unequal blocks")
            if states is None:
                return Entry(source, blocks, None)
            name, state = f"{states.field.name}[{number}]", states.values()[number]
            checks.integer(name, state, _NO_STATE, limits.CACHE_BLOCKS_MAX - 1)
            return Entry(source, blocks, None if state == _NO_STATE else state, states.field.name)

        return entry

    def _add_expanded(self, expanded: object, rows: list[Row], ends: list[int]) -> None:
        """Its rows repeat their sequence's blocks, so they matter only if nothing else has them."""
        check_expanded(expanded, rows, ends)
        if self._forms:
            return
        lasts = [r._replace(number=ends[r.number] - 1) for r in rows if r.tokens > r.cached]
        self._table_rows = {row.slot: row for row in lasts}
        self._forms = _forms(expanded, EXPANDED, self._block_size)
        for form in self._forms:
            form.check(lasts, ends[-1], "one for each new token")


def _forms(metadata: object, prefix: str, block_size: int) -> list[_Dense | _Paged]:
    forms: list[_Dense | _Paged] = []
    if (table := field_of(metadata, "block_table", 2, prefix)) is not None:
        forms.append(_Dense(table, block_size))
    names = ("paged_kv_indices", "paged_kv_indptr", "paged_kv_last_page_len")
    indices, indptr, last = (field_of(metadata, name, 1, prefix) for name in names)
    if indices is not None and indptr is not None:
        forms.append(_Paged(indices, indptr, last, block_size))
    elif indices is not None and not forms:
        raise ValueError(f"{indices.name} needs {prefix}paged_kv_indptr")
    return forms


def _check_devices(fields: Sequence[Field]) -> None:
    remote = [field for field in fields if not field.on_host]
    for field in remote:
        # DLPack cannot make the array's owner wait for our copy before it overwrites the array.
        if not hasattr(field.tensor, "data_ptr"):
            raise ValueError(f"{field.name} must be a torch tensor, or be in host memory")
        if field.array.place != remote[0].array.place:
            raise ValueError(
                f"{field.name} is on {field.array.place}, "
                f"and {remote[0].name} on {remote[0].array.place}"
            )
