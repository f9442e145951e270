"""Ends the transfers that an operator's `kvxferd cancel` names."""

import asyncio
import time
from collections.abc import Mapping

from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol import overview
from kvxferd._core.transfer.lifecycle import Life
from kvxferd._core.transfer.rendezvous import Send
from kvxferd._daemon.observe import listings
from kvxferd._daemon.observe.waits import Waits, may_see
from kvxferd._daemon.ranks.calls import Calls
from kvxferd._daemon.runtime import logs

_PER_TURN = 256  # transfers looked at or ended, in one turn of the event loop


async def cancel_matching(
    call: messages.CancelMatching, uid: int, waits: Waits, served: Mapping[int, Calls], address: str
) -> overview.Cancelled:
    """Transfers that open meanwhile are left alone."""
    failure = Failure(Reason.CANCELLED, f"an operator ran `kvxferd cancel` at {address}")
    requests, opened_by = set(call.requests), time.monotonic() - call.older_than_seconds
    answer, unmatched = overview.Cancelled(0, [], [], 0, []), dict.fromkeys(call.requests)
    pause_at = _PER_TURN
    for seen, life in enumerate(waits.oldest_first()):
        if seen + answer.count >= pause_at:
            pause_at = seen + answer.count + _PER_TURN
            await asyncio.sleep(0)
        if life.opened_at > opened_by:
            break
        held = waits.holding(life)
        if held is None or held.attached.id not in served or not _matches(call, requests, life):
            continue
        if not may_see(uid, held):
            answer.forbidden += not requests  # or it would tell whether an id is in use
            continue
        for ending in _ends_with(life):
            answer.count += 1
            if len(answer.transfers) < overview.TRANSFERS_MAX:
                answer.transfers.append(waits.describe(ending, uid))
        unmatched.pop(life.request, None)
        served[held.attached.id].cancel(held.handle, failure)
    answer.unmatched = list(unmatched)
    answer.models = listings.models(calls.attached for calls in served.values())
    logs.info("an operator cancelled transfers", uid=uid, transfers=answer.count)
    return answer


def _matches(call: messages.CancelMatching, requests: set[str], life: Life) -> bool:
    unclaimed = isinstance(life, Send) and not life.rendezvous.receivers.members
    return (
        (not requests or life.request in requests)
        and call.model in (None, life.rank_desc.model, life.rank_desc.former_model)
        and (unclaimed or not call.unclaimed)
    )


def _ends_with(life: Life) -> list[Life]:
    """A send ends on all its ranks at once."""
    return list(life.rendezvous.senders.members.values()) if isinstance(life, Send) else [life]
