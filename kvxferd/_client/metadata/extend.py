"""Extends a step's sends by the block tables in its metadata, now or once they are on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kvxferd._client.metadata.readback import Readback
from kvxferd._client.metadata.tables import Entry, Reading, Tables
from kvxferd._client.open_transfers import OpenTransfers, PendingLoads, TransferState
from kvxferd._core import checks
from kvxferd._core.errors import Failure, Reason


class _Extension(NamedTuple):
    send: TransferState
    attempt: object  # the send's tables, which a restart or its end replaces
    tokens: int
    entry: Callable[[], Entry]


def extend_sends(
    transfers: OpenTransfers,
    readback: Readback,
    sends: Sequence[tuple[TransferState, int]],
    tables: Tables,
) -> None:
    """Sees to it that each send gets blocks for so many tokens, or else raises ValueError and
    changes nothing. Needs the lock."""
    reading, extensions = Reading(), []
    for send, tokens in sends:
        assert send.slot is not None
        with_state = send.shape.has_state and tokens == send.tokens
        if tokens and tables.has(send.slot, with_state):
            entry = tables.take(reading, send.slot, tokens, with_state)
            extensions.append(_Extension(send, send.tables, tokens, entry))
        else:
            send.shape.check_covers(send.tables, tokens, send.tokens, send.id, send.promised_blocks)
    if not reading.on_device:
        for send, added in [(extension.send, _lacking(extension)) for extension in extensions]:
            transfers.extend(send, added)
        return
    for send, _, tokens, _ in extensions:
        main = send.shape.main_group
        send.promised_blocks = 0 if main.state else -(-tokens // main.block_size)
    # A failed load is forgotten once the engine has seen it, which may be before the tables come.
    deliver = partial(_deliver, transfers, extensions, transfers.pending_loads.copy())
    readback.copy(reading.on_device, deliver)


def _deliver(
    transfers: OpenTransfers,
    extensions: list[_Extension],
    pending_loads: PendingLoads,
    failure: Failure | None,
) -> None:
    for extension in extensions:
        if extension.attempt is not (send := extension.send).tables:
            continue
        if failure is not None:
            transfers.abort(send, failure)
            continue
        try:
            added = _lacking(extension)
        except ValueError as error:
            detail = f"the sender's metadata is wrong: {error}"
            transfers.abort(send, Failure(Reason.STEP_FAILED, detail))
        else:
            transfers.extend_late(send, added, pending_loads)


def _lacking(extension: _Extension) -> list[list[int]]:
    """What the metadata adds to the send's tables: to its main group's and its first state's."""
    send, shape = extension.send, extension.send.shape
    source, blocks, state, state_source = extension.entry()
    given = {shape.main_group: (source, blocks)}
    if state_group := next((group for group in shape.groups if group.state), None):
        given[state_group] = state_source, [] if state is None else [state]
    added = []
    for group, known, count in zip(shape.groups, send.tables, shape.block_counts, strict=True):
        field, table = given.get(group, ("", []))
        first = group.entries(0, send.tokens).start  # an engine may have freed those before it
        table = [0] * len(table[:first]) + table[first:]
        try:
            checks.block_table(table, count)
        except ValueError as error:
            raise ValueError(f"{field}: {error}") from None
        compared = range(first, min(len(known), len(table)))
        if table[compared.start : compared.stop] != known[compared.start : compared.stop]:
            at = next(at for at in compared if table[at] != known[at])
            raise ValueError(
                f"{field} has block {table[at]} at place {at} of {send.id!r}, "
                f"and its send has block {known[at]}"
            )
        added.append(table[len(known) :])
    whole = list(map(list.__add__, send.tables, added))
    shape.check_covers(whole, extension.tokens, send.tokens, send.id)
    return added
