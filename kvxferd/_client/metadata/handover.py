"""Gives the sends in a step their block tables, now or when a device has given them up."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kvxferd._client.metadata.readback import Readback
from kvxferd._client.metadata.tables import Entry, Reading, Tables
from kvxferd._client.open_transfers import OpenTransfers
from kvxferd._client.pending_loads import PendingLoads
from kvxferd._client.readers import Send
from kvxferd._client.tables import check_covers
from kvxferd._core import checks
from kvxferd._core.errors import Failure, Reason, failed_load
from kvxferd._core.layout.layout import groups_of, main_group


class _Claim(NamedTuple):
    send: Send
    attempt: object  # the send's tables, which `restart` replaces
    tokens: int
    room: int  # for tokens, in its blocks
    entry: Callable[[], Entry]


class Handover:
    def __init__(self, open_transfers: OpenTransfers) -> None:
        self._open_transfers = open_transfers
        self._readback = Readback(open_transfers.lock)
        self._awaited: dict[Send, _Claim] = {}  # the latest whose blocks are still on a device

    def cover(self, sends: Sequence[tuple[int, Send, int]], tables: Tables | None) -> None:
        """Sees to it that each (slot, send, tokens) gets blocks for those tokens, or else raises
        ValueError and changes nothing. Needs the lock."""
        reading, claims = Reading(), []
        for slot, send, tokens in sends:
            with_state = _needs_state(send, tokens)
            if tables is not None and tokens and tables.has(slot, with_state):
                entry = tables.take(reading, slot, tokens, with_state)
                claims.append(_Claim(send, send._tables, tokens, tables.room(tokens), entry))
            else:
                check_covers(
                    self._expected(send), send._cache, tokens, send._tokens, f" of {send.id!r}"
                )
        if not reading.on_device:
            for send, added in [(claim.send, _lacking(claim)) for claim in claims]:
                send._append(added)
        else:
            self._awaited.update((claim.send, claim) for claim in claims)
            deliver = partial(self._deliver, claims, self._open_transfers.pending_loads.snapshot())
            self._readback.copy(reading.on_device, deliver)

    def close(self) -> None:
        """Without the lock."""
        self._readback.close()

    def _expected(self, send: Send) -> list[list[int]]:
        """Its tables, as long as they will be when the device has given up what it still has."""
        claim, layout = self._awaited.get(send), send._cache.layout
        if claim is None or claim.attempt is not send._tables:
            return send._tables
        main = main_group(layout)
        blocks = 0 if main.state else claim.room // main.block_size
        return [
            table + [0] * (blocks - len(table)) if group == main else table
            for group, table in zip(groups_of(layout), send._tables, strict=True)
        ]

    def _deliver(
        self, claims: list[_Claim], pending_loads: PendingLoads, failure: Failure | None
    ) -> None:
        for claim in claims:
            send = claim.send
            if self._awaited.get(send) is claim:
                del self._awaited[send]
            if send._ended or claim.attempt is not send._tables:
                continue
            if problem := failure or _give_late(claim, pending_loads):
                self._open_transfers.abort(send, problem)


def _give_late(claim: _Claim, pending_loads: PendingLoads) -> Failure | None:
    try:
        added = _lacking(claim)
    except ValueError as error:
        return Failure(Reason.STEP_FAILED, f"the sender's metadata is wrong: {error}")
    # The ledger forgets a failed load once the engine has seen it, which may be after the step.
    for load in pending_loads.loads_of(added[0]):
        if load._failure is not None:
            return failed_load(load._failure, load.id)
    claim.send._append(added)
    return None


def _needs_state(send: Send, tokens: int) -> bool:
    return tokens == send._tokens and any(group.state for group in groups_of(send._cache.layout))


def _lacking(claim: _Claim) -> list[list[int]]:
    """What the metadata adds to the send's tables: to its main group's and its first state's."""
    send, (source, blocks, state, state_source) = claim.send, claim.entry()
    groups = groups_of(send._cache.layout)
    given = {main_group(send._cache.layout): (source, blocks)}
    if state_group := next((group for group in groups if group.state), None):
        given[state_group] = state_source, [] if state is None else [state]
    added = []
    for group, known, count in zip(groups, send._tables, send._cache._block_counts, strict=True):
        field, table = given.get(group, ("", []))
        first = group.entries(0, send._tokens).start  # an engine may have freed those before it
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
    whole = list(map(list.__add__, send._tables, added))
    check_covers(whole, send._cache, claim.tokens, send._tokens, f" of {send.id!r}")
    return added
