"""`kv_transfer_params`, which come in a request's body and so are not to be trusted."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvxferd._core import checks, limits
from kvxferd._core.address import Address
from kvxferd.engines._vllm.siblings import new_transfer_id

# Routers pass an engine's id on unread. Ours lists its daemons, so decode need not ask anyone, and
# an id that a router keeps outlives the engine's restart.
_ENGINE_ID_FORMAT = "kvxferd1@"
_POSITIONS_MAX = 1 << 30


class Handoff(NamedTuple):
    id: str
    sources: tuple[str, ...]  # none on the prefill side


def engine_id(sources: Iterable[str]) -> str:
    return _ENGINE_ID_FORMAT + ",".join(sorted(set(sources)))


def for_decode(transfer_id: str, engine: str) -> dict[str, Any]:
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "transfer_id": transfer_id,
        "remote_engine_id": engine,
    }


def claim_id(transfer_id: str) -> str:
    """Both sides must make the same, so the 1 is the format's version."""
    return "claim1:" + hashlib.sha256(transfer_id.encode()).hexdigest()[:32]


def parse(params: Any, request_id: str, may_send: bool, may_receive: bool) -> Handoff | None:
    """None if they ask for no transfer. Raises ValueError with the cause."""
    if not isinstance(params, dict):
        raise ValueError(f"it must be an object, not {checks.brief(params)}")
    delta = params.get("mrope_position_delta")  # vLLM's workers die of one that overflows
    if isinstance(delta, int | float) and abs(delta) > _POSITIONS_MAX:
        raise ValueError(f"mrope_position_delta must be within {_POSITIONS_MAX} of 0")
    sends = _flag(params, "do_remote_decode", may_send, "kv_producer")
    receives = _flag(params, "do_remote_prefill", may_receive, "kv_consumer")
    if sends and receives:
        raise ValueError("do_remote_decode and do_remote_prefill are both true")
    if sends and params.get("transfer_id") is None:
        return Handoff(new_transfer_id(request_id), ())
    if not (sends or receives):
        return None
    if receives and "metaserver" in params and params.get("remote_engine_id") is None:
        raise ValueError(
            "metaserver comes from vllm-ascend's layerwise proxy, which this connector does not "
            "call back; use `kvxferd route`"
        )
    sources = _sources(params.get("remote_engine_id")) if receives else ()
    return Handoff(checks.text("transfer_id", params.get("transfer_id")), sources)


def _flag(params: dict[str, Any], name: str, allowed: bool, role: str) -> bool:
    value = params.get(name)
    if not isinstance(value, bool | None):
        raise ValueError(f"{name} must be true or false, not {checks.brief(value)}")
    if value and not allowed:
        raise ValueError(f"{name} needs a server whose kv_role is {role} or kv_both")
    return bool(value)


def _sources(engine: Any) -> tuple[str, ...]:
    if not isinstance(engine, str) or not engine.startswith(_ENGINE_ID_FORMAT):
        raise ValueError(
            f"remote_engine_id must be what a prefill server with kvxferd's connector gave, "
            f"not {checks.brief(engine)}"
        )
    sources = engine.removeprefix(_ENGINE_ID_FORMAT).split(",", limits.SOURCES_MAX)
    if len(sources) > limits.SOURCES_MAX:
        raise ValueError(f"remote_engine_id lists more than {limits.SOURCES_MAX} daemons")
    try:
        return tuple(str(Address.parse_dialable(source)) for source in sources)
    except ValueError as error:
        raise ValueError(f"remote_engine_id: {error}") from None
