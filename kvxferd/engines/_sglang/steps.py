"""Turns SGLang's forward passes into steps, and its attention calls into layer signals."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import kvxferd
from kvxferd.engines._sglang.caches import Key

# Enters the step of a prefill batch. The metadata that it is given has the DP token counts.
Enter = Callable[[Any, SimpleNamespace], kvxferd.Step]


class Steps:
    """A layer whose attention is not seen, as in a replayed graph, counts as written at the end.
    So does recurrent state, and so do a draft model's layers, which have their own back end."""

    def __init__(
        self, engine: kvxferd.Engine, rank: kvxferd.Rank, numbers: Mapping[Key, int]
    ) -> None:
        self._engine, self._dp_size = engine, rank.dp_size
        self._numbers = {k.layer_id: n for k, n in numbers.items() if not (k.draft or k.state)}
        self._step: kvxferd.Step | None = None
        self.enter: Enter | None = None  # on prefill
        self.has_gated_copies: Callable[[], bool] = lambda: False  # of the prefix pool

    def forward(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """It runs on the forward stream, around the passes of the model and of its draft."""
        if batch is None or not (self.enter or self.has_gated_copies()):
            return original(batch, *args, **kwargs)
        counts = batch.global_num_tokens or ()  # only this rank's, unless the MLP needs them all
        metadata = SimpleNamespace(dp_token_counts=counts if len(counts) == self._dp_size else None)
        if self.enter:
            self._step = step = self.enter(batch, metadata)
        else:
            self._step = step = self._engine.step([], metadata).__enter__()
        failure = None
        try:
            return original(batch, *args, **kwargs)
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            self._step = None
            step.__exit__(failure, None, None)

    def attention(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """SGLang stores a layer's KV inside this call, or before it."""
        if (step := self._step) is None:
            return original(*args, **kwargs)
        layer = args[3] if len(args) > 3 else kwargs.get("layer")
        if (number := self._numbers.get(getattr(layer, "layer_id", -1))) is None:
            return original(*args, **kwargs)
        step.attention_start(number)
        output = original(*args, **kwargs)
        step.attention_end(number, written=True)
        return output
