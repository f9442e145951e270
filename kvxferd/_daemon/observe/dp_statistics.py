"""Tokens, budgets and bytes for each DP rank, for the metrics and `kvxferd status`."""

from collections import defaultdict
from collections.abc import Iterable

from kvxferd import _native
from kvxferd._core.layout.layout import groups_of
from kvxferd._core.layout.rank_descriptor import RankDescriptor, token_bytes
from kvxferd._core.protocol.operator import DpRank
from kvxferd._daemon.ranks.attached_rank import AttachedRank

_Engine = list[tuple[RankDescriptor, _native.RankStatistics]]


def dp_ranks(ranks: Iterable[AttachedRank]) -> list[DpRank]:
    engines: defaultdict[tuple[str, str], _Engine] = defaultdict(list)
    for attached in ranks:
        desc = attached.rank_desc
        engines[desc.model, desc.name].append((desc, attached.thread.statistics()))
    return [
        _dp_rank(engine, dp)
        for _, engine in sorted(engines.items())
        for dp in sorted({desc.rank.dp for desc, _ in engine})
    ]


def _dp_rank(engine: _Engine, dp: int) -> DpRank:
    descs = [desc for desc, _ in engine if desc.rank.dp == dp]
    own = [stats for desc, stats in engine if desc.rank.dp == dp]
    # Another DP rank's metadata tells of this one too.
    telling = [stats for _, stats in engine if dp < len(stats.dp_tokens)]
    latest = max([*own, *telling], key=lambda stats: stats.step_at)
    informed, decoding = dp < len(latest.dp_tokens), latest.decodes(dp)
    tokens = latest.dp_tokens[dp] if informed else latest.own_tokens
    return DpRank(
        model=descs[0].model,
        name=descs[0].name,
        dp=dp,
        ranks=len(descs),
        padded=any(group.whole for group in groups_of(descs[0].layout)),
        in_step=any(stats.in_step for stats in own),
        from_metadata=informed,
        decoding=decoding,
        tokens=tokens,
        step_bytes=0 if decoding else tokens * sum(map(token_bytes, descs)),
        window_bytes=sum(stats.window_bytes for stats in own),
        staging_bytes=sum(stats.staging_bytes for stats in own),
        waiting_bytes=sum(stats.waiting_bytes for stats in own),
        moved_bytes=list(map(sum, zip(*(stats.moved_bytes for stats in own), strict=True))),
    )
