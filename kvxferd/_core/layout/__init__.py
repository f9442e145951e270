"""The shape of a KV cache, and which part of it a rank holds."""
