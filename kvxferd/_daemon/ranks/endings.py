"""Ends a rank's transfers a few at a time, since thousands at once would hold up the event loop."""

import asyncio
import itertools
from collections.abc import Callable

from kvxferd._core.errors import Failure
from kvxferd._daemon.ranks.attached_rank import CALLS_PER_TURN
from kvxferd._daemon.ranks.calls import Calls


def end_in_turns(calls: Calls, failure: Failure, then: Callable[[], None]) -> None:
    """Calls `then` when those that are open now have ended, which may be at once."""
    handles = iter(list(calls.attached.transfers))

    def turn() -> None:
        some = list(itertools.islice(handles, CALLS_PER_TURN))
        for handle in some:
            calls.cancel(handle, failure)
        if len(some) < CALLS_PER_TURN:
            then()
        else:
            asyncio.get_running_loop().call_soon(turn)

    turn()
