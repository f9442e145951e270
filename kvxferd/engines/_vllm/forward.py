"""The step of one forward pass."""

from collections.abc import Mapping
from types import SimpleNamespace

from vllm.forward_context import get_forward_context, is_forward_context_available

import kvxferd

# By vLLM's name: the layer's number, and whether its KV is written before its attention starts.
Layers = Mapping[str, tuple[int, bool]]


def enter_step(engine: kvxferd.Engine, chunks: list[tuple[int, int, int]]) -> kvxferd.Step:
    """A layer whose hooks do not fire, as in a replayed graph, counts as written at the end."""
    dp = get_forward_context().dp_metadata if is_forward_context_available() else None
    counts = dp and SimpleNamespace(dp_token_counts=dp.num_tokens_across_dp_cpu)
    return engine.step(chunks, metadata=counts).__enter__()
