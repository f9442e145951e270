"""`kv_transfer_params`, which come in a request's body and so are not to be trusted.

The samples and prompts of one HTTP request share its params, and vLLM's reply has those of its
first prompt. `transfer_id` is that prompt's. The ids of later prompts are made from `list_id`.
Decode waits for their KV only if it has a `list_id`, since neither the connector nor the router of
release 0.1.0 sends them.
"""

import array
import contextlib
import hashlib
import reprlib
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import kvxferd
from kvxferd.engines._vllm import releases, request_ids

# Routers pass an engine's id on unread. Ours lists its daemons, so decode need not ask anyone, and
# an id that a router keeps outlives the engine's restart.
_ENGINE_ID_FORMAT = "kvxferd1@"
_POSITIONS_MAX = 1 << 30
_ID_BYTES_MAX = 512  # as the client's
_SOURCES_MAX = 64  # likewise


class Handoff(NamedTuple):
    id: str
    sources: tuple[str, ...]  # none on the prefill side


class Parsed(NamedTuple):
    first: Handoff  # of the first prompt
    list_id: str | None


def engine_id(sources: Iterable[str]) -> str:
    return _ENGINE_ID_FORMAT + ",".join(sorted(set(sources)))


def for_bootstrap(engine: str) -> str:
    """Routers that query the id make up decode's params, so the id must stand in for `list_id`.
    It does so by repeating its first daemon, which every release of the connector reads as once."""
    sources = engine.removeprefix(_ENGINE_ID_FORMAT).split(",")
    return f"{engine},{sources[0]}" if len(sources) < _SOURCES_MAX else engine


def for_decode(transfer_id: str, engine: str, list_id: str | None) -> dict[str, Any]:
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "transfer_id": transfer_id,
        "remote_engine_id": engine,
        **({} if list_id is None else {"list_id": list_id}),
    }


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def later_prompt_id(list_id: str, number: int, tokens: Sequence[int] | None) -> str:
    """Both sides must make the same. The tokens keep apart lists that a client gave one id."""
    prompt = hashlib.sha256(array.array("i", tokens or ())).hexdigest()
    return f"list1:{digest(list_id + prompt)}:{number}"


def claim_id(transfer_id: str) -> str:
    """Both sides must make the same, so the 1 is the format's version."""
    return "claim1:" + digest(transfer_id)


def parse(params: Any, request_id: str, may_send: bool, may_receive: bool) -> Parsed | None:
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
    if not (sends or receives):
        return None
    list_id = None if params.get("list_id") is None else _checked_id(params["list_id"], "list_id")
    if sends and params.get("transfer_id") is None:
        shared = request_ids.of_prompts(request_id)
        return Parsed(Handoff(_new_transfer_id(request_id), ()), shared and digest(shared))
    engine: Any = params.get("remote_engine_id")
    sources = _sources(engine) if receives else ()
    id = _checked_id(_unnumbered(params.get("transfer_id"), request_id), "transfer_id")
    # NIXL's routers have that key, and give prefill the whole list. For decode, see for_bootstrap.
    whole_list = "remote_engine_id" in params if sends else engine.count(",") == len(sources)
    return Parsed(Handoff(id, sources), list_id or (id if whole_list else None))


def _new_transfer_id(request_id: str) -> str:
    """The same for all samples of a prompt, which may run on different DP ranks."""
    shared = request_ids.of_samples(request_id)
    return digest(shared) if shared else secrets.token_hex(16)


def _unnumbered(id: Any, request_id: str) -> Any:
    """Decode would add "-0" to an id that has it from prefill, too. Nothing tells a list's first
    prompt from a single one, so that ending always goes."""
    ending = f"-{request_ids.prompt_number(request_id)}"
    is_text = isinstance(id, str) and len(id) <= _ID_BYTES_MAX + len(ending)
    if not (is_text and releases.numbers_prompts()):
        return id
    id = id.removesuffix(ending) or id
    while len(id) > 2 and id.endswith("-0"):
        id = id[:-2]
    return id


def _checked_id(id: Any, name: str) -> str:
    with contextlib.suppress(UnicodeEncodeError):
        if isinstance(id, str) and 1 <= len(id.encode()) <= _ID_BYTES_MAX:
            return id
    raise ValueError(
        f"{name} must be a string of 1 to {_ID_BYTES_MAX} bytes of UTF-8, not {reprlib.repr(id)}"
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
