"""The ranks, links and pool as an operator's commands list them."""

import os
import resource
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from kvxferd._core.prefix.index import PrefixIndex
from kvxferd._core.protocol import overview
from kvxferd._core.protocol.framing import pack_rank_desc
from kvxferd._daemon.peers.link import PeerLink
from kvxferd._daemon.peers.receiving_link import ReceivingLink
from kvxferd._daemon.ranks.attached_rank import AttachedRank

if TYPE_CHECKING:
    from kvxferd._daemon.ranks.attachments import Attachment

_MODELS_MAX = 20


def ranks(attachments: Iterable["Attachment"]) -> list[overview.RankStatus]:
    found = [
        overview.RankStatus(
            model=hello.model,
            name=hello.name,
            rank=hello.rank,
            cache=("registered" if a.calls.attached.staged else "mapped") if a.calls else None,
            signals=hello.signals if a.source else None,
            queue_key=a.source.key if a.source else None,
            in_doubt=bool(a.source) and hello.signals == "external" and a.steps.in_doubt(),
            former_model=a.calls.attached.rank_desc.former_model if a.calls else None,
        )
        for a in attachments
        if (hello := a.hello)
    ]
    return sorted(found, key=_order)


def _order(attached: overview.RankStatus) -> tuple[object, ...]:
    rank = attached.rank
    return attached.model, attached.name, (rank.dp, rank.pp, rank.tp) if rank else ()


def models(attached_ranks: Iterable[AttachedRank]) -> list[str]:
    return sorted({attached.rank_desc.model for attached in attached_ranks})[:_MODELS_MAX]


def rank_descs(attached_ranks: Iterable[AttachedRank]) -> list[msgspec.Raw]:
    """One rank of each engine, which is enough to tell what it can pair with."""
    engines = {attached.rank_desc.engine[:2]: attached.rank_desc for attached in attached_ranks}
    found, room = [], overview.RANK_DESCS_BYTES_MAX
    for rank_desc in list(engines.values())[: overview.RANK_DESCS_MAX]:
        if (room := room - len(packed := pack_rank_desc(rank_desc))) < 0:
            break
        found.append(packed)
    return found


def peers(links: Iterable[PeerLink]) -> list[overview.Peer]:
    return [
        overview.Peer(
            link.peer, "receive" if isinstance(link, ReceivingLink) else "send", link.transport
        )
        for link in links
    ]


def descriptors() -> overview.Descriptors:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        return overview.Descriptors(len(os.listdir("/proc/self/fd")) - 1, limit)
    except OSError:  # listing them takes one
        return overview.Descriptors(limit, limit)


def pool(index: PrefixIndex) -> overview.PoolUse:
    return overview.PoolUse(index.size, index.used_bytes, len(index))
