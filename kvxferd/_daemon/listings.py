"""The ranks, links and pool as `kvxferd status` lists them."""

from collections.abc import Iterable

from kvxferd._core import overview
from kvxferd._core.prefix_index import PrefixIndex
from kvxferd._daemon.attachments import Attachment
from kvxferd._daemon.peer_link import PeerLink
from kvxferd._daemon.source_link import SourceLink


def ranks(attachments: Iterable[Attachment]) -> list[overview.AttachedRank]:
    found = [
        overview.AttachedRank(
            model=hello.model,
            name=hello.name,
            rank=hello.rank,
            cache=("registered" if a.calls.resident.staged else "mapped") if a.calls else None,
            signals=hello.signals if a.source else None,
            queue_key=a.source.key if a.source else None,
            in_doubt=bool(a.source) and hello.signals == "external" and a.steps.in_doubt(),
        )
        for a in attachments
        if (hello := a.hello)
    ]
    return sorted(found, key=_order)


def _order(attached: overview.AttachedRank) -> tuple[object, ...]:
    rank = attached.rank
    return attached.model, attached.name, (rank.dp, rank.pp, rank.tp) if rank else ()


def peers(links: Iterable[PeerLink]) -> list[overview.Peer]:
    return [
        overview.Peer(
            link.peer, "receive" if isinstance(link, SourceLink) else "send", link.transport
        )
        for link in links
    ]


def pool(index: PrefixIndex) -> overview.PoolUse:
    return overview.PoolUse(index.size, index.used_bytes, len(index))
