"""Which of a request's tokens a rank holds under decode context parallelism (DCP), and where."""

import math
from typing import NamedTuple


class TokenShard(NamedTuple):
    """Tokens are dealt to the ranks in turn, `interleave` at a time. Each packs its own."""

    number: int = 0
    ranks: int = 1
    interleave: int = 1

    @property
    def cycle(self) -> int:
        return self.ranks * self.interleave

    def holds(self, token: int) -> bool:
        return token // self.interleave % self.ranks == self.number

    def held_before(self, token: int) -> int:
        cycles, rest = divmod(token, self.cycle)
        started = min(max(rest - self.number * self.interleave, 0), self.interleave)
        return cycles * self.interleave + started

    def token_at(self, position: int) -> int:
        cycles, rest = divmod(position, self.interleave)
        return cycles * self.cycle + self.number * self.interleave + rest

    def includes(self, other: "TokenShard") -> bool:
        """True in the usual cases. False is always safe."""
        return self.ranks == 1 or self == other

    def shares_some(self, other: "TokenShard", begin: int, end: int) -> bool:
        """Of tokens [begin, end). It takes fewer turns than either has tokens in a cycle."""
        token = begin if self.meets(other) else end
        while (token := self.token_at(self.held_before(token))) < end and not other.holds(token):
            token = other.token_at(other.held_before(token))
        return token < end

    def meets(self, other: "TokenShard") -> bool:
        """Whether some token is in both."""
        distance = other.token_at(other.interleave - 1) - self.token_at(0)
        return distance % math.gcd(self.cycle, other.cycle) < self.interleave + other.interleave - 1


UNSHARDED = TokenShard()


class Rows(NamedTuple):
    """`length` rows from `first` on, `repeats` times and `step` apart, in each of some blocks."""

    first_block: int
    blocks: int
    first: int
    length: int
    repeats: int = 1
    step: int = 0


def rows_shared(
    mine: TokenShard, theirs: TokenShard, size: int, begin: int, end: int
) -> list[Rows]:
    """My rows, in blocks of `size`, for those of tokens [begin, end) that both hold."""
    start, stop = mine.held_before(begin), mine.held_before(end)

    def within(block: int) -> list[Rows]:
        positions = range(max(start, block * size), min(stop, (block + 1) * size))
        return _as_runs(block, [p % size for p in positions if theirs.holds(mine.token_at(p))])

    whole = range(-(-start // size), stop // size)
    if not whole:
        return [rows for block in range(start // size, -(-stop // size)) for rows in within(block)]
    period = math.lcm(size * mine.ranks, theirs.cycle) // (size * mine.ranks)  # in blocks
    pattern = [rows for block in whole[:period] for rows in within(block)]
    if period == len(pattern) == 1:
        middle = [pattern[0]._replace(blocks=len(whole))]
    else:
        middle = [
            Rows(rows.first_block + shift, *rows[1:])
            for shift in range(0, len(whole), period)
            for rows in pattern
            if rows.first_block + shift < whole.stop
        ]
    return [*within(whole.start - 1), *middle, *within(whole.stop)]


def _as_runs(block: int, rows: list[int]) -> list[Rows]:
    runs: list[list[int]] = []
    for row in rows:
        if runs and sum(runs[-1]) == row:
            runs[-1][1] += 1
        else:
            runs.append([row, 1])
    found: list[Rows] = []
    for first, length in runs:
        if found and (last := found[-1]).length == length:
            step = last.step or first - last.first
            if first == last.first + last.repeats * step:
                found[-1] = last._replace(repeats=last.repeats + 1, step=step)
                continue
        found.append(Rows(block, 1, first, length))
    return found
