"""The connector's own options."""

from typing import Annotated, Any

import msgspec

from kvxferd._core import limits
from kvxferd._core.address import DEFAULT_SOCKET, Address

_READ_BY_VLLM_ASCEND = ("prefill", "decode")


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`kv_connector_extra_config`; docs/vllm.md explains each."""

    socket: str = DEFAULT_SOCKET
    model: str | None = None
    prefix_pool: bool | None = None
    sources: Annotated[list[str], msgspec.Meta(max_length=limits.SOURCES_MAX)] = []
    bootstrap: str | None = None
    bootstrap_ranks: Annotated[int, msgspec.Meta(ge=1, le=limits.RANKS_MAX)] | None = None
    daemon_wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 60
    sender_timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)] | None = None
    receiver_timeout_seconds: Annotated[float, msgspec.Meta(ge=2, le=3600)] | None = None


def parse_options(given: dict[str, Any]) -> Options:
    try:
        ours = {key: value for key, value in given.items() if key not in _READ_BY_VLLM_ASCEND}
        options = msgspec.convert(ours, Options)
        for source in options.sources:
            Address.parse_dialable(source)
        if options.bootstrap is not None:
            Address.parse(options.bootstrap)
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(
            f"kvxferd: kv_connector_extra_config: {error}. "
            f"Its keys are {', '.join(Options.__struct_fields__)}"
        ) from None
    return options
