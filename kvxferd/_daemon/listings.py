"""The ranks, links and pool as an operator's commands list them."""

import os
import resource
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from kvxferd._core import messages, overview
from kvxferd._core.prefix_index import PrefixIndex
from kvxferd._daemon.peer_link import PeerLink
from kvxferd._daemon.resident import Resident
from kvxferd._daemon.source_link import SourceLink

if TYPE_CHECKING:
    from kvxferd._daemon.attachments import Attachment

_MODELS_MAX = 20


def ranks(attachments: Iterable["Attachment"]) -> list[overview.AttachedRank]:
    found = [
        overview.AttachedRank(
            model=hello.model,
            name=hello.name,
            rank=hello.rank,
            cache=("registered" if a.calls.resident.staged else "mapped") if a.calls else None,
            signals=hello.signals if a.source else None,
            queue_key=a.source.key if a.source else None,
            in_doubt=bool(a.source) and hello.signals == "external" and a.steps.in_doubt(),
            former_model=a.calls.resident.party.former_model if a.calls else None,
        )
        for a in attachments
        if (hello := a.hello)
    ]
    return sorted(found, key=_order)


def _order(attached: overview.AttachedRank) -> tuple[object, ...]:
    rank = attached.rank
    return attached.model, attached.name, (rank.dp, rank.pp, rank.tp) if rank else ()


def models(residents: Iterable[Resident]) -> list[str]:
    return sorted({resident.party.model for resident in residents})[:_MODELS_MAX]


def parties(residents: Iterable[Resident]) -> list[msgspec.Raw]:
    """One rank of each engine, which is enough to tell what it can pair with."""
    engines = {resident.party.engine[:2]: resident.party for resident in residents}
    found, room = [], overview.PARTIES_BYTES_MAX
    for party in list(engines.values())[: overview.PARTIES_MAX]:
        if (room := room - len(packed := messages.pack_party(party))) < 0:
            break
        found.append(packed)
    return found


def peers(links: Iterable[PeerLink]) -> list[overview.Peer]:
    return [
        overview.Peer(
            link.peer, "receive" if isinstance(link, SourceLink) else "send", link.transport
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
