"""Names a prompt by all that its KV is made from, for a transfer and for the prefix pool."""

import array
import hashlib
import os
import secrets
from collections.abc import Iterable

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.utils import MROPE_POSITION_DELTA_KEY
from vllm.v1.request import Request

from kvxferd.engines._naming.names import add_tensor
from kvxferd.engines._vllm.media import placed
from kvxferd.engines._vllm.settings import Settings

_IDS = "the media id that {} goes by"


def prompt_name(request: Request, settings: Settings) -> tuple[bytes, dict[str, bytes]]:
    """A transfer's `tag` and `inputs`. Call it before the prompt is shortened."""
    inputs = {"version of the weights": settings.updates.weights}
    if request.lora_request is not None:  # the tag tells whether there is one
        inputs["LoRA adapter"] = settings.updates.loras.digest(request.lora_request)
    if request.prompt_embeds is not None:
        inputs["mask of the embeddings"] = _hash([bytes(request.prompt_is_token_ids or ())])
    if settings.config.model_config.multimodal_config is not None:
        inputs |= _media(request, settings)
    return _tag(request), inputs


def pool_keys(
    request: Request, settings: Settings, local_hit: bool, tokens: int | None = None
) -> list[bytes]:
    """For the leading blocks whose KV can be named, of so many tokens or else of the prompt.
    `local_hit`: vLLM's own cache supplies some.

    vLLM's hashes serve as far as the prompt is only tokens. Beyond, they go by paths and ids.
    """
    if not request.mm_features and MROPE_POSITION_DELTA_KEY in (request.kv_transfer_params or {}):
        return []  # prefill may have had media that this engine is not shown
    size, lora = settings.key_tokens, request.lora_request
    every = size // settings.caches.hash_block_size
    keys = request.block_hashes[every - 1 :: every][: (tokens or request.num_prompt_tokens) // size]
    only_tokens = not (lora or request.mm_features) and request.prompt_is_token_ids is None
    if not (only_tokens and _hashes_are_shared(settings)):
        keys = _by_contents(request, settings, keys, local_hit)
    if getattr(request.pooling_params, "extra_kwargs", None):  # such as token types
        return []
    salt = settings.updates.pool_salt
    return [salt + key for key in keys]


def _hashes_are_shared(settings: Settings) -> bool:
    """vLLM gives each process a random seed for a hash that is not cryptographic."""
    algorithm = settings.config.cache_config.prefix_caching_hash_algo
    return bool(algorithm.startswith("sha256")) or "PYTHONHASHSEED" in os.environ


def _by_contents(
    request: Request, settings: Settings, hashes: list[bytes], local_hit: bool
) -> list[bytes]:
    size, lora = settings.key_tokens, request.lora_request
    reach = size + settings.config.num_hash_lookahead_tokens  # the tokens that a block depends on
    loras, adapter = settings.updates.loras, b""
    if lora is not None:
        adapter = loras.known_digest(lora) or b""
        if not adapter or (local_hit and loras.was_replaced(lora)):
            return []
    embeds, mask = request.prompt_embeds, request.prompt_is_token_ids
    waiting = sorted(request.mm_features, key=lambda feature: -feature.mm_position.offset)
    plain = lora is None and mask is None and _hashes_are_shared(settings)
    keys: list[bytes] = []
    key = _hash([b"kvxferd1", adapter, (request.cache_salt or "").encode()])
    for block, own in enumerate(hashes):
        part, media = slice(block * size, block * size + reach), []
        while waiting and waiting[-1].mm_position.offset < part.stop:
            digest = settings.media.digest(feature := waiting.pop())
            if digest is None or settings.media.was_reused(feature):
                return keys
            media.append(placed(feature, digest))
        if plain := plain and not media:
            key = own
        else:
            tokens = array.array("i", request.all_token_ids[part]).tobytes()
            key = _hash([key, tokens, bytes(mask[part]) if mask else b"", *media])
            if embeds is not None:
                add_tensor(with_embeds := hashlib.sha256(key), embeds[part])
                key = with_embeds.digest()
        keys.append(key)
    return keys


def _media(request: Request, settings: Settings) -> dict[str, bytes]:
    """By contents where both sides have them, and else by vLLM's ids. A label is compared only
    if both sides give it, so each gives the other's label of ids, and its own only in need."""
    features, params = request.mm_features, request.kv_transfer_params or {}
    here, there = (
        ("decode", "prefill") if params.get("do_remote_prefill") else ("prefill", "decode")
    )
    if not features and here == "decode" and MROPE_POSITION_DELTA_KEY in params:
        return {}  # the router has left the media to prefill, on purpose
    ids = _hash(placed(f, (f.mm_hash or f.identifier).encode()) for f in features)
    digests = [digest for digest in map(settings.media.digest, features) if digest]
    if len(digests) < len(features):
        return {_IDS.format(here): ids, _IDS.format(there): ids}
    if here == "prefill" and any(map(settings.media.was_reused, features)):
        digests = [secrets.token_bytes(32) for _ in features]  # nobody knows which vLLM will use
    return {"media": _hash(map(placed, features, digests)), _IDS.format(there): ids}


def _hash(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(list(parts))).digest()


def _tag(request: Request) -> bytes:
    """Engines of release 0.1.0 compare this alone, so it must not change."""
    lora, ids = request.lora_request, array.array("i", request.prompt_token_ids or ()).tobytes()
    tag = hashlib.sha256(msgspec.msgpack.encode((ids, lora and lora.lora_name, request.cache_salt)))
    if request.prompt_embeds is not None:
        tag.update(request.prompt_embeds.contiguous().view(torch.uint8).numpy())
    return tag.digest()
