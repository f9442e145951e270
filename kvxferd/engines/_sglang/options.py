"""The adapter's own options, and those of SGLang that it cannot serve."""

import os
from typing import Annotated, Any

import msgspec

import kvxferd

VARIABLE = "KVXFERD_SGLANG"

# By the field of SGLang's arguments: the value that we can serve.
_ONLY = {
    "attn_cp_size": 1,
    "dcp_size": 1,
    "disaggregation_decode_host_receive_threshold": 1,
    "disaggregation_enable_kv_checksum": False,  # it covers the padding, which we never send
    "dllm_algorithm": None,
    "elastic_ep_backend": None,
    "enable_hisparse": False,
    "enable_pd_role_switch": False,
    "enable_unified_memory": False,  # and so fused drafts, which wait for a load by CUDA events
}


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """docs/sglang.md explains each."""

    socket: str = msgspec.field(
        default_factory=lambda: os.environ.get("KVXFERD_SOCKET") or "/run/kvxferd/kvxferd.sock"
    )
    model: Annotated[str, msgspec.Meta(min_length=1, max_length=128)] | None = None
    sources: dict[str, list[str]] = {}
    daemon_wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 60


def read_options() -> Options:
    try:
        options = msgspec.json.decode(os.environ.get(VARIABLE) or "{}", type=Options)
        parse = kvxferd.parse_sources
        sources = {parse(key)[0]: parse(daemons) for key, daemons in options.sources.items()}
    except ValueError as error:
        raise ValueError(
            f"kvxferd: {VARIABLE}: {error}. It is a JSON object, and its keys are "
            f"{', '.join(Options.__struct_fields__)}"
        ) from None
    return msgspec.structs.replace(options, sources=sources)


def refuse_unsupported(args: Any) -> None:
    flags = [f"--{f.replace('_', '-')}" for f, only in _ONLY.items() if getattr(args, f) != only]
    if flags:
        raise ValueError(f"kvxferd cannot serve {' or '.join(flags)}: start without it")


def refuse_encoder_decoder(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ValueError("kvxferd cannot serve an encoder-decoder model: choose another back end")
