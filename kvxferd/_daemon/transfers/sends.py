"""Opens a rank's sends in the send table, and carries out its decisions: plans each send's part,
and starts a native stream for it on the receiver's link."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import field

from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Failure
from kvxferd._core.planner import PlanTemplate, sender_template
from kvxferd._core.protocol import client, pattern, peer
from kvxferd._core.protocol.framing import ProtocolError, pack_rank_desc
from kvxferd._core.transfer.lifecycle import Progress, Record, Timeouts
from kvxferd._core.transfer.rendezvous import PullRecord, SendRecord
from kvxferd._core.transfer.send_table import SendTable
from kvxferd._daemon.peers.sending_link import SendingLink
from kvxferd._daemon.ranks.attached_rank import AttachedRank, Transfer
from kvxferd._daemon.ranks.rank_table import RankTable
from kvxferd._daemon.transfers.outcomes import Outcomes
from kvxferd._daemon.transfers.pattern_rank import PatternRank
from kvxferd._daemon.transfers.plans import part_plan

_SEND = _native.Traffic.SEND


class _Branch(Record):
    """What a send moves to one receiving rank."""

    pull: PullRecord
    template: PlanTemplate
    number: int | None  # what its frames name as their transfer; None while it is only offered
    stream: _native.Outbound | None = None  # of the current attempt, once that has started


class Outgoing(Transfer):
    direction = "send"

    record: SendRecord
    stream: _native.Outbound  # of the current attempt
    branches: dict[tuple[int, int], _Branch] = field(default_factory=dict)  # by link and transfer


class Sends:
    def __init__(
        self, ids: Iterator[int], timeouts: Timeouts, outcomes: Outcomes, ranks: RankTable
    ) -> None:
        self.table = SendTable(self, timeouts)
        self.transfers: dict[int, Outgoing] = {}  # by id
        self.links: dict[int, SendingLink] = {}
        self._ids, self._outcomes = ids, outcomes
        self._pattern = PatternRank(ranks, self)

    # From an engine.

    def attach(self, attached: AttachedRank) -> None:
        self.table.attach(attached.rank_desc)

    def open(self, attached: AttachedRank, call: client.Send, held: bool) -> None:
        """Nothing of a `held` stream is read until the caller releases it."""
        now, tables, entry = time.monotonic(), [call.blocks, *call.more_blocks], call.control_entry
        stream = attached.outbound.open(_SEND, call.handle, entry, tables, call.written, held)
        send = SendRecord(
            id=next(self._ids),
            rank_desc=attached.rank_desc,
            request=call.request,
            tokens=call.tokens,
            tag=call.tag,
            opened_at=now,
            timeout=call.timeout,
            inputs=call.inputs,
        )
        cancel, blocks = partial(self._cancel, send.id), sum(map(len, tables))
        out = Outgoing(send, attached, call.handle, blocks, cancel, stream)
        attached.transfers[call.handle] = self.transfers[send.id] = out
        self.table.open(send, now)

    def extend(self, out: Outgoing, tables: list[list[int]]) -> None:
        out.blocks += sum(map(len, tables))
        if out.blocks > limits.TABLE_BLOCKS_MAX * len(tables):
            raise ProtocolError(f"a block table holds at most {limits.TABLE_BLOCKS_MAX} blocks")
        out.stream.extend(tables)

    def restart(self, out: Outgoing, generation: int) -> None:
        out.stream, out.blocks = out.attached.outbound.restart(out.handle, generation), 0
        for branch in out.branches.values():
            branch.stream = None
        self.table.restart(out.record)

    def withdraw(self, out: Outgoing) -> None:
        self.table.withdraw(out.record, time.monotonic())

    def set_payload(self, out: Outgoing, payload: bytes) -> None:
        self.table.set_payload(out.record, payload, time.monotonic())

    def detach(self, attached: AttachedRank, failure: Failure) -> None:
        self.table.detach(attached.rank_desc, failure, time.monotonic())
        for link in self.links.values():
            link.release(attached)

    def _cancel(self, id: int, failure: Failure) -> None:
        if send := self.table.sends.get(id):
            self.table.cancel(send, failure, time.monotonic())

    # From a receiving daemon. Its other messages go straight to the table.

    def pulled(self, pull: PullRecord) -> None:
        if pull.rank_desc.model == pattern.MODEL and (refusal := self._pattern.offer(pull)):
            self.refuse(pull, refusal)
        else:
            self.table.pull(pull, time.monotonic())

    def accepted(self, id: int, link: int, transfer: int, number: int) -> None:
        out = self.transfers.get(id)
        if out and (branch := out.branches.get((link, transfer))) and branch.number is None:
            branch.number = number
            self._start(out, branch)

    def rewind(self, link: int, missing: peer.Missing) -> None:
        for send in self.table.serving(link, missing.transfer):
            branch = self.transfers[send.id].branches.get((link, missing.transfer))
            if branch and branch.stream is not None and branch.number == missing.stream:
                branch.stream.rewind(missing.attempt, missing.gaps)

    # The table's effects.

    def stream(self, send: SendRecord, pull: PullRecord) -> None:
        out, link, key = self.transfers[send.id], self.links[pull.link], (pull.link, pull.transfer)
        if key not in out.branches:
            template, plain = sender_template(send.rank_desc, pull.rank_desc)
            out.branches[key] = _Branch(pull, template, pull.transfer if plain else None)
            if not plain:
                link.tell(peer.Offer(pull.transfer, send.id, pack_rank_desc(send.rank_desc)))
        self._start(out, out.branches[key])

    def _start(self, out: Outgoing, branch: _Branch) -> None:
        if branch.number is None:
            return
        pull, first = branch.pull, branch is next(iter(out.branches.values()))
        branch.stream = stream = out.stream if first else out.stream.branch()
        plan = part_plan(branch.template, pull.have, pull.tokens, out.record.tokens)
        link = self.links[pull.link]
        link.endpoint.start(link.native, out.attached, pull.rank_desc, stream, branch.number, plan)

    def progress(self, send: SendRecord, pull: PullRecord | None) -> Progress:
        out = self.transfers[send.id]
        branch = out.branches.get((pull.link, pull.transfer)) if pull else None
        if branch is None or branch.stream is None:
            return Progress(ready=False, at=out.stream.written_at())
        return Progress(*branch.stream.progress(), branch.stream.drained())

    def end(self, send: SendRecord, failure: Failure | None) -> None:
        out = self.transfers.pop(send.id)
        out.attached.outbound.close(out.handle, failure is None)
        out.release(failure)
        self._outcomes.count(out, failure)

    def refuse(self, pull: PullRecord, failure: Failure, met_a_send: bool = False) -> None:
        self.links[pull.link].tell(peer.Fail(pull.transfer, failure))
        if not met_a_send:  # or else that send's end is counted
            self._outcomes.add("fetch", pull.rank_desc.model, failure)

    def report_unsent(self, pull: PullRecord) -> None:
        self.links[pull.link].tell(peer.Unsent(pull.transfer))

    def pass_payload(self, pull: PullRecord) -> None:
        if link := self.links.get(pull.link):
            link.pass_payload(pull)

    def distrust(self, link: int, failure: Failure) -> Failure:
        self.soon(partial(self.links[link].break_off, failure))
        return self.links[link].outage() or failure

    def soon(self, work: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(work)
