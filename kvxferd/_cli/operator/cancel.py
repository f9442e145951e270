"""`kvxferd cancel`: ends open transfers, and lists them."""

from collections.abc import Sequence

from kvxferd._cli.errors import CommandError
from kvxferd._cli.operator.ask import ask, checked_text
from kvxferd._cli.operator.status import transfer_table
from kvxferd._cli.output import say
from kvxferd._core import limits
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol import overview

_VERSIONS = tuple(version for version in messages.OPERATOR_VERSIONS if version >= 3)


def run_cancel(
    socket: str, requests: Sequence[str], model: str | None, older_than: float, unclaimed: bool
) -> None:
    if len(requests) > limits.CANCEL_IDS_MAX:
        raise CommandError(f"give at most {limits.CANCEL_IDS_MAX} ids at a time")
    ids = [checked_text("a request id", request) for request in requests]
    model = model if model is None else checked_text("--model", model)
    # An older daemon cannot read the call, but it can say that it lacks this version.
    next(ask(socket, messages.Status(_VERSIONS), overview.TO_STATUS))
    call = messages.CancelMatching(_VERSIONS, ids, model, older_than, unclaimed)
    answer = next(ask(socket, call, overview.TO_CANCEL))
    assert isinstance(answer, overview.Cancelled)
    if answer.count:
        say(transfer_table(answer.transfers, answer.count - len(answer.transfers), "waited for"))
        say(f"Cancelled {answer.count} transfer{'s' * (answer.count > 1)}.")
    if problem := _problem(call, answer):
        raise CommandError(problem)


def _problem(call: messages.CancelMatching, answer: overview.Cancelled) -> str | None:
    if answer.forbidden:
        return (
            f"left {answer.forbidden} of another user's transfers open; "
            f"run this as that user, the daemon's or root"
        )
    if answer.count and not answer.unmatched:
        return None
    if not answer.count and call.model is not None and call.model not in answer.models:
        models = ", ".join(map(repr, answer.models)) or "none"
        return f"no open transfer of the model {call.model!r} matches; attached here: {models}"
    if not answer.unmatched:
        return "no open transfer matches; `kvxferd status` lists them"
    filtered = call.model or call.older_than_seconds or call.unclaimed
    return (
        f"no open transfer {'that passes the filters ' * bool(filtered)}has the id "
        f"{' or '.join(map(repr, answer.unmatched))}; `kvxferd status` lists those that you may end"
    )
