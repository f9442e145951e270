"""Carries out the send table's decisions on native streams."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.layout import is_basic
from kvxferd._core.planning.parts import Part, part_between
from kvxferd._core.planning.plan import is_plain, plan_part
from kvxferd._core.protocol import client
from kvxferd._core.protocol import peer as messages
from kvxferd._core.protocol.framing import Message, ProtocolError, pack_rank_desc
from kvxferd._core.transfer.lifecycle import Progress
from kvxferd._core.transfer.rendezvous import Pull, Send
from kvxferd._core.transfer.send_table import SendTable
from kvxferd._daemon.node import Node
from kvxferd._daemon.ranks.attached_rank import AttachedRank, Holding

_SEND = _native.Traffic.SEND


class Outlet(Protocol):
    """The link to one receiving daemon."""

    version: int | None
    transport: str | None

    def stream(
        self, attached: AttachedRank, stream: _native.Outbound, transfer: int, plan: _native.Plan
    ) -> None: ...

    def tell(self, message: Message) -> None: ...

    def unshare(self, attached: AttachedRank) -> None: ...

    def break_off(self, failure: Failure) -> None: ...


@dataclass(eq=False)
class _Leg:
    """A send's way to one receiving rank."""

    pull: Pull
    part: Part
    number: int | None  # what its frames name as their transfer; None while it is only offered
    stream: _native.Outbound | None = None  # of the current attempt, once that has started


@dataclass(eq=False)
class _Outgoing(Holding):
    control_entry: int
    stream: _native.Outbound  # of the current attempt
    legs: dict[tuple[int, int], _Leg] = field(default_factory=dict)  # by link and transfer


