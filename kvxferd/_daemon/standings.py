"""Tokens, budgets and bytes for each DP rank, for the metrics and `kvxferd status`."""

from collections import defaultdict
from collections.abc import Iterable

from kvxferd import _native
from kvxferd._core.layout import groups_of
from kvxferd._core.messages import DpRank
from kvxferd._core.party import Party
from kvxferd._core.sizing import token_bytes
from kvxferd._daemon.resident import Resident

_Ranks = list[tuple[Party, _native.Standing]]


def dp_ranks(residents: Iterable[Resident]) -> list[DpRank]:
    engines: defaultdict[tuple[str, str], _Ranks] = defaultdict(list)
    for resident in residents:
        party = resident.party
        engines[party.model, party.name].append((party, resident.scheduler.standing()))
    return [
        _dp_rank([(p, s) for p, s in ranks if p.rank.dp == dp], [s for _, s in ranks])
        for _, ranks in sorted(engines.items())
        for dp in sorted({party.rank.dp for party, _ in ranks})
    ]


def _dp_rank(ranks: _Ranks, engine: list[_native.Standing]) -> DpRank:
    party, standings = ranks[0][0], [standing for _, standing in ranks]
    dp = party.rank.dp
    # Another DP rank's metadata tells of this one too.
    telling = [standing for standing in engine if dp < len(standing.dp_tokens)]
    latest = max([*standings, *telling], key=lambda standing: standing.step_at)
    informed = dp < len(latest.dp_tokens)
    tokens = latest.dp_tokens[dp] if informed else latest.own_tokens
    decoding = latest.decodes(dp)
    moved = [sum(counts) for counts in zip(*(s.moved_bytes for s in standings), strict=True)]
    return DpRank(
        model=party.model,
        name=party.name,
        dp=dp,
        ranks=len(ranks),
        padded=any(group.whole for group in groups_of(party.layout)),
        in_step=any(standing.in_step for standing in standings),
        from_metadata=informed,
        decoding=decoding,
        tokens=tokens,
        step_bytes=0 if decoding else tokens * sum(token_bytes(party) for party, _ in ranks),
        window_bytes=sum(standing.window_bytes for standing in standings),
        staging_bytes=sum(standing.staging_bytes for standing in standings),
        waiting_bytes=sum(standing.waiting_bytes for standing in standings),
        moved_bytes=moved,
    )
