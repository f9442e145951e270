"""Turns the hooks of one forward pass into a step's layer signals and gate windows."""

from collections.abc import Mapping
from types import SimpleNamespace

from vllm.forward_context import get_forward_context, is_forward_context_available

import kvxferd

# By vLLM's name: the layer's number, and whether its KV is written before its attention starts.
Layers = Mapping[str, tuple[int, bool]]


class Forward:
    """A layer whose hooks do not fire, as in a replayed graph, counts as written at the end."""

    def __init__(
        self, engine: kvxferd.Engine, layers: Layers, chunks: list[tuple[int, int, int]]
    ) -> None:
        self._layers = layers
        self._step = engine.step(chunks, metadata=_dp_counts()).__enter__()
        self._unwritten: tuple[int, bool] | None = None  # between its hooks, until it is signalled

    def before_attention(self, name: str) -> None:
        self._unwritten = None
        if (layer := self._layers.get(name)) is not None:
            number, written = layer
            self._step.attention_start(number, written=written)
            if not written:
                self._unwritten = layer

    def cache_written(self, name: str) -> None:
        """vllm-ascend's hook. Some backends give no name, and mean the layer that they are in."""
        if (layer := self._layers.get(name) if name else self._unwritten) is not None:
            self._step.layer_written(layer[0])
            if layer is self._unwritten:
                self._unwritten = None

    def after_attention(self, name: str) -> None:
        if (layer := self._layers.get(name)) is not None:
            self._step.attention_end(layer[0], written=layer is self._unwritten)
        self._unwritten = None

    def end(self, finished: bool) -> None:
        self._step.__exit__(None if finished else RuntimeError, None, None)


def _dp_counts() -> object:
    dp = get_forward_context().dp_metadata if is_forward_context_available() else None
    return dp and SimpleNamespace(dp_token_counts=dp.num_tokens_across_dp_cpu)
