"""Opens a rank's receives in the receive table, and carries out its decisions on native streams.
It keeps one link to each source."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.address import Address
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.planner import Part, template_between, whole_template
from kvxferd._core.protocol import client, peer
from kvxferd._core.protocol.framing import Message, ProtocolError, pack_rank_desc
from kvxferd._core.sources import SourceRule, is_allowed
from kvxferd._core.transfer.lifecycle import Progress, Timeouts
from kvxferd._core.transfer.receive_table import Receive, ReceiveTable
from kvxferd._daemon.peers.receiving_link import ReceivingLink
from kvxferd._daemon.ranks.attached_rank import AttachedRank, Transfer
from kvxferd._daemon.transfers.outcomes import Outcomes
from kvxferd._daemon.transfers.plans import part_plan, whole_plan

# Opens a link to a source. The link calls the last argument when it has ended.
Dial = Callable[[ReceiveTable, Address, Callable[[ReceivingLink], None]], ReceivingLink]


class Incoming(Transfer):
    direction = "receive"

    record: Receive
    stream: _native.Inbound | None  # None if nothing is to be fetched


class Receives:
    def __init__(
        self, ids: Iterator[int], timeouts: Timeouts, outcomes: Outcomes, dial: Dial
    ) -> None:
        self.table = ReceiveTable(self, timeouts)
        self.transfers: dict[int, Incoming] = {}  # by id
        self.links: dict[int, ReceivingLink] = {}
        self._rules: Sequence[SourceRule] = ()
        self._ids, self._outcomes, self._dial = ids, outcomes, dial
        self._by_source: dict[str, ReceivingLink] = {}
        self._admitted: dict[str, ReceivingLink] = {}  # those of them that the rules have let in

    def allow(self, rules: Sequence[SourceRule]) -> None:
        self._rules = rules
        self._admitted.clear()

    def open(self, attached: AttachedRank, call: client.Receive) -> None:
        if call.have > call.tokens:
            raise ProtocolError("a receive has more tokens than it asks for")
        id, stream, tables = next(self._ids), None, [call.blocks, *call.more_blocks]
        desc, entry = attached.rank_desc, call.control_entry
        whole = whole_plan(whole_template(desc), call.have, call.tokens)
        if whole is not None:
            stream = _native.Inbound(attached.native, id, entry, call.handle, tables, whole)
        links, refusal = self._links_to(call.sources)
        receive = Receive(
            id=id,
            rank_desc=desc,
            request=call.request,
            tokens=call.tokens,
            tag=call.tag,
            opened_at=time.monotonic(),
            timeout=call.timeout,
            inputs=call.inputs,
            sender_timeout=call.sender_timeout,
            wants_payload=call.wants_payload,
            have=call.tokens if stream is None else call.have,
            links=[link.id for link in links],
        )
        cancel, blocks = partial(self.table.settle, id), sum(map(len, tables))
        into = Incoming(receive, attached, call.handle, blocks, cancel, stream)
        attached.transfers[call.handle] = self.transfers[id] = into
        if stream is not None:
            for link in links:
                link.listen(id, stream)
        self.table.open(receive)
        attached.after(call.after, partial(self.table.ask, id))
        if refusal:
            cancel(refusal)

    def detach(self, attached: AttachedRank, failure: Failure) -> None:
        for transfer in list(attached.transfers.values()):
            if isinstance(transfer, Incoming):
                transfer.cancel(failure)
        for link in list(self.links.values()):
            link.release(attached)
            if attached.rank_desc.shard_count > 1:
                link.tell(peer.Detached(pack_rank_desc(attached.rank_desc), failure))

    def _links_to(self, sources: list[str]) -> tuple[list[ReceivingLink], Failure | None]:
        """No links, if it refuses one of the sources."""
        if len(sources) == 1 and (link := self._admitted.get(sources[0])):
            return [link], None
        different = dict.fromkeys(sources).keys()
        if refusal := self._refusal_of(different):
            return [], refusal
        return [self._link_to(source) for source in different], None

    def _refusal_of(self, sources: Set[str]) -> Failure | None:
        for source in sources:
            if source not in self._admitted and not is_allowed(source, self._rules):
                return Failure(Reason.UNREACHABLE, f"allowed_sources does not list {source}")
        unlinked = [source for source in sources if source not in self._by_source]
        if len(self.links) + len(unlinked) > limits.PEERS_MAX:
            return Failure(Reason.OVERLOADED, f"a daemon may fetch from {limits.PEERS_MAX} sources")
        return None

    def _link_to(self, source: str) -> ReceivingLink:
        if source not in self._by_source:
            address, forget = Address.parse_dialable(source), partial(self._forget, source)
            link = self._dial(self.table, address, forget)
            self._by_source[source] = self.links[link.id] = link
        link = self._admitted[source] = self._by_source[source]
        return link

    def _forget(self, source: str, link: ReceivingLink) -> None:
        del self.links[link.id], self._by_source[source]
        self._admitted.pop(source, None)

    # The table's effects.

    def tell(self, link: int, message: Message) -> None:
        if link in self.links:  # a lost link's receives end over several turns
            self.links[link].tell(message)

    def progress(self, receive: Receive) -> Progress:
        stream = self.transfers[receive.id].stream
        return Progress(*stream.progress()) if stream else Progress(False, receive.opened_at)

    def expect(self, receive: Receive, link: int, sender: RankDescriptor, part: Part) -> int | None:
        stream, id = self.transfers[receive.id].stream, next(self._ids)
        if stream is None:
            raise ProtocolError("a rank was offered KV, and had asked only for the payload")
        template = template_between(receive.rank_desc, sender, part)
        plan = part_plan(template, receive.have, receive.tokens)
        return id if self.links[link].expect(stream, id, plan) else None

    def fence(self, receive: Receive) -> bool:
        stream = self.transfers[receive.id].stream
        return stream is None or stream.close()

    def end(self, receive: Receive, failure: Failure | None) -> None:
        into = self.transfers.pop(receive.id)
        into.release(failure, None if failure else receive.payload)
        self._outcomes.count(into, failure)

    def soon(self, work: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(work)
