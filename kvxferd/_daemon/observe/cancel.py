"""Ends the transfers that an operator's `kvxferd cancel` names."""

import asyncio
import time

from kvxferd._core.errors import Failure, Reason
from kvxferd._core.protocol import overview
from kvxferd._core.protocol.operator import CancelMatching
from kvxferd._core.transfer.lifecycle import TransferRecord
from kvxferd._core.transfer.rendezvous import SendRecord
from kvxferd._daemon.daemon import Daemon
from kvxferd._daemon.observe.waits import describe, may_see
from kvxferd._daemon.runtime import logs

MODELS_SHOWN_MAX = 20
_PER_TURN = 256  # transfers looked at or ended, in one turn of the event loop


async def cancel_matching(daemon: Daemon, call: CancelMatching, uid: int) -> overview.Cancelled:
    """Transfers that open meanwhile are left alone."""
    failure = Failure(Reason.CANCELLED, f"an operator ran `kvxferd cancel` at {daemon.address}")
    requests, opened_by = set(call.requests), time.monotonic() - call.older_than_seconds
    answer, unmatched = overview.Cancelled(0, [], [], 0, []), dict.fromkeys(call.requests)
    pause_at, links = _PER_TURN, daemon.links()
    for seen, transfer in enumerate(daemon.transfers()):
        if seen + answer.count >= pause_at:
            pause_at = seen + answer.count + _PER_TURN
            await asyncio.sleep(0)
        if (record := transfer.record).opened_at > opened_by:
            break
        of_an_engine = transfer.attached.id in daemon.ranks.by_id  # and not the test pattern
        if not (record.open and of_an_engine and _matches(call, requests, record)):
            continue
        if not may_see(uid, transfer):
            answer.forbidden += not requests  # or it would tell whether an id is in use
            continue
        ending = [transfer]
        if isinstance(record, SendRecord):  # it ends on all its ranks at once
            senders = record.rendezvous.senders.members.values()
            ending = [daemon.sends.transfers[send.id] for send in senders]
        answer.count += len(ending)
        shown = ending[: overview.TRANSFERS_MAX - len(answer.transfers)]
        answer.transfers += (describe(each, uid, links, daemon.config.gate) for each in shown)
        unmatched.pop(record.request, None)
        transfer.cancel(failure)
    answer.unmatched = list(unmatched)
    answer.models = sorted({rank.rank_desc.model for rank in daemon.ranks})[:MODELS_SHOWN_MAX]
    logs.info("an operator cancelled transfers", uid=uid, transfers=answer.count)
    return answer


def _matches(call: CancelMatching, requests: set[str], record: TransferRecord) -> bool:
    unclaimed = isinstance(record, SendRecord) and not record.rendezvous.receivers.members
    return (
        (not requests or record.request in requests)
        and call.model in (None, record.rank_desc.model, record.rank_desc.former_model)
        and (unclaimed or not call.unclaimed)
    )
