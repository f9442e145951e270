"""Names pictures, videos and sounds by the tensors that the model gets.

vLLM's own identifier will not do: a client may choose it, and otherwise it depends on the path of
the model.
"""

import weakref
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from blake3 import blake3  # which vLLM needs too

from kvxferd.engines._naming.names import add_tensor, as_text

_KEPT_MAX = 65536


class _Seen(NamedTuple):
    data: "weakref.ref[Any]"
    digest: bytes
    reused: bool


class Media:
    def __init__(self) -> None:
        self._seen: OrderedDict[str, _Seen] = OrderedDict()  # by vLLM's identifier

    def digest(self, feature: Any) -> bytes | None:
        """None where the scheduler is not given the contents, as with a cache in shared memory."""
        data = feature.data
        if not data or feature.is_metadata_only or "address" in data:
            return None
        seen = self._seen.pop(feature.identifier, None)
        if seen is None or seen.data() is not data:  # vLLM's cache gives the same object again
            digest = blake3(feature.modality.encode())
            for key in sorted(data):
                _add(digest, [key, data[key].data])
            reused = seen is not None and (seen.reused or seen.digest != digest.digest())
            seen = _Seen(weakref.ref(data), digest.digest(), reused)
        self._seen[feature.identifier] = seen
        if len(self._seen) > _KEPT_MAX:
            self._seen.popitem(last=False)
        return seen.digest

    def was_reused(self, feature: Any) -> bool:
        """Whether its identifier has meant other contents, which vLLM's caches may still hold."""
        return self._seen[feature.identifier].reused


def placed(feature: Any, name: bytes) -> bytes:
    """That name, with where the item is in its prompt."""
    place, digest = feature.mm_position, blake3(name)
    _add(digest, [place.offset, place.length, place.is_embed])
    return bytes(digest.digest())


def _add(digest: Any, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        add_tensor(digest, value)
    elif isinstance(value, list | tuple):
        digest.update(f"[{len(value)}]".encode())
        for entry in value:
            _add(digest, entry)
    else:
        digest.update(f"{as_text(value.tolist() if hasattr(value, 'tolist') else value)},".encode())
