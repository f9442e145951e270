"""`kvxferd status`: the tokens, budgets and bytes of each DP rank on a node."""

import itertools
import sys

from kvxferd._cli.main import CommandError
from kvxferd._cli.operator import ask
from kvxferd._core import messages

_HEADINGS = ("dp", "ranks", "state", "tokens", "from", "step", "window", "staging", "waiting")
_MOVED = ("sent", "received", "saved", "loaded")


def run_status(socket: str) -> None:
    answer = next(ask(socket, messages.Status(messages.OPERATOR_VERSIONS)))
    if not isinstance(answer, messages.Standings):
        raise CommandError(messages.unexpected(answer))
    engines = itertools.groupby(answer.dp_ranks, lambda rank: (rank.model, rank.name))
    tables = [_engine(list(ranks)) for _, ranks in engines]
    text, encoding = "\n\n".join(tables) or "No rank with a cache is attached.", sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _engine(ranks: list[messages.DpRank]) -> str:
    rows = [(*_HEADINGS, *_MOVED), *map(_row, ranks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    first = ranks[0]
    title = f"{first.model!r} ({first.name!r}), {'padded' if first.padded else 'compact'} transfers"
    return "\n".join([title, *("  ".join(map(str.rjust, row, widths)) for row in rows)])


def _row(rank: messages.DpRank) -> tuple[str, ...]:
    state = "idle" if not rank.in_step or not rank.tokens else "decode" if rank.decoding else "step"
    source = "metadata" if rank.from_metadata else "signals"
    sizes = (rank.step_bytes, rank.window_bytes, rank.staging_bytes, rank.waiting_bytes)
    shown = map(_size, (*sizes, *rank.moved_bytes))
    return str(rank.dp), str(rank.ranks), state, str(rank.tokens), source, *shown


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f}{'KMGTP'[power - 1]}iB" if power else f"{count}B"
