"""How the commands print text, sizes and ranks."""

import sys

from kvxferd._core.layout.rank import Rank


def say(text: str) -> None:
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f}{'KMGTP'[power - 1]}iB" if power else f"{count}B"


def place(rank: Rank | None) -> str:
    return "scheduler" if rank is None else f"tp{rank.tp} pp{rank.pp} dp{rank.dp}"
