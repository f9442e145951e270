"""`kv_transfer_params`, which come in a request's body and so are not to be trusted."""

import contextlib
import hashlib
import re
import reprlib
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import vllm

import kvxferd

# Routers pass an engine's id on unread. Ours lists its daemons, so decode need not ask anyone, and
# an id that a router keeps outlives the engine's restart.
_ENGINE_ID_FORMAT = "kvxferd1@"
_POSITIONS_MAX = 1 << 30
_ID_BYTES_MAX = 512  # as the client's

# The samples and prompts of one HTTP request share its params, and a transfer serves one of them.
# vLLM calls the n-th sample "n_ID", and the n-th prompt "cmpl-ID-n", with a random ending or none.
# Its reply has the params of whichever sample of the first prompt ends last.
_SAMPLE = re.compile(r"(\d+)_(.*)", re.DOTALL)
_PROMPT = re.compile(r"(?:\d+_)?cmpl-.*?-(\d{1,7})(?:-[0-9a-f]{8})?", re.DOTALL)
# From 0.36 on, vLLM adds "-n" to the transfer id for the n-th prompt of a list. Decode would add it
# to an id that prefill has chosen, too. Nothing tells a list from one prompt, so it always goes.
_NUMBERS_PROMPTS = not vllm.__version__.startswith("0.35.")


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
        raise ValueError(f"it must be an object, not {reprlib.repr(params)}")
    delta = params.get("mrope_position_delta")  # vLLM's workers die of one that overflows
    if isinstance(delta, int | float) and abs(delta) > _POSITIONS_MAX:
        raise ValueError(f"mrope_position_delta must be within {_POSITIONS_MAX} of 0")
    sends = _flag(params, "do_remote_decode", may_send, "kv_producer")
    receives = _flag(params, "do_remote_prefill", may_receive, "kv_consumer")
    if sends and receives:
        raise ValueError("do_remote_decode and do_remote_prefill are both true")
    if sends and params.get("transfer_id") is None:
        return Handoff(_new_transfer_id(request_id), ())
    if not (sends or receives):
        return None
    if receives and "metaserver" in params and params.get("remote_engine_id") is None:
        raise ValueError(
            "metaserver comes from vllm-ascend's layerwise proxy, which this connector does not "
            "call back; use `kvxferd route`"
        )
    sources = _sources(params.get("remote_engine_id")) if receives else ()
    return Handoff(_checked_id(params.get("transfer_id")), sources)


def is_later_prompt(request_id: str) -> bool:
    match = _PROMPT.fullmatch(request_id)
    return bool(match and match[1].strip("0"))


def first_sample(request_id: str) -> str | None:
    """The id of its prompt's first sample, if this is a later one."""
    match = _SAMPLE.fullmatch(request_id)
    return f"0_{match[2]}" if match and match[1].strip("0") else None


def _new_transfer_id(request_id: str) -> str:
    """The same for all samples of a prompt, which may run on different DP ranks."""
    if match := _SAMPLE.fullmatch(request_id):
        return hashlib.sha256(match[2].encode()).hexdigest()[:32]
    return secrets.token_hex(16)


def _checked_id(id: Any) -> str:
    if _NUMBERS_PROMPTS and isinstance(id, str) and len(id) <= _ID_BYTES_MAX + len("-0"):
        end = len(id)
        while end > 2 and id.endswith("-0", 0, end):
            end -= 2
        id = id[:end]
    with contextlib.suppress(UnicodeEncodeError):
        if isinstance(id, str) and 1 <= len(id.encode()) <= _ID_BYTES_MAX:
            return id
    raise ValueError(
        f"transfer_id must be a string of 1 to {_ID_BYTES_MAX} bytes of UTF-8, "
        f"not {reprlib.repr(id)}"
    )


def _flag(params: dict[str, Any], name: str, allowed: bool, role: str) -> bool:
    value = params.get(name)
    if not isinstance(value, bool | None):
        raise ValueError(f"{name} must be true or false, not {reprlib.repr(value)}")
    if value and not allowed:
        raise ValueError(f"{name} needs a server whose kv_role is {role} or kv_both")
    return bool(value)


def _sources(engine: Any) -> tuple[str, ...]:
    if not isinstance(engine, str) or not engine.startswith(_ENGINE_ID_FORMAT):
        raise ValueError(
            f"remote_engine_id must be what a prefill server with kvxferd's connector gave, "
            f"not {reprlib.repr(engine)}"
        )
    try:
        return tuple(kvxferd.parse_sources(engine.removeprefix(_ENGINE_ID_FORMAT).split(",")))
    except ValueError as error:
        raise ValueError(f"remote_engine_id: {error}") from None
