"""Carries out the send table's decisions on native streams."""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from kvxferd import _native
from kvxferd._core import limits, messages
from kvxferd._core.errors import Failure
from kvxferd._core.lifecycle import Progress
from kvxferd._core.meetings import Send, Want
from kvxferd._core.plan import plan
from kvxferd._core.send_table import SendTable
from kvxferd._daemon.node import Node
from kvxferd._daemon.resident import Holding, Resident

_SEND = _native.Traffic.SEND


class Outlet(Protocol):
    """The link to one receiving daemon."""

    def stream(
        self, resident: Resident, stream: _native.Outbound, transfer: int, plan: _native.Plan
    ) -> Failure | None:
        """Returns why not, if this link cannot carry the stream."""

    def tell(self, message: messages.Message) -> None: ...

    def unshare(self, resident: Resident) -> None: ...

    def break_off(self, failure: Failure) -> None: ...


@dataclass(eq=False)
class _Outgoing(Holding):
    cell: int
    stream: _native.Outbound  # of the current attempt


class Sends:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.table = SendTable(self, node.patience)
        self.outlets: dict[int, Outlet] = {}
        self.holdings: dict[int, _Outgoing] = {}

    # From an engine. A message about a send that has ended meanwhile means nothing.

    def open(self, resident: Resident, call: messages.Send, held: bool) -> None:
        """Nothing of a `held` stream is read until the caller releases it."""
        node, now = self._node, time.monotonic()
        stream = _native.Outbound(
            resident.native, _SEND, call.cell, call.handle, call.blocks, call.written
        )
        if held:
            stream.hold()
        send = Send(
            id=next(node.ids),
            party=resident.party,
            request=call.request,
            tokens=call.tokens,
            tag=call.tag,
            opened_at=now,
            timeout=call.timeout,
        )
        resident.transfers[call.handle] = send.id
        self.holdings[send.id] = _Outgoing(
            resident, call.handle, len(call.blocks), call.cell, stream
        )
        self.table.open(send, now)

    def extend(self, id: int, blocks: list[int]) -> None:
        if held := self.holdings.get(id):
            if held.blocks + len(blocks) > limits.TABLE_BLOCKS_MAX:
                raise messages.ProtocolError("a block table grew past its limit")
            held.stream.extend(blocks)
            held.blocks += len(blocks)

    def restart(self, id: int, ticket: int) -> None:
        if held := self.holdings.get(id):
            held.stream.close()
            held.stream = _native.Outbound(held.resident.native, _SEND, held.cell, ticket, [], 0)
            held.blocks = 0
            self.table.restart(self.table.sends[id])

    def cancel(self, id: int, failure: Failure) -> None:
        if send := self.table.sends.get(id):
            self.table.cancel(send, failure, time.monotonic())

    def detach(self, resident: Resident, failure: Failure) -> None:
        self.table.detach(resident.party, failure, time.monotonic())
        for outlet in self.outlets.values():
            outlet.unshare(resident)

    # The table's effects.

    def stream(self, send: Send, want: Want) -> None:
        held, party = self.holdings[send.id], send.party
        native_plan = _native.Plan(*plan(party.layout, party.rank, want.have, want.tokens))
        outlet = self.outlets[want.link]
        if failure := outlet.stream(held.resident, held.stream, want.transfer, native_plan):
            asyncio.get_running_loop().call_soon(self.cancel, send.id, failure)

    def progress(self, send: Send) -> Progress:
        return Progress(*self.holdings[send.id].stream.progress())

    def end(self, send: Send, failure: Failure | None) -> None:
        held = self.holdings.pop(send.id)
        held.stream.close()
        if failure is None:
            self._node.metrics.exposed.observe(time.monotonic() - held.stream.written_at())
        held.release(self._node, "send", send, failure)

    def refuse(self, want: Want, failure: Failure) -> None:
        self.outlets[want.link].tell(messages.Fail(want.transfer, failure))

    def distrust(self, link: int, failure: Failure) -> None:
        asyncio.get_running_loop().call_soon(self.outlets[link].break_off, failure)