class Sends:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.table = SendTable(self, node.timeouts)
        self.outlets: dict[int, Outlet] = {}
        self.holdings: dict[int, _Outgoing] = {}

    # From an engine. A message about a send that has ended meanwhile means nothing.

    def open(self, attached: AttachedRank, call: client.Send, held: bool) -> None:
        """Nothing of a `held` stream is read until the caller releases it."""
        node, now, tables = self._node, time.monotonic(), [call.blocks, *call.more_blocks]
        stream = _native.Outbound(
            attached.native, _SEND, call.control_entry, call.handle, tables, call.written
        )
        if held:
            stream.hold()
        send = Send(
            id=next(node.ids),
            rank_desc=attached.rank_desc,
            request=call.request,
            tokens=call.tokens,
            tag=call.tag,
            opened_at=now,
            timeout=call.timeout,
            inputs=call.inputs,
        )
        attached.transfers[call.handle] = send.id
        self.holdings[send.id] = _Outgoing(
            attached, call.handle, sum(map(len, tables)), call.control_entry, stream
        )
        self.table.open(send, now)

    def extend(self, id: int, tables: list[list[int]]) -> None:
        if held := self.holdings.get(id):
            held.blocks += sum(map(len, tables))
            if held.blocks > limits.TABLE_BLOCKS_MAX * len(tables):
                raise ProtocolError(f"a block table holds at most {limits.TABLE_BLOCKS_MAX} blocks")
            held.stream.extend(tables)

    def restart(self, id: int, generation: int) -> None:
        if held := self.holdings.get(id):
            held.stream.close()
            tables: list[list[int]] = [[] for _ in held.attached.rank_desc.layout.groups]
            held.stream = _native.Outbound(
                held.attached.native, _SEND, held.control_entry, generation, tables, 0
            )
            held.blocks = 0
            for leg in held.legs.values():
                leg.stream = None
            self.table.restart(self.table.sends[id])

    def cancel(self, id: int, failure: Failure) -> None:
        if send := self.table.sends.get(id):
            self.table.cancel(send, failure, time.monotonic())

    def withdraw(self, id: int) -> None:
        if send := self.table.sends.get(id):
            self.table.withdraw(send, time.monotonic())

    def detach(self, attached: AttachedRank, failure: Failure) -> None:
        self.table.detach(attached.rank_desc, failure, time.monotonic())
        for outlet in self.outlets.values():
            outlet.unshare(attached)

    # From a receiving daemon.

    def accepted(self, id: int, link: int, transfer: int, number: int) -> None:
        held = self.holdings.get(id)
        leg = held.legs.get((link, transfer)) if held else None
        if leg is not None and leg.number is None:
            leg.number = number
            self._start(self.table.sends[id], leg)

    def rewind(self, link: int, missing: messages.Missing) -> None:
        for send in self.table.serving(link, missing.transfer):
            leg = self.holdings[send.id].legs.get((link, missing.transfer))
            if leg is not None and leg.stream is not None and leg.number == missing.stream:
                leg.stream.rewind(missing.attempt, missing.gaps)

    # The table's effects.

    def stream(self, send: Send, pull: Pull) -> None:
        held, outlet = self.holdings[send.id], self.outlets[pull.link]
        leg = held.legs.get((pull.link, pull.transfer))
        if leg is None:
            part = part_between(send.rank_desc, pull.rank_desc)
            assert part is not None
            plain = is_plain(send.rank_desc, pull.rank_desc, part)
            if lack := _beyond_its_version(held.attached, outlet, plain):
                daemon = f"the receiving daemon speaks protocol {outlet.version}"
                failure = Failure(Reason.MISMATCH, f"{daemon}, which cannot take {lack}")
                asyncio.get_running_loop().call_soon(self.cancel, send.id, failure)
                return
            leg = held.legs[pull.link, pull.transfer] = _Leg(
                pull, part, pull.transfer if plain else None
            )
            if not plain:
                outlet.tell(messages.Offer(pull.transfer, send.id, pack_rank_desc(send.rank_desc)))
        self._start(send, leg)

    def _start(self, send: Send, leg: _Leg) -> None:
        held, pull = self.holdings[send.id], leg.pull
        if leg.number is None:
            return
        first = leg is next(iter(held.legs.values()))
        leg.stream = held.stream if first else held.stream.branch()
        plan = plan_part(
            send.rank_desc, pull.rank_desc, leg.part, pull.have, pull.tokens, send.tokens
        )
        self.outlets[pull.link].stream(held.attached, leg.stream, leg.number, _native.Plan(*plan))

    def progress(self, send: Send, pull: Pull | None) -> Progress:
        held = self.holdings[send.id]
        leg = held.legs.get((pull.link, pull.transfer)) if pull else None
        if leg is None or leg.stream is None:
            return Progress(ready=False, at=held.stream.written_at())
        return Progress(*leg.stream.progress(), leg.stream.drained())

    def end(self, send: Send, failure: Failure | None) -> None:
        held = self.holdings.pop(send.id)
        held.stream.close()
        if failure is None:
            self._node.metrics.exposed.observe(time.monotonic() - held.stream.written_at())
        held.release(self._node, "send", send, failure)

    def refuse(self, pull: Pull, failure: Failure) -> None:
        self.outlets[pull.link].tell(messages.Fail(pull.transfer, failure))
        # One that was turned away at once has no rendezvous. Otherwise a send's end tells of it.
        if not (hasattr(pull, "rendezvous") and pull.rendezvous.senders.members):
            self._node.outcomes.note("fetch", pull.rank_desc.model, failure)

    def report_unsent(self, pull: Pull) -> None:
        self.outlets[pull.link].tell(messages.Unsent(pull.transfer))

    def distrust(self, link: int, failure: Failure) -> None:
        asyncio.get_running_loop().call_soon(self.outlets[link].break_off, failure)

    def soon(self, work: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(work)


def _beyond_its_version(attached: AttachedRank, outlet: Outlet, plain: bool) -> str | None:
    if outlet.version == 1 and not plain:
        return "KV from another tp_size, stage, block_size or order: upgrade it"
    if outlet.version == 1 and attached.staged and outlet.transport == "shm":
        return "a registered cache's KV on one host: upgrade it, or set transport: tcp"
    if outlet.version == 2 and not plain and not is_basic(attached.rank_desc.layout):
        return "a part of this cache shape: upgrade it"
    return None
