"""What the router reads in an engine's answer, in the forms of OpenAI's and Anthropic's APIs.

A quote in generated text is escaped, so the patterns here match only the answer's own fields.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

EVENT_END = b"\n\n"
# vllm-ascend's recompute scheduler ends a request early, and calls that a normal stop.
RECOMPUTED = re.compile(rb'"stop_(?:reason|sequence)": ?"recomputed"')
# As by an engine that is stopping. SGLang's /generate has an object, even for a streamed 400.
ABORTED = re.compile(
    rb'"finish_reason": ?(?:"abort"|\{"type": ?"abort"(?![^{}]*"status_code": ?4))'
)
CACHED_TOKENS = re.compile(rb'"(?:cached|cache_read_input)_tokens": ?0')

_DATA = re.compile(rb"^data: (\{.*\})$", re.MULTILINE)
_OPENING_TYPES = "response.created", "response.in_progress", "message_start"
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_UNREADABLE = msgspec.DecodeError, RecursionError, UnicodeError


class _Error(msgspec.Struct):
    message: str = ""
    code: int | str | None = None
    type: str | None = None

    @property
    def is_the_requests_fault(self) -> bool:
        if self.code is None:  # Anthropic's have only a type
            return self.type in ("invalid_request_error", "not_found_error", "request_too_large")
        return self.code in range(400, 500)


class _Choice(msgspec.Struct):
    delta: dict[str, Any] = {}
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    type: str = ""
    error: _Error | None = None
    choices: list[_Choice] = []

    @property
    def opens(self) -> bool:
        if not self.choices:
            return self.type in _OPENING_TYPES
        said = {key for key, value in self.choices[0].delta.items() if value}
        return said == {"role"} and self.choices[0].finish_reason is None


class _Reply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


def only_opens(events: bytes) -> bool:
    """Whether all are those that an engine sends before it knows that the request has failed."""
    return sum(event.opens for event in _parsed(events)) == events.count(EVENT_END)


def stream_error(events: bytes) -> str | None:
    """The message of an error that is not the request's own fault."""
    if b'"error"' not in events and b'"response.failed"' not in events:
        return None
    for event in _parsed(events):
        if event.error is not None and not event.error.is_the_requests_fault:
            return event.error.message
        if event.error is None and event.type in ("error", "response.failed"):
            return event.type
    return None


def params_in(reply: bytes) -> dict[str, Any] | None:
    """What prefill's reply has for decode."""
    with contextlib.suppress(*_UNREADABLE):
        return msgspec.json.decode(reply, type=_Reply).kv_transfer_params
    return None


def with_cached_tokens(answer: bytes, cached: int) -> bytes:
    """Puts that count in the usage of a JSON answer, which has counted none."""
    with contextlib.suppress(*_UNREADABLE):
        fields: dict[str, Any] = _FIELDS.decode(answer)
        for key in fields.keys() & {"response", "message"}:
            fields[key] = msgspec.Raw(with_cached_tokens(bytes(fields[key]), cached))
        if usage := msgspec.json.decode(fields.get("usage", b"null"), type=dict | None):
            fields["usage"] = usage
            for key in ("prompt_tokens_details", "input_tokens_details"):
                if isinstance(usage.get(key), dict):
                    usage[key]["cached_tokens"] = cached
                    if usage[key].get("cached_tokens_per_turn") == [0]:
                        usage[key]["cached_tokens_per_turn"] = [cached]
            if usage.get("cache_read_input_tokens") == 0:  # Anthropic's counts add up to the prompt
                usage["cache_read_input_tokens"] = cached
                usage["input_tokens"] = max(0, usage.get("input_tokens", 0) - cached)
        return msgspec.json.encode(fields)
    return answer


def events_with_cached_tokens(events: bytes, cached: int) -> bytes:
    return _DATA.sub(lambda event: b"data: " + with_cached_tokens(event[1], cached), events)


def _parsed(events: bytes) -> Iterator[_Event]:
    for data in _DATA.findall(events):
        with contextlib.suppress(*_UNREADABLE):
            yield msgspec.json.decode(data, type=_Event)
