"""What an operator does about each reason for a failure."""

from kvxferd._core.protocol.overview import RecentFailure

FIXES = {
    "cancelled": "If no client left and no operator ran `kvxferd cancel`, see the engines' logs.",
    "timeout": "Check that the router calls both engines with one id and the right source, "
    "and that neither rejects the request.",
    "stalled": "Look for a stopped or overloaded daemon on the other side, "
    "then run `kvxferd doctor --peer` on the decode node.",
    "mismatch": "Give both sides the same value for what the detail names. "
    "`kvxferd doctor --peer` on the decode node compares their engines.",
    "taken": "Have the router send each request id to one decode engine only.",
    "checksum": "Have the network between the two nodes checked: it damages bytes.",
    "protocol": "Give both daemons the same secret, or certificates from one authority. "
    "If the detail names versions, upgrade the older one.",
    "unreachable": "Start the source's daemon with a `listen` and `advertise` that the decode node "
    "reaches, open that port, and list it in `allowed_sources` if that is set.",
    "peer_lost": "See whether the other daemon has restarted. "
    "If not, check the network and any proxy between the two.",
    "engine_lost": "See that engine's log for why it ended.",
    "daemon_lost": "See the log of that engine's daemon for why it ended or paused.",
    "step_failed": "See the prefill engine's log for the error in its forward pass.",
    "shutdown": "Take a node out of the router before you stop its daemon, "
    "or raise `drain_timeout_seconds`.",
    "overloaded": "Send this node fewer requests at a time; the detail names the limit.",
    "device": "Restart that engine, after `kvxferd doctor --device` on its node.",
    "evicted": "Prefill needed the blocks before decode asked for them. "
    "Check that decode and its daemon are up and have free blocks.",
    "pool_full": "Raise `pool.host_bytes`, if more prefixes should be kept.",
}
_EVICTED_FROM_THE_POOL = "Raise `pool.host_bytes`, and check the cluster store if there is one."
_OTHER_PROMPT = (
    "Check that the router sends both engines the same request under an id of its own, "
    "and that they have the same tokenizer, chat template, media and adapters."
)


def fix_for(failure: RecentFailure) -> str:
    # A send or receive also fails so when a load of the sender's blocks has: see failed_load.
    in_the_pool = failure.direction in ("load", "save") or "of its blocks failed" in failure.detail
    if failure.reason == "evicted" and in_the_pool:
        return _EVICTED_FROM_THE_POOL
    if "different prompts" in failure.detail or "tokens differs" in failure.detail:
        return _OTHER_PROMPT
    return FIXES.get(failure.reason, "See the daemon's log.")


def summary(failure: RecentFailure) -> str:
    what = f"{failure.direction}{'es' if failure.direction == 'fetch' else 's'}"
    what = failure.direction if failure.count == 1 else what
    return (
        f"{failure.count} {what}{' with no send' * (failure.direction == 'fetch')} failed as "
        f"{failure.reason} and {failure.successes} succeeded; "
        f"the last, of {failure.model!r}, {failure.age_seconds:.0f} s ago"
    )
