"""`kvxferd status`: a daemon's ranks, peers, open and failed transfers, DP budgets and pool."""

import itertools
import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from kvxferd._cli.errors import CommandError
from kvxferd._cli.operator.advice import fix_for, summary
from kvxferd._cli.operator.ask import ask
from kvxferd._cli.output import place, say, size
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol import overview
from kvxferd._core.protocol.overview import Details, Overview
from kvxferd._daemon.ranks.queue_keys import shown

_FORMAT_VERSION = 1
_WATCH_SECONDS = 1.0
_TRANSFERS_SHOWN = 20
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_DP_HEADINGS = ("dp", "ranks", "state", "tokens", "from", "step", "window", "staging", "waiting")
_MOVED = ("sent", "received", "saved", "loaded")
_AWAITED = {
    "receiver": "the receiver to call",
    "engine": "the engine to write",
    "earlier_work": "earlier work on its blocks",
    "gate": "a window of the gate",
    "staging": "the device's copies",
    "link": "room on the link",
    "acknowledgement": "the receiver's acknowledgement",
    "other_ranks": "the request's other ranks",
    "connection": "a connection to the source",
    "sender": "the sender",
    "pool": "the pool's copies",
    "disk": "the disk tier",
    "store": "the cluster store",
}


def fetch_overview(socket: str) -> Overview:
    answer = next(ask(socket, messages.Status(messages.OPERATOR_VERSIONS), overview.TO_STATUS))
    assert isinstance(answer, Overview)
    return answer


def run_status(socket: str, as_json: bool, watch: bool) -> None:
    render = _json if as_json else _text
    if not watch:
        say(render(fetch_overview(socket)))
        return
    while True:
        try:
            page = render(fetch_overview(socket))
        except CommandError as error:  # it may be restarting
            report = {"format": _FORMAT_VERSION, "error": str(error)}
            page = json.dumps(report) if as_json else str(error)
        say(page if as_json else _CLEAR_SCREEN + page if sys.stdout.isatty() else f"{page}\n")
        time.sleep(_WATCH_SECONDS)


def _json(answer: Overview) -> str:
    dp_ranks = msgspec.to_builtins(answer.dp_ranks)
    for rank in dp_ranks:
        rank["moved_bytes"] = dict(zip(_MOVED, rank["moved_bytes"], strict=True))
    details = msgspec.to_builtins(answer.details) or {}
    return json.dumps({"format": _FORMAT_VERSION, **details, "dp_ranks": dp_ranks})


def _text(answer: Overview) -> str:
    engines = itertools.groupby(answer.dp_ranks, lambda rank: (rank.model, rank.name))
    tables = [_engine(list(ranks)) for _, ranks in engines]
    sections = _sections(answer.details) if answer.details else ["An older daemon tells only this:"]
    return "\n\n".join([*sections, *(tables or ["No rank with a cache is attached."])])


def _sections(details: Details) -> Iterator[str]:
    pool = details.pool
    use = f"{size(pool.used_bytes)} of {size(pool.capacity_bytes)}, {pool.blocks} blocks"
    lines = [
        f"kvxferd {details.version} at {details.address}: {details.state}",
        f"Prefix pool: {use if pool.capacity_bytes else 'off'}",
        *_tiers(pool),
    ]
    if details.reload_problem:
        lines.append(f"The last reload failed: {details.reload_problem!r}")
    yield "\n".join(lines)
    if details.ranks:
        table = _table(("engine", "rank", "cache", "signals"), map(_rank, details.ranks))
        former = dict.fromkeys((r.model, r.former_model) for r in details.ranks if r.former_model)
        yield "\n".join([table, *(f"{new!r} also pairs as {old!r}" for new, old in former)])
    if details.peers:
        rows = ((p.address, p.direction, p.transport or "connecting") for p in details.peers)
        yield _table(("peer", "direction", "transport"), rows)
    if details.transfers:
        yield transfer_table(details.transfers, details.transfers_omitted, "waits for")
    else:
        yield "No transfer is open."
    if details.failures is not None:
        yield "\n".join(_failures(details.failures))


