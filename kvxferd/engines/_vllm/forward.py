"""Turns the hooks of one forward pass into a step's layer signals and gate windows."""

from collections.abc import Mapping
from types import SimpleNamespace

from vllm.forward_context import get_forward_context, is_forward_context_available

import kvxferd
from kvxferd._core.hints import ATTENTION_END, ATTENTION_START, HINTS_PER_LAYER, WRITTEN


class Hints:
    """What a layer's hooks give the step."""

    __slots__ = "end", "start", "written"

    def __init__(self, number: int, written_before_hook: bool) -> None:
        layer = number * HINTS_PER_LAYER
        self.written, self.end = layer | WRITTEN, layer | ATTENTION_END
        self.start = (self.written if written_before_hook else layer) | ATTENTION_START


Layers = Mapping[str, Hints]


class Forward:
    """A layer whose hooks do not fire, as in a replayed graph, counts as written at the end."""

    def __init__(
        self, engine: kvxferd.Engine, layers: Layers, chunks: list[tuple[int, int, int]]
    ) -> None:
        self._layers = layers
        self._step = engine.step(chunks, metadata=_dp_counts()).__enter__()
        self._give = self._step._hints()
        self._unwritten: Hints | None = None  # the layer between its hooks, until it is signalled

    def before_attention(self, name: str) -> None:
        self._unwritten = None
        if (layer := self._layers.get(name)) is not None:
            self._give(layer.start)
            if not layer.start & WRITTEN:
                self._unwritten = layer

    def cache_written(self, name: str) -> None:
        """vllm-ascend's hook. Some backends give no name, and mean the layer that they are in."""
        if (layer := self._layers.get(name) if name else self._unwritten) is not None:
            self._give(layer.written)
            if layer is self._unwritten:
                self._unwritten = None

    def after_attention(self, name: str) -> None:
        if (layer := self._layers.get(name)) is not None:
            self._give(layer.end | WRITTEN if layer is self._unwritten else layer.end)
        self._unwritten = None

    def end(self, finished: bool) -> None:
        self._step.__exit__(None if finished else RuntimeError, None, None)


def _dp_counts() -> object:
    dp = get_forward_context().dp_metadata if is_forward_context_available() else None
    return dp and SimpleNamespace(dp_token_counts=dp.num_tokens_across_dp_cpu)
