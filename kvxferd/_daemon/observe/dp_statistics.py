"""Tokens, budgets and bytes for each DP rank, for the metrics and `kvxferd status`."""

from collections import defaultdict
from collections.abc import Iterable

from kvxferd import _native
from kvxferd._core.layout.layout import groups_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.layout.sizing import token_bytes
from kvxferd._core.protocol.operator import DpRank
from kvxferd._daemon.ranks.attached_rank import AttachedRank

_Ranks = list[tuple[RankDescriptor, _native.RankStatistics]]


def dp_ranks(attached_ranks: Iterable[AttachedRank]) -> list[DpRank]:
    engines: defaultdict[tuple[str, str], _Ranks] = defaultdict(list)
    for attached in attached_ranks:
        rank_desc = attached.rank_desc
        engines[rank_desc.model, rank_desc.name].append((rank_desc, attached.scheduler.standing()))
    return [
        _dp_rank([(p, s) for p, s in ranks if p.rank.dp == dp], [s for _, s in ranks])
        for _, ranks in sorted(engines.items())
        for dp in sorted({rank_desc.rank.dp for rank_desc, _ in ranks})
    ]


def _dp_rank(ranks: _Ranks, engine: list[_native.RankStatistics]) -> DpRank:
    rank_desc, dp_statistics = ranks[0][0], [standing for _, standing in ranks]
    dp = rank_desc.rank.dp
    # Another DP rank's metadata tells of this one too.
    telling = [standing for standing in engine if dp < len(standing.dp_tokens)]
    latest = max([*dp_statistics, *telling], key=lambda standing: standing.step_at)
    informed = dp < len(latest.dp_tokens)
    tokens = latest.dp_tokens[dp] if informed else latest.own_tokens
    decoding = latest.decodes(dp)
    moved = [sum(counts) for counts in zip(*(s.moved_bytes for s in dp_statistics), strict=True)]
    return DpRank(
        model=rank_desc.model,
        name=rank_desc.name,
        dp=dp,
        ranks=len(ranks),
        padded=any(group.whole for group in groups_of(rank_desc.layout)),
        in_step=any(standing.in_step for standing in dp_statistics),
        from_metadata=informed,
        decoding=decoding,
        tokens=tokens,
        step_bytes=0
        if decoding
        else tokens * sum(token_bytes(rank_desc) for rank_desc, _ in ranks),
        window_bytes=sum(standing.window_bytes for standing in dp_statistics),
        staging_bytes=sum(standing.staging_bytes for standing in dp_statistics),
        waiting_bytes=sum(standing.waiting_bytes for standing in dp_statistics),
        moved_bytes=moved,
    )
