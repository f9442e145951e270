"""A rank's place in its engine, and which heads that gives it."""

from dataclasses import dataclass

from kvxferd._core import checks, limits


@dataclass(frozen=True)
class Rank:
    """A process's place in tensor, pipeline and data parallelism."""

    tp: int = 0
    tp_size: int = 1
    pp: int = 0
    pp_size: int = 1
    dp: int = 0
    dp_size: int = 1

    def __post_init__(self) -> None:
        for axis in ("tp", "pp", "dp"):
            self._set_integer(f"{axis}_size", 1, limits.RANKS_MAX)
            self._set_integer(axis, 0, getattr(self, f"{axis}_size") - 1)

    def _set_integer(self, field: str, low: int, high: int) -> None:
        """Also turns an array's integer into a plain one."""
        object.__setattr__(self, field, checks.integer(field, getattr(self, field), low, high))


def heads_of(rank: Rank, total: int) -> range:
    """An even share, or a copy of one head if there are fewer heads than ranks."""
    first = rank.tp * total // rank.tp_size
    return range(first, first + max(total // rank.tp_size, 1))
