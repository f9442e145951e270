"""One forward pass of the engine."""

import os
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from kvxferd import _native
from kvxferd._client.cache import AttachedCache
from kvxferd._client.metadata.batch import Batch
from kvxferd._client.metadata.extend import extend_sends
from kvxferd._client.open_transfers import TransferState
from kvxferd._client.session import Session
from kvxferd._client.signals import OpenStep
from kvxferd._core import checks
from kvxferd._core.errors import Failure, Reason
from kvxferd._core.prefix.hits import key_tokens

# For each open step in this process: its listener for the gate, and the thread that entered it.
_listeners: dict[Callable[[object | None], None], int] = {}
os.register_at_fork(after_in_child=_listeners.clear)


class Step(_native.LayerHooks):
    """A context manager around a forward pass; `Engine.step` makes one.

    Leaving the block marks every layer as written, so leave it only when the step's writes are
    finished or queued on the current stream. Leaving it by an exception fails the step's transfers.

    It has three calls for each layer. They never block, and take effect when the current stream has
    got this far. For speed they are in C, in native/bindings/layer_hooks.h.

    - `layer_written(layer)`: tokens [0, cached + new) of this layer are final. Layers may come in
      any order, and may be left out. Where the engine's own code signals, it only checks `layer`.
      On a CPU, a layer of few bytes may wait 10 ms for others to go with.
    - `attention_start(layer, *, written=False)` opens this layer's window for gated copies.
    - `attention_end(layer, *, written=False)` closes that window, ahead of a collective. Without
      it, the window lasts until the next one.

    `written=True` is `layer_written` first, for the price of one call.
    """

    def __init__(self, session: Session, cache: AttachedCache, batch: Batch) -> None:
        self._transfers, self._signals = session.transfers, session.signals
        self._readback = session.readback
        self._cache, self._layers = cache, cache.shape.layers
        self._chunks, self._tables = batch.chunks, batch.tables
        self._dp_counts = batch.dp_tokens, batch.dp_is_decode
        self._readers: list[TransferState] = []  # its sends and saves
        self._open: OpenStep | None = None
        self._used = False
        self._gates: list[object | None] = []  # from record_attention_compute_start(), by layer

    def __enter__(self) -> "Step":
        cache, first, count = self._cache, self._layers.start, len(self._layers)
        with self._transfers.lock:
            if self._used:
                raise RuntimeError("a step can be entered only once")
            self._signals.check_room()
            reached = self._reach_sends()
            if self._transfers.saves:
                reached += self._reach_saves()
            self._used, self._tables = True, None  # they hold the engine's tensors
            reaches, computed, tokens = [], [], 0
            for reader, reach in reached:
                self._readers.append(reader)
                reaches.append((reader.handle, reach))
            for chunk in self._chunks:
                if chunk[2] > 0:
                    computed.append(chunk)
                    tokens += chunk[2]
            self._open = step = self._signals.begin(computed, reaches, count)
            cache.timeline.begin_step(step.number, tokens, *self._dp_counts)
        _listeners[self._gate_recorded] = threading.get_ident()
        _native.open_hooks(
            self, cache.timeline, step.signaller, step.number, first, count, cache.current_stream
        )
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _native.close_hooks(self)
        _listeners.pop(self._gate_recorded, None)
        step, self._open = self._open, None
        if step is None or self._transfers.connection.inherited:
            return
        # An exception's text may quote a prompt, so only its type travels.
        problem = None if kind is None else f"raised {kind.__name__}"
        stream = 0
        try:
            stream = self._cache.current_stream()
        except BaseException as raised:
            problem = f"raised {type(raised).__name__}"
            raise
        finally:
            sequence = self._cache.timeline.end_step(stream, step.number)
            self._end(step, sequence or 0, "was only captured" if sequence is None else problem)

    def _reach_sends(self) -> list[tuple[TransferState, int]]:
        """The sends in this step, and how many tokens of each it makes final."""
        transfers, shape, reached = self._transfers, self._cache.shape, []
        for slot, cached, new in self._chunks:
            if (send := transfers.sends.get(slot)) is not None:
                if shape.has_state and cached + new > send.tokens:
                    raise ValueError(
                        f"the step takes {send.id!r} to {cached + new} tokens, and its send needs "
                        f"the recurrent state at {send.tokens}"
                    )
                reached.append((send, min(cached + new, send.tokens)))
        if self._tables is not None:
            extend_sends(transfers, self._readback, reached, self._tables)
        else:
            for send, tokens in reached:
                shape.check_covers(send.tables, tokens, send.tokens, send.id, send.promised_blocks)
        for send, tokens in reached:
            if tokens == send.tokens:
                transfers.release_slot(send)
        return reached

    def _reach_saves(self) -> list[tuple[TransferState, int]]:
        transfers, reached = self._transfers, []
        for slot, cached, new in self._chunks:
            for save in list(transfers.saves.get(slot, ())):
                tokens = cached + new - save.first_block * key_tokens(save.shape.layout)
                # The blocks may hold other KV by now, and a miss beats a wrong hit.
                if cached < save.reached or (save.ends_with_state and tokens > save.tokens):
                    cause = "started over" if cached < save.reached else "went past its state"
                    transfers.abort(save, Failure(Reason.CANCELLED, f"its slot's request {cause}"))
                    continue
                save.reached, tokens = cached + new, min(tokens, save.tokens)
                if tokens == save.tokens:
                    transfers.release_slot(save)
                reached.append((save, max(tokens, 0)))
        return reached

    def _end(self, step: OpenStep, sequence: int, problem: str | None) -> None:
        with self._transfers.lock:
            if problem is not None:
                failure = Failure(Reason.STEP_FAILED, f"the sender's step {problem}")
                for reader in self._readers:
                    self._transfers.abort(reader, failure)
            self._signals.end(step, sequence)

    def _gate_recorded(self, gate: object | None) -> None:
        """Each record stands for the next layer, unless the engine names its layers itself. But an
        engine that resets its gate for each layer may record on it twice."""
        step, gates = self._open, self._gates
        repeated = len(gates) > 1 and gate is gates[-1] and gate is not gates[0]
        if step is None or repeated or len(gates) == len(self._layers):
            return
        if not _native.attention_has_started(self):
            gates.append(gate)
            stream = self._cache.current_stream()
            self._cache.timeline.attention(stream, step.number, len(gates) - 1, True)

    def _checked(self, layer: Any, *, written: Any = False) -> tuple[int, bool]:
        """The calls for each layer come here with anything but an open step's plain int."""
        if self._open is None:
            raise RuntimeError("the step is not open: call this inside its `with` block")
        if not isinstance(written, bool):
            raise ValueError(f"written must be True or False, not {checks.brief(written)}")
        return checks.integer("layer", layer, self._layers[0], self._layers[-1]), written


def attention_started(gate: object | None) -> None:
    """Tells the steps that this thread entered. If it entered none, it computes for all of them."""
    known, thread = _listeners.copy(), threading.get_ident()
    for listener in [step for step, owner in known.items() if owner == thread] or known:
        listener(gate)
