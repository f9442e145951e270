"""Carries out the receive table's decisions on native streams, and keeps the links to sources."""

import asyncio
import time
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.planning.parts import Part
from kvxferd._core.planning.plan import plan, plan_part
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import Message, ProtocolError, pack_rank_desc
from kvxferd._core.protocol.peer import Detached
from kvxferd._core.sources import is_allowed
from kvxferd._core.transfer.lifecycle import Progress
from kvxferd._core.transfer.receive_table import Receive, ReceiveTable
from kvxferd._daemon.node import Node
from kvxferd._daemon.peers.receiving_link import ReceivingLink
from kvxferd._daemon.ranks.attached_rank import AttachedRank, Holding


@dataclass(eq=False)
class _Incoming(Holding):
    stream: _native.Inbound | None  # None if nothing is to be fetched


class Receives:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.table = ReceiveTable(self, node.timeouts)
        self.links: dict[int, ReceivingLink] = {}
        self.holdings: dict[int, _Incoming] = {}
        self._by_source: dict[str, ReceivingLink] = {}

    def open(self, attached: AttachedRank, call: messages.Receive) -> None:
        rank_desc, id = attached.rank_desc, next(self._node.ids)
        if call.have > call.tokens:
            raise ProtocolError("a receive has more tokens than it asks for")
        stream, tables = None, [call.blocks, *call.more_blocks]
        if call.have < call.tokens:
            native_plan = _native.Plan(*plan(rank_desc, call.have, call.tokens))
            stream = _native.Inbound(
                attached.native, id, call.control_entry, call.handle, tables, native_plan
            )
        sources = dict.fromkeys(call.sources).keys()
        refusal = self._refusal_of(sources)
        links = [] if refusal else [self._link_to(source) for source in sources]
        receive = Receive(
            id=id,
            rank_desc=rank_desc,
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
        attached.transfers[call.handle] = id
        self.holdings[id] = _Incoming(attached, call.handle, sum(map(len, tables)), stream)
        if stream is not None:
            for link in links:
                link.listen(id, stream)
        self.table.open(receive)
        attached.after(call.after, partial(self.table.ask, id))
        if refusal:
            self.table.settle(id, refusal)

    def detach(self, attached: AttachedRank, failure: Failure) -> None:
        for id in list(attached.transfers.values()):
            self.table.settle(id, failure)
        if attached.rank_desc.shard_count > 1:
            for link in self.links.values():
                link.tell(Detached(pack_rank_desc(attached.rank_desc), failure))

    def _refusal_of(self, sources: Set[str]) -> Failure | None:
        for source in sources:  # linked ones too, since a reload may have changed the rules
            if not is_allowed(source, self._node.config.allowed_sources):
                return Failure(Reason.UNREACHABLE, f"allowed_sources does not list {source}")
        if len(self.links) + len(sources - self._by_source.keys()) > limits.PEERS_MAX:
            return Failure(Reason.OVERLOADED, f"a daemon may fetch from {limits.PEERS_MAX} sources")
        return None

    def _link_to(self, source: str) -> ReceivingLink:
        if source not in self._by_source:
            address, forget = Address.parse_dialable(source), partial(self._forget, source)
            link = ReceivingLink(self._node, self.table, address, forget)
            self._by_source[source] = self.links[link.id] = link
        return self._by_source[source]

    def _forget(self, source: str, link: ReceivingLink) -> None:
        del self.links[link.id], self._by_source[source]

    # The table's effects.

    def tell(self, link: int, message: Message) -> None:
        if link in self.links:  # a lost link's receives end over several turns
            self.links[link].tell(message)

    def progress(self, receive: Receive) -> Progress:
        stream = self.holdings[receive.id].stream
        assert stream is not None
        return Progress(*stream.progress())

    def expect(self, receive: Receive, link: int, sender: RankDescriptor, part: Part) -> int | None:
        stream, id = self.holdings[receive.id].stream, next(self._node.ids)
        assert stream is not None
        its_plan = plan_part(receive.rank_desc, sender, part, receive.have, receive.tokens)
        return id if self.links[link].expect(stream, id, _native.Plan(*its_plan)) else None

    def fence(self, receive: Receive) -> bool:
        stream = self.holdings[receive.id].stream
        assert stream is not None
        return stream.close()

    def end(self, receive: Receive, failure: Failure | None) -> None:
        self.holdings.pop(receive.id).release(self._node, "receive", receive, failure)

    def soon(self, work: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(work)
