"""The daemon's answer to `kvxferd status`."""

import itertools
import os
import resource
from importlib.metadata import version

from kvxferd._core.protocol import client, overview
from kvxferd._daemon.clients.connections import ClientConnection
from kvxferd._daemon.daemon import Daemon
from kvxferd._daemon.observe.dp_statistics import dp_ranks
from kvxferd._daemon.observe.waits import describe
from kvxferd._daemon.prefix.pool import PrefixPool

_VERSION = version("kvxferd")  # now: the package may be upgraded under a running daemon


def status(daemon: Daemon, uid: int) -> overview.Overview:
    """As that user may see it."""
    links = daemon.links()
    oldest = list(itertools.islice(daemon.transfers(), overview.TRANSFERS_MAX))
    details = overview.Details(
        version=_VERSION,
        address=daemon.address,
        state=daemon.state,
        reload_problem=daemon.reload_problem,
        ranks=sorted(itertools.starmap(_rank, daemon.clients.attached.items()), key=_order),
        peers=[
            overview.Peer(
                link.peer, "send" if id in daemon.sends.links else "receive", link.transport
            )
            for id, link in links.items()
        ],
        transfers=[describe(transfer, uid, links, daemon.config.gate) for transfer in oldest],
        transfers_omitted=daemon.transfer_count() - len(oldest),
        pool=_pool(daemon.pool),
        failures=daemon.outcomes.failures(),
        descriptors=_descriptors(),
    )
    return overview.Overview(dp_ranks(daemon.ranks), details, daemon.ranks.engines())


def _rank(connection: ClientConnection, hello: client.Attach) -> overview.RankStatus:
    signals, attached = connection.signals, connection.calls and connection.calls.attached
    return overview.RankStatus(
        model=hello.model,
        name=hello.name,
        rank=hello.rank,
        cache=("registered" if attached.staged else "mapped") if attached else None,
        signals=hello.signals if signals else None,
        queue_key=signals.key if signals else None,
        in_doubt=signals is not None and signals.in_doubt(),
        former_model=attached.rank_desc.former_model if attached else None,
        direct=attached.direct.offer.library if attached and attached.direct else None,
        fallbacks=attached.fallbacks if attached else [],
    )


def _pool(pool: PrefixPool) -> overview.PoolUse:
    index, use = pool.host.index, None
    if (disk := pool.disk) is not None:
        sizes = disk.files.capacity, disk.files.used_bytes, disk.files.index.blocks
        waiting = pool.uploads[disk].waiting
        use = overview.DiskUse(disk.path, disk.state, *sizes, waiting, dict(disk.errors))
    memory = index.size, index.used_bytes, index.entries
    return overview.PoolUse(*memory, dict(pool.hits), pool.misses, use)


def _order(listed: overview.RankStatus) -> tuple[object, ...]:
    rank = listed.rank
    return listed.model, listed.name, (rank.dp, rank.pp, rank.tp) if rank else ()


def _descriptors() -> overview.Descriptors:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        return overview.Descriptors(len(os.listdir("/proc/self/fd")) - 1, limit)
    except OSError:  # listing them takes one
        return overview.Descriptors(limit, limit)
