"""The connector's own options."""

import re
from typing import Annotated, Any

import msgspec

import kvxferd

_READ_BY_VLLM_ASCEND = ("prefill", "decode")


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`kv_connector_extra_config`; docs/vllm.md explains each."""

    socket: str = "/run/kvxferd/kvxferd.sock"
    model: str | None = None
    prefix_pool: bool | None = None
    save_answers: bool = True
    sources: list[str] = []
    bootstrap: str | None = None
    bootstrap_ranks: Annotated[int, msgspec.Meta(ge=1, le=4096)] | None = None
    daemon_wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 60
    sender_timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)] | None = None
    reshard_state: bool = False
    draft_layers_last: bool | None = None
    receiver_timeout_seconds: Annotated[float, msgspec.Meta(ge=2, le=3600)] | None = None
    layerwise_proxies: list[str] = []
    layerwise_sources: list[str] = []


def parse_options(given: dict[str, Any]) -> Options:
    try:
        ours = {key: value for key, value in given.items() if key not in _READ_BY_VLLM_ASCEND}
        options = msgspec.convert(ours, Options)
        for sources in filter(None, (options.sources, options.layerwise_sources)):
            kvxferd.parse_sources(sources)
        if bool(options.layerwise_proxies) != bool(options.layerwise_sources):
            raise ValueError("set both layerwise_proxies and layerwise_sources, or neither")
        for proxy in options.layerwise_proxies:
            host_and_port(proxy)
        if options.bootstrap is not None:
            host_and_port(options.bootstrap)
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(
            f"kvxferd: kv_connector_extra_config: {error}. "
            f"Its keys are {', '.join(Options.__struct_fields__)}"
        ) from None
    return options


def host_and_port(listen: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[\w:.%-]+\]|\w[\w.-]*):(\d{1,5})", listen, re.ASCII)
    if match is None or int(match[2]) > 65535:
        raise ValueError(
            f"{listen!r} is not an address: write host:port, such as 10.0.0.1:8998 or [::1]:8998, "
            f"with a port up to 65535"
        )
    return match[1].strip("[]"), int(match[2])
