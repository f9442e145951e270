"""What each open transfer waits for, in the words of docs/diagnosis.md."""

import heapq
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvxferd import _native
from kvxferd._core.protocol import overview
from kvxferd._core.transfer.lifecycle import Life
from kvxferd._core.transfer.receive_table import Receive
from kvxferd._core.transfer.rendezvous import Send, all_present
from kvxferd._daemon.peers.link import PeerLink
from kvxferd._daemon.prefix.pool import Job, PrefixPool
from kvxferd._daemon.ranks.attached_rank import Holding
from kvxferd._daemon.transfers.receives import Receives
from kvxferd._daemon.transfers.sends import Sends

# Of a send that serves several ranks, the stream that is furthest from its end counts.
_ORDER = ("link", "staging", "gate", "earlier_work", "engine", "acknowledgement")


class _Wait(NamedTuple):
    word: str
    layer: int | None = None  # among the rank's own


def may_see(uid: int, held: Holding) -> bool:
    """A request's id is all it takes to fetch its KV, so not every user may learn it."""
    return uid in (0, os.geteuid(), held.attached.uid)


class Waits:
    def __init__(
        self,
        sends: Sends,
        receives: Receives,
        pool: PrefixPool,
        links: Mapping[int, PeerLink],
        loads_are_gated: bool,
    ) -> None:
        self._sends, self._receives, self._pool, self._links = sends, receives, pool, links
        self._loads_are_gated = loads_are_gated

    def __len__(self) -> int:
        return len(self._sends.holdings) + len(self._receives.holdings) + len(self._pool.jobs)

    def oldest_first(self) -> Iterator[Life]:
        """Those that are open now. Each table is in the order of opening."""
        return heapq.merge(
            list(self._sends.table.sends.values()),
            list(self._receives.table.receives.values()),
            (job.life for job in list(self._pool.jobs.values())),
            key=lambda life: life.opened_at,
        )

    def holding(self, life: Life) -> Holding | None:
        """None once it has ended."""
        id = life.id
        held = self._sends.holdings.get(id) or self._receives.holdings.get(id)
        return held or self._pool.jobs.get(id)

    def oldest(self, uid: int) -> list[overview.OpenTransfer]:
        """As that user may see them."""
        chosen = itertools.islice(self.oldest_first(), overview.TRANSFERS_MAX)
        return [self.describe(life, uid) for life in chosen]

    def describe(self, life: Life, uid: int) -> overview.OpenTransfer:
        held: Holding
        if isinstance(life, Send):
            direction, held, wait = "send", self._sends.holdings[life.id], self._of_send(life)
            links = [pull.link for pull in life.rendezvous.receivers.members.values()]
        elif isinstance(life, Receive):
            direction, held = "receive", self._receives.holdings[life.id]
            wait, links = self._of_receive(life), life.links
        else:
            held = job = self._pool.jobs[life.id]
            direction, wait, links = job.direction, self._of_job(job), []
        peers = [self._links[id].peer for id in dict.fromkeys(links) if id in self._links]
        return overview.OpenTransfer(
            direction=direction,
            request=life.request if life.request and may_see(uid, held) else None,
            model=life.rank_desc.model,
            name=life.rank_desc.name,
            rank=life.rank_desc.rank,
            tokens=life.tokens,
            blocks=held.blocks,
            age_seconds=round(time.monotonic() - life.opened_at, 3),
            waits_for=wait.word,
            layer=None if wait.layer is None else life.rank_desc.first_layer + wait.layer,
            peers=peers[: overview.PEERS_PER_TRANSFER_MAX],
        )

    def _of_send(self, send: Send) -> _Wait:
        legs = self._sends.holdings[send.id].legs.values()
        waits = [
            _Wait(*leg.stream.obstacle()) if leg.stream else _Wait("link")
            for leg in legs
            if not leg.pull.acknowledged
        ]
        if waits:
            return min(waits, key=lambda wait: _ORDER.index(wait.word))
        return _Wait("other_ranks" if all_present(send.rendezvous.receivers) else "receiver")

    def _of_receive(self, receive: Receive) -> _Wait:
        stream = self._receives.holdings[receive.id].stream
        if stream is None or not receive.asked:
            return _Wait("earlier_work")
        if any(id in self._links and not self._links[id].transport for id in receive.links):
            return _Wait("connection")
        staging, layer = stream.obstacle()
        return _Wait("staging" if staging else "sender", layer)

    def _of_job(self, job: Job) -> _Wait:
        if isinstance(job.stream, _native.Outbound):
            wait = _Wait(*job.stream.obstacle())
            return _Wait("pool") if wait.word in ("link", "acknowledgement") else wait
        staging, layer = job.stream.obstacle() if job.stream else (False, None)
        if staging or layer is None:
            return _Wait("staging" if staging else "pool", layer)
        if layer == 0 and job.attached.deferred_count:
            return _Wait("earlier_work")
        if layer >= job.layers_present:
            return _Wait("store", layer)
        gated = self._loads_are_gated and job.attached.scheduler.standing().in_step
        return _Wait("gate" if gated else "pool", layer)