def _tiers(pool: overview.PoolUse) -> Iterator[str]:
    if (disk := pool.disk) is not None:
        use = f"{size(disk.used_bytes)} of {size(disk.capacity_bytes)}, {disk.blocks} blocks"
        waiting = f", {disk.waiting_blocks} yet to be written" * bool(disk.waiting_blocks)
        yield f"Disk tier: {use}{waiting}, in {disk.path!r}: {disk.state}"
        if errors := [f"{count} {cause}" for cause, count in disk.errors.items() if count]:
            yield f"Disk errors since the start: {', '.join(errors)}"
    if pool.capacity_bytes and pool.hit_blocks is not None:
        hits = ", ".join(f"{count} {tier}" for tier, count in pool.hit_blocks.items())
        yield f"Hits by tier, in blocks: {hits}; {pool.missed_blocks} missed"


def _failures(failures: list[overview.RecentFailure]) -> Iterator[str]:
    lately = f"the last {overview.RECENT_SECONDS // 60} minutes"
    yield f"Failures in {lately}:" if failures else f"No transfer has failed in {lately}."
    for failure in failures:
        yield f"{summary(failure)}\n  detail: {failure.detail}\n  fix:    {fix_for(failure)}"


def _rank(rank: overview.RankStatus) -> tuple[str, ...]:
    signals = rank.signals or "-"
    if rank.queue_key is not None:
        signals += f", queue {shown(rank.queue_key)}"
    signals += ", in doubt" * rank.in_doubt
    cache = (rank.cache or "-") + (f", direct through {rank.direct}" if rank.direct else "")
    return f"{rank.model!r} ({rank.name!r})", place(rank.rank), cache, signals


def transfer_table(transfers: list[overview.OpenTransfer], omitted: int, last_heading: str) -> str:
    oldest = transfers[:_TRANSFERS_SHOWN]
    headings = "transfer", "request", "rank", "tokens", "age", "peer", last_heading
    more = len(transfers) - len(oldest) + omitted
    return _table(headings, map(_transfer, oldest)) + f"\nand {more} younger ones" * bool(more)


def _transfer(transfer: overview.OpenTransfer) -> tuple[str, ...]:
    awaited = _AWAITED.get(transfer.waits_for, transfer.waits_for)
    return (
        transfer.direction,
        "-" if transfer.request is None else repr(transfer.request),
        place(transfer.rank),
        str(transfer.tokens),
        f"{transfer.age_seconds:.1f}s",
        ", ".join(transfer.peers) or "-",
        awaited if transfer.layer is None else f"{awaited} (layer {transfer.layer})",
    )


def _engine(ranks: list[messages.DpRank]) -> str:
    first = ranks[0]
    title = f"{first.model!r} ({first.name!r}), {'padded' if first.padded else 'compact'} transfers"
    return f"{title}\n{_table((*_DP_HEADINGS, *_MOVED), map(_dp_rank, ranks), align='>')}"


def _dp_rank(rank: messages.DpRank) -> tuple[str, ...]:
    state = "idle" if not rank.in_step or not rank.tokens else "decode" if rank.decoding else "step"
    source = "metadata" if rank.from_metadata else "signals"
    sizes = (rank.step_bytes, rank.window_bytes, rank.staging_bytes, rank.waiting_bytes)
    counts = map(size, (*sizes, *rank.moved_bytes))
    return str(rank.dp), str(rank.ranks), state, str(rank.tokens), source, *counts


def _table(headings: Sequence[str], body: Iterable[Sequence[str]], align: str = "<") -> str:
    rows = [headings, *body]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, widths, strict=True) for row in rows)
    return "\n".join("  ".join(f"{c:{align}{w}}" for c, w in row).rstrip() for row in cells)
