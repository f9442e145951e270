"""The bodies that prefill and decode get. Values that the router does not set pass on unparsed."""

import contextlib
import functools
from typing import Any

import msgspec

from kvxferd._router.errors import RouterError

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_ONLY_FOR_DECODE = {"stream_options", "min_tokens", "n", "best_of", "max_completion_tokens"}


class _Tool(msgspec.Struct):
    type: str


_TOOLS = msgspec.json.Decoder(list[_Tool] | None)


class Body:
    """Of a request that generates. `one_token` has the fields that stop it after its prefill."""

    def __init__(self, data: bytes, one_token: dict[str, Any] | None = None) -> None:
        self._one_token = one_token
        try:
            self._fields: dict[str, Any] = _FIELDS.decode(data)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise RouterError(400, f"the body must be a JSON object: {error}") from None

    @property
    def needs_prefill(self) -> bool:
        """A prompt that is cut to fit depends on `max_tokens`, which differs for prefill."""
        if self._one_token is None or self._takes_no_kv():
            return False
        if self._raw("truncate_prompt_tokens") == b"-1" or self._raw("truncation") == b'"auto"':
            return False
        return not (self.continues or self.in_background or self._calls_tools())

    @functools.cached_property
    def streams_a_list(self) -> bool:
        if self._raw("stream") != b"true" or not self._raw("prompt").startswith(b"["):
            return False
        with contextlib.suppress(msgspec.DecodeError):
            prompts = _ITEMS.decode(self._fields["prompt"])
            return len(prompts) > 1 and bytes(prompts[0]).startswith((b'"', b"["))
        return False

    @property
    def in_background(self) -> bool:
        """Whether it outlives its connection."""
        return self._raw("background") == b"true"

    @property
    def continues(self) -> bool:
        """Whether it goes on from a response that one decode server has stored."""
        return self._raw("previous_response_id") != b"null"

    @property
    def stops_at_recomputed(self) -> bool:
        """Its own stop string then looks like vllm-ascend's reason for ending it early."""
        return b'"recomputed"' in self._raw("stop") + self._raw("stop_sequences")

    def for_prefill(self, transfer_id: str, whole_list: bool) -> bytes:
        """Without `whole_list`, prefill gets only the first of several prompts."""
        fields = {key: value for key, value in self._fields.items() if key not in _ONLY_FOR_DECODE}
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer_id}
        fields |= {**(self._one_token or {}), "stream": False, "kv_transfer_params": params}
        if whole_list:
            params["list_id"] = transfer_id
        else:
            with contextlib.suppress(KeyError, IndexError, msgspec.DecodeError):
                if bytes(first := _ITEMS.decode(fields["prompt"])[0]).startswith((b'"', b"[")):
                    fields["prompt"] = first
        return msgspec.json.encode(fields)

    def for_decode(self, params: dict[str, Any]) -> bytes:
        """A client's own params never pass: they would name a host for a daemon to dial."""
        return self.having({"kv_transfer_params": params})

    def having(self, fields: dict[str, Any]) -> bytes:
        return msgspec.json.encode(self._fields | fields)

    def unstreamed(self, fields: dict[str, Any]) -> bytes:
        kept = {key: value for key, value in self._fields.items() if key != "stream_options"}
        return msgspec.json.encode(kept | fields | {"stream": False})

    def _takes_no_kv(self) -> bool:
        """For the prompt's logprobs, an engine must run every token of it through the model."""
        if self._raw("use_beam_search") == b"true" or self._raw("prompt_logprobs") != b"null":
            return True
        if self._raw("echo") != b"true":
            return False
        if "messages" in self._fields:  # a chat's `top_logprobs` is 0 unless it is given
            return bytes(self._fields.get("top_logprobs", b"0")) != b"null"
        return self._raw("logprobs") != b"null"

    def _calls_tools(self) -> bool:
        """A server runs a response's built-in tools itself, with a new prompt after each."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            tools = _TOOLS.decode(self._raw("tools")) if "input" in self._fields else None
            return any(tool.type not in ("function", "custom", "namespace") for tool in tools or ())
        return False

    def _raw(self, key: str) -> bytes:
        return bytes(self._fields.get(key, b"null"))
