"""The bodies that prefill and decode get. Values that the router does not set pass on unparsed."""

import contextlib
from typing import Any

import msgspec

from kvxferd._router.errors import RouterError

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_ONLY_FOR_DECODE = {"stream_options", "min_tokens", "n", "best_of", "max_completion_tokens"}


class _Reply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


class Body:
    def __init__(self, data: bytes) -> None:
        try:
            self._fields: dict[str, Any] = _FIELDS.decode(data)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise RouterError(400, f"the body must be a JSON object: {error}") from None

    @property
    def needs_prefill(self) -> bool:
        """Beam search takes no KV, and a prompt that is cut to fit depends on `max_tokens`."""
        beams = self._is("use_beam_search", b"true")
        return not beams and not self._is("truncate_prompt_tokens", b"-1")

    def for_prefill(self, transfer_id: str) -> bytes:
        fields = {key: value for key, value in self._fields.items() if key not in _ONLY_FOR_DECODE}
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer_id}
        fields |= {"max_tokens": 1, "stream": False, "kv_transfer_params": params}
        with contextlib.suppress(KeyError, IndexError, msgspec.DecodeError):
            # Of several prompts, only the first one's KV moves.
            if bytes(first := _ITEMS.decode(fields["prompt"])[0]).startswith((b'"', b"[")):
                fields["prompt"] = first
        return msgspec.json.encode(fields)

    def for_decode(self, params: dict[str, Any]) -> bytes:
        """A client's own params never pass: they would name a host for a daemon to dial."""
        return msgspec.json.encode(self._fields | {"kv_transfer_params": params})

    def _is(self, key: str, value: bytes) -> bool:
        return key in self._fields and bytes(self._fields[key]) == value


def params_in(reply: bytes) -> dict[str, Any]:
    """What prefill's reply has for decode."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        if params := msgspec.json.decode(reply, type=_Reply).kv_transfer_params:
            return params
    raise RouterError(
        502, "the prefill server gave no kv_transfer_params; start it with --kv-transfer-config"
    )
