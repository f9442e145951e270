"""One forward pass of the engine."""

from collections.abc import Iterable
from types import TracebackType
from typing import Any

from kvxferd._client.ledger import Ledger
from kvxferd._client.signals import OpenStep, Signals
from kvxferd._client.transfer import Send
from kvxferd._core import checks, limits
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.messages import Chunk


class Step:
    """A context manager around a forward pass; `Engine.step` makes one.

    Leaving the block marks every layer as written, so leave it only when the step's writes are
    finished. Leaving it by an exception fails the step's transfers.
    """

    def __init__(self, ledger: Ledger, signals: Signals, layers: range, chunks: Any) -> None:
        self._ledger = ledger
        self._signals = signals
        self._layers = layers
        self._chunks = _checked_chunks(chunks)
        self._sends: list[Send] = []
        self._open: OpenStep | None = None
        self._used = False

    def __enter__(self) -> "Step":
        ledger = self._ledger
        with ledger.lock:
            if self._used:
                raise RuntimeError("a step can be entered only once")
            self._signals.check_room()
            reached = [
                (send, min(cached + new, send._tokens))
                for slot, cached, new in self._chunks
                if (send := ledger.slots.get(slot)) is not None
            ]
            for send, tokens in reached:
                send._check_covers(tokens)
            for send, tokens in reached:
                if tokens == send._tokens:
                    send._release_slot()
            self._used = True
            self._sends = [send for send, _ in reached]
            reaches = [(send._handle, tokens) for send, tokens in reached]
            computed = [chunk for chunk in self._chunks if chunk[2] > 0]
            self._open = self._signals.begin(computed, reaches, len(self._layers))
        if (signaller := self._open.signaller) is not None:
            fast = signaller.fast_layer_written(self._layers.start, self.layer_written)
            vars(self)["layer_written"] = fast
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        vars(self).pop("layer_written", None)
        with self._ledger.lock:
            step, self._open = self._open, None
            if step is None:
                return
            if kind is not None:
                # The exception's text may quote a prompt, so only its type travels.
                failure = Failure(Reason.STEP_FAILED, f"the sender's step raised {kind.__name__}")
                for send in self._sends:
                    self._ledger.abort(send, failure)
            self._signals.end(step)

    def layer_written(self, layer: int) -> None:
        """Says that tokens [0, cached + new) of this layer are final. Never blocks.

        Layers may come in any order, and may be left out. Where the engine's own code signals, this
        only checks its argument.
        """
        layer, step = self._checked(layer)
        if step.signaller is not None:
            step.signaller.signal(layer - self._layers.start)

    def attention_start(self, layer: int) -> None:
        """A timing hint. This version gates no copy, so it only checks its argument."""
        self._checked(layer)

    def attention_end(self, layer: int) -> None:
        """The end of the window that `attention_start` opened; likewise only a hint."""
        self._checked(layer)

    def _checked(self, layer: Any) -> tuple[int, OpenStep]:
        step = self._open
        if step is None:
            raise RuntimeError("the step is not open: call this inside its `with` block")
        return checks.integer("layer", layer, self._layers[0], self._layers[-1]), step


def _checked_chunks(rows: Iterable[Any]) -> list[Chunk]:
    chunks: dict[int, Chunk] = {}
    try:
        for row in rows:
            if len(row) != 3:
                raise TypeError
            slot, cached, new = row
            slot = checks.integer("a step's slot", slot, 0, limits.INT32_MAX)
            cached = checks.integer("a step's cached tokens", cached, 0, limits.INT32_MAX)
            new = checks.integer("a step's new tokens", new, 0, limits.INT32_MAX - cached)
            if slot in chunks:
                raise ValueError(f"slot {slot} is in the step twice")
            if len(chunks) == limits.STEP_CHUNKS_MAX:
                raise ValueError(f"a step holds at most {limits.STEP_CHUNKS_MAX} slots")
            chunks[slot] = (slot, cached, new)
    except TypeError:
        raise ValueError("a step is a list of (slot, tokens cached, tokens new)") from None
    return list(chunks.values())
