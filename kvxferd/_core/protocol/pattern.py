"""The made-up KV that any daemon sends on request, so that `kvxferd doctor` can time a link.

Another layout or content needs another model name.
"""

import hashlib

from kvxferd._core.layout.layout import Layout

MODEL = "kvxferd/pattern@1"
LAYOUT = Layout.attention(layers=8, kv_heads=8, head_dim=128, block_size=16)
PLANES = [(layer, plane) for layer in range(LAYOUT.layers) for plane in ("k", "v")]
BLOCK_BYTES = 32 << 10  # of one plane
BLOCKS_MAX = 128
PERIOD = 3  # after so many blocks, a plane repeats itself


def content(layer: int, plane: str) -> bytes:
    """One period."""
    return hashlib.shake_128(f"{layer} {plane}".encode()).digest(PERIOD * BLOCK_BYTES)
