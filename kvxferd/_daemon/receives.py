"""Carries out the receive table's decisions on native streams, and keeps the links to sources."""

import time
from collections.abc import Set
from dataclasses import dataclass
from functools import partial

from kvxferd import _native
from kvxferd._core import limits, messages
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.lifecycle import Progress
from kvxferd._core.parts import Part
from kvxferd._core.party import Party
from kvxferd._core.plan import plan, plan_part
from kvxferd._core.receive_table import Receive, ReceiveTable
from kvxferd._core.sources import is_allowed
from kvxferd._daemon.node import Node
from kvxferd._daemon.resident import Holding, Resident
from kvxferd._daemon.source_link import SourceLink


@dataclass(eq=False)
class _Incoming(Holding):
    stream: _native.Inbound | None  # None if nothing is to be fetched


class Receives:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.table = ReceiveTable(self, node.patience)
        self.links: dict[int, SourceLink] = {}
        self.holdings: dict[int, _Incoming] = {}
        self._by_source: dict[str, SourceLink] = {}

    def open(self, resident: Resident, call: messages.Receive) -> None:
        party, id = resident.party, next(self._node.ids)
        if call.have > call.tokens:
            raise messages.ProtocolError("a receive has more tokens than it asks for")
        stream, tables = None, [call.blocks, *call.more_blocks]
        if call.have < call.tokens:
            native_plan = _native.Plan(*plan(party, call.have, call.tokens))
            stream = _native.Inbound(
                resident.native, id, call.cell, call.handle, tables, native_plan
            )
        sources = dict.fromkeys(call.sources).keys()
        refusal = self._refusal_of(sources)
        links = [] if refusal else [self._link_to(source) for source in sources]
        receive = Receive(
            id=id,
            party=party,
            request=call.request,
            tokens=call.tokens,
            tag=call.tag,
            opened_at=time.monotonic(),
            timeout=call.timeout,
            inputs=call.inputs,
            sender_timeout=call.sender_timeout,
            have=call.have,
            links=[link.id for link in links],
        )
        resident.transfers[call.handle] = id
        self.holdings[id] = _Incoming(resident, call.handle, sum(map(len, tables)), stream)
        if stream is not None:
            for link in links:
                link.listen(id, stream)
        self.table.open(receive)
        resident.after(call.after, partial(self.table.ask, id))
        if refusal:
            self.table.settle(id, refusal)

    def detach(self, resident: Resident, failure: Failure) -> None:
        for id in list(resident.transfers.values()):
            self.table.settle(id, failure)
        if resident.party.shard_count > 1:
            for link in self.links.values():
                link.tell(messages.Detached(messages.pack_party(resident.party), failure))

    def _refusal_of(self, sources: Set[str]) -> Failure | None:
        for source in sources:  # linked ones too, since a reload may have changed the rules
            if not is_allowed(source, self._node.config.allowed_sources):
                return Failure(Reason.UNREACHABLE, f"allowed_sources does not list {source}")
        if len(self.links) + len(sources - self._by_source.keys()) > limits.PEERS_MAX:
            return Failure(Reason.OVERLOADED, f"a daemon may fetch from {limits.PEERS_MAX} sources")
        return None

    def _link_to(self, source: str) -> SourceLink:
        if source not in self._by_source:
            address, forget = Address.parse_dialable(source), partial(self._forget, source)
            link = SourceLink(self._node, self.table, address, forget)
            self._by_source[source] = self.links[link.id] = link
        return self._by_source[source]

    def _forget(self, source: str, link: SourceLink) -> None:
        del self.links[link.id], self._by_source[source]

    # The table's effects.

    def tell(self, link: int, message: messages.Message) -> None:
        self.links[link].tell(message)

    def progress(self, receive: Receive) -> Progress:
        stream = self.holdings[receive.id].stream
        assert stream is not None
        return Progress(*stream.progress())

    def expect(self, receive: Receive, link: int, sender: Party, part: Part) -> int | None:
        stream, id = self.holdings[receive.id].stream, next(self._node.ids)
        assert stream is not None
        its_plan = plan_part(receive.party, sender, part, receive.have, receive.tokens)
        return id if self.links[link].expect(stream, id, _native.Plan(*its_plan)) else None

    def fence(self, receive: Receive) -> bool:
        stream = self.holdings[receive.id].stream
        assert stream is not None
        return stream.close()

    def end(self, receive: Receive, failure: Failure | None) -> None:
        self.holdings.pop(receive.id).release(self._node, "receive", receive, failure)
