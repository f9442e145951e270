"""One forward pass of the engine."""

from collections.abc import Callable
from types import TracebackType
from typing import Any

from kvxferd._client import open_steps
from kvxferd._client.device_threads import DeviceThreads
from kvxferd._client.metadata.batch import Batch
from kvxferd._client.metadata.handover import Handover
from kvxferd._client.open_transfers import OpenTransfers
from kvxferd._client.readers import Reader
from kvxferd._client.signals import OpenStep, Signals
from kvxferd._core import checks
from kvxferd._core.errors import Failure, Reason


class Step:
    """A context manager around a forward pass; `Engine.step` makes one.

    Leaving the block marks every layer as written, so leave it only when the step's writes are
    finished or queued on the current stream. Leaving it by an exception fails the step's transfers.
    """

    def __init__(
        self,
        open_transfers: OpenTransfers,
        signals: Signals,
        device_threads: DeviceThreads,
        handover: Handover,
        layers: range,
        batch: Batch,
    ) -> None:
        self._open_transfers = open_transfers
        self._signals = signals
        self._device_threads = device_threads
        self._layers = layers
        self._handover = handover
        self._chunks = batch.chunks
        self._tables = batch.tables
        self._dp_counts = batch.dp_tokens, batch.dp_is_decode
        self._readers: list[Reader] = []
        self._open: OpenStep | None = None
        self._used = False
        # For record_attention_compute_start(), which names no layer.
        self._gates: list[object | None] = []
        self._named_by_engine = False

    def __enter__(self) -> "Step":
        with self._open_transfers.lock:
            if self._used:
                raise RuntimeError("a step can be entered only once")
            self._signals.check_room()
            reached = self._reach()
            self._used = True
            self._readers = [reader for reader, _ in reached]
            reaches = [(reader._handle, tokens) for reader, tokens in reached]
            computed = [chunk for chunk in self._chunks if chunk[2] > 0]
            self._open = step = self._signals.begin(computed, reaches, len(self._layers))
            tokens = sum(new for _, _, new in computed)
            self._device_threads.timeline.begin_step(step.number, tokens, *self._dp_counts)
        open_steps.add(self._attention_recorded)
        if step.signaller is not None and self._device_threads.synchronous:
            fast = step.signaller.fast_layer_written(self._layers.start, self.layer_written)
            vars(self)["layer_written"] = fast
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        vars(self).pop("layer_written", None)
        open_steps.discard(self._attention_recorded)
        step, self._open = self._open, None
        if step is None or self._open_transfers.connection.inherited:
            return
        # An exception's text may quote a prompt, so only its type travels.
        problem = None if kind is None else f"raised {kind.__name__}"
        stream = 0
        try:
            stream = self._device_threads.current_stream()
        except BaseException as raised:
            problem = f"raised {type(raised).__name__}"
            raise
        finally:
            mark = self._device_threads.timeline.end_step(stream, step.number)
            self._end(step, mark or 0, "was only captured" if mark is None else problem)

    def layer_written(self, layer: int) -> None:
        """Says that tokens [0, cached + new) of this layer are final once the current stream has
        got this far. Never blocks.

        Layers may come in any order, and may be left out. Where the engine's own code signals, this
        only checks its argument.
        """
        index, step = self._checked(layer)
        if step.signaller is not None:
            self._device_threads.timeline.layer_written(
                self._device_threads.current_stream(), step.signaller, index
            )

    def attention_start(self, layer: int) -> None:
        """Opens this layer's window for gated copies when the current stream gets here."""
        index, step = self._checked(layer)
        self._named_by_engine = True
        self._device_threads.timeline.attention(
            self._device_threads.current_stream(), step.number, index, True
        )

    def attention_end(self, layer: int) -> None:
        """Closes that window, ahead of a collective. Without it, it lasts until the next one."""
        index, step = self._checked(layer)
        self._device_threads.timeline.attention(
            self._device_threads.current_stream(), step.number, index, False
        )

    def _hints(self) -> Callable[[int], None]:
        """The three calls above in one, unchecked: give it `index * HINTS_PER_LAYER` plus hints."""
        _, step = self._checked(self._layers[0])
        self._named_by_engine, device_threads = True, self._device_threads
        return device_threads.timeline.fast_hints(
            step.signaller, step.number, device_threads.current_stream
        )

    def _attention_recorded(self, gate: object | None) -> None:
        """Each record stands for the next layer. But an engine that resets its gate for each layer
        may record on it twice."""
        step, gates = self._open, self._gates
        repeated = len(gates) > 1 and gate is gates[-1] and gate is not gates[0]
        if step is None or self._named_by_engine or repeated or len(gates) == len(self._layers):
            return
        gates.append(gate)
        stream = self._device_threads.current_stream()
        self._device_threads.timeline.attention(stream, step.number, len(gates) - 1, True)

    def _reach(self) -> list[tuple[Reader, int]]:
        """The sends and saves in this step, and how many tokens of each it makes final."""
        open_transfers = self._open_transfers
        sends = [
            (slot, send, min(cached + new, send._tokens))
            for slot, cached, new in self._chunks
            if (send := open_transfers.slots.get(slot)) is not None
        ]
        for slot, cached, new in self._chunks if sends else ():
            if slot in open_transfers.slots:
                open_transfers.slots[slot]._check_step(cached + new)
        if sends:
            self._handover.cover(sends, self._tables)
        self._tables = None  # which holds the engine's tensors
        for _, send, tokens in sends:
            if tokens == send._tokens:
                send._release_slot()
        reached: list[tuple[Reader, int]] = [(send, tokens) for _, send, tokens in sends]
        if open_transfers.saves:
            for slot, cached, new in self._chunks:
                for save in list(open_transfers.saves.get(slot, ())):
                    if (final := save._enter_step(cached, new)) is not None:
                        reached.append((save, final))
        return reached

    def _end(self, step: OpenStep, mark: int, problem: str | None) -> None:
        with self._open_transfers.lock:
            if problem is not None:
                failure = Failure(Reason.STEP_FAILED, f"the sender's step {problem}")
                for reader in self._readers:
                    self._open_transfers.abort(reader, failure)
            self._signals.end(step, mark)

    def _checked(self, layer: Any) -> tuple[int, OpenStep]:
        """The layer's number from the rank's first."""
        step, layers = self._open, self._layers
        if step is None:
            raise RuntimeError("the step is not open: call this inside its `with` block")
        return checks.integer("layer", layer, layers[0], layers[-1]) - layers[0], step
