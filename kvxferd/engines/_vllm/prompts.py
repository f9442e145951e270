"""Names a prompt by all that its KV is made from."""

import array
import hashlib

import msgspec
import torch
from vllm.v1.request import Request

from kvxferd.engines._vllm.settings import Settings


def prompt_name(request: Request, settings: Settings) -> tuple[bytes, dict[str, bytes]]:
    """A transfer's `tag` and `inputs`. Call it before the prompt is shortened."""
    return _tag(request), {}


def _tag(request: Request) -> bytes:
    """Engines of earlier releases compare this alone, so it must not change."""
    lora, ids = request.lora_request, array.array("i", request.prompt_token_ids or ()).tobytes()
    tag = hashlib.sha256(msgspec.msgpack.encode((ids, lora and lora.lora_name, request.cache_salt)))
    if request.prompt_embeds is not None:
        tag.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
    return tag.digest()
