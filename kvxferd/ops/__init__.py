"""Operators that run inside an engine, on its torch tensors. This package needs torch."""

from kvxferd.ops._attention import prefill_attention
from kvxferd.ops._gather import gather_kv
from kvxferd.ops._prefetch import WeightPrefetcher, prefetch

__all__ = ["WeightPrefetcher", "gather_kv", "prefetch", "prefill_attention"]
