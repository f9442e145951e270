"""What an open transfer waits for, in the words of docs/diagnosis.md."""

import os
import time
from collections.abc import Mapping

from kvxferd._core.protocol import overview
from kvxferd._core.transfer.rendezvous import all_present
from kvxferd._daemon.config.keys import GateConfig
from kvxferd._daemon.peers.link import PeerLink
from kvxferd._daemon.prefix.loads import Load
from kvxferd._daemon.prefix.saves import Save
from kvxferd._daemon.ranks.attached_rank import Transfer
from kvxferd._daemon.transfers.receives import Incoming
from kvxferd._daemon.transfers.sends import Outgoing

# Of a send that serves several ranks, the stream that is furthest from its end counts.
_STAGES = ("link", "staging", "gate", "earlier_work", "engine", "acknowledgement")

_Wait = tuple[str, int | None]  # the word, and the layer among the rank's own


def may_see(uid: int, transfer: Transfer) -> bool:
    """A request's id is all it takes to fetch its KV, so not every user may learn it."""
    return uid in (0, os.geteuid(), transfer.attached.uid)


def describe(
    transfer: Transfer, uid: int, links: Mapping[int, PeerLink], gate: GateConfig
) -> overview.OpenTransfer:
    record, desc = transfer.record, transfer.record.rank_desc
    link_ids: list[int] = []
    if isinstance(transfer, Outgoing):
        link_ids = [pull.link for pull in transfer.record.rendezvous.receivers.members.values()]
        word, layer = _of_send(transfer)
    elif isinstance(transfer, Incoming):
        link_ids = transfer.record.links
        word, layer = _of_receive(transfer, links)
    elif isinstance(transfer, Save):
        word, layer = transfer.stream.obstacle() if transfer.stream else ("pool", None)
        if word in ("link", "acknowledgement"):
            word, layer = "pool", None
    else:
        assert isinstance(transfer, Load)
        word, layer = _of_load(transfer, gate)
    peers = [links[id].peer for id in dict.fromkeys(link_ids) if id in links]
    return overview.OpenTransfer(
        direction=transfer.direction,
        request=record.request if record.request and may_see(uid, transfer) else None,
        model=desc.model,
        name=desc.name,
        rank=desc.rank,
        tokens=record.tokens,
        blocks=transfer.blocks,
        age_seconds=round(time.monotonic() - record.opened_at, 3),
        waits_for=word,
        layer=None if layer is None else desc.first_layer + layer,
        peers=peers[: overview.PEERS_PER_TRANSFER_MAX],
    )


def _of_send(out: Outgoing) -> _Wait:
    branches = (branch for branch in out.branches.values() if not branch.pull.acknowledged)
    if waits := [b.stream.obstacle() if b.stream else ("link", None) for b in branches]:
        return min(waits, key=lambda wait: _STAGES.index(wait[0]))
    return "other_ranks" if all_present(out.record.rendezvous.receivers) else "receiver", None


def _of_receive(into: Incoming, links: Mapping[int, PeerLink]) -> _Wait:
    if not into.record.asked:
        return "earlier_work", None
    if any(id in links and not links[id].transport for id in into.record.links):
        return "connection", None
    staging, layer = into.stream.obstacle() if into.stream else (False, None)
    return "staging" if staging else "sender", layer


def _of_load(load: Load, gate: GateConfig) -> _Wait:
    staging, layer = load.stream.obstacle() if load.stream else (False, None)
    if staging or layer is None:
        return "staging" if staging else "pool", layer
    if layer == 0 and load.attached.deferred:
        return "earlier_work", None
    if layer >= load.layers_present:
        return load.slowest_tier, layer
    return "gate" if gate.loads and load.attached.thread.statistics().in_step else "pool", layer
