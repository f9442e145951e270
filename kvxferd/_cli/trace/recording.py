"""Records what a running daemon does."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvxferd._cli.errors import CommandError
from kvxferd._cli.operator.ask import ask
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import operator as messages

# In the order of SpanKind in native/dataplane/common/trace.h.
KINDS = ("step", "attention", "load", "save", "send", "receive", "to host", "to device")
SPANS_MAX = 1_000_000
_JOIN_SECONDS = 20e-6  # copies of one layer that follow each other this closely are one span
_LAST_SPANS_SECONDS = 2.0  # how long Ctrl-C waits for what the daemon still holds


@dataclass(slots=True)
class Span:
    kind: str
    layer: int  # the model's global number; a step has none
    size: int
    began: float  # time.monotonic()
    ended: float


@dataclass
class TracedRank:
    desc: RankDescriptor
    spans: list[Span] = field(default_factory=list)  # by their beginnings, once recorded

    @property
    def title(self) -> str:
        rank = self.desc.rank
        title = f"{self.desc.model} ({self.desc.name}) tp={rank.tp} pp={rank.pp} dp={rank.dp}"
        return "".join(c if c.isprintable() else "?" for c in title)


class Recording:
    def __init__(self) -> None:
        self.began = 0.0
        self.dropped = 0
        self.ranks: dict[int, TracedRank] = {}
        self._count = 0
        self._interrupted_at = math.inf
        self._latest: dict[tuple[int, int, int], Span] = {}

    def record(self, socket: str, seconds: float, on_start: Callable[[], object]) -> None:
        """Ctrl-C ends it early, and keeps what there is."""
        try:
            with contextlib.suppress(KeyboardInterrupt), self._interrupt_deferred():
                self._listen(socket, seconds, on_start)
        except CommandError:
            if self._interrupted_at == math.inf:
                raise
        for rank in self.ranks.values():
            rank.spans.sort(key=lambda span: span.began)

    def _listen(self, socket: str, seconds: float, on_start: Callable[[], object]) -> None:
        asked_at = time.monotonic()
        for answer in ask(socket, messages.Record(messages.OPERATOR_VERSIONS, seconds)):
            match answer:
                case messages.Recording(began):
                    self.began = began
                    on_start()
                case messages.Traced(attached, desc):
                    self.ranks[attached] = TracedRank(desc)
                case messages.Spans(rows, dropped, elapsed):
                    self.dropped += dropped
                    for kind, attached, layer, size, began_ns, ended_ns in rows:
                        self._add(kind, attached, layer, size, began_ns / 1e9, ended_ns / 1e9)
                    if asked_at + elapsed >= self._interrupted_at:
                        return
                case _:
                    return

    @contextlib.contextmanager
    def _interrupt_deferred(self) -> Iterator[None]:
        """The first Ctrl-C raises only when its time is up, or with a second one."""
        abort = signal.default_int_handler
        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or signal.getsignal(signal.SIGINT) is not abort:
            yield
            return

        def defer(*_: object) -> None:
            self._interrupted_at = time.monotonic()
            signal.signal(signal.SIGINT, abort)
            signal.setitimer(signal.ITIMER_REAL, _LAST_SPANS_SECONDS)

        on_alarm = signal.signal(signal.SIGALRM, abort)
        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, abort)
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, on_alarm)

    def _add(self, kind: int, id: int, layer: int, size: int, began: float, ended: float) -> None:
        rank = self.ranks.get(id)
        if rank is None or kind >= len(KINDS) or ended < self.began:
            return
        began = max(began, self.began)
        last = self._latest.get((kind, id, layer)) if size else None
        if last is not None and began <= last.ended + _JOIN_SECONDS:
            last.began, last.ended = min(last.began, began), max(last.ended, ended)
            last.size += size
        elif self._count < SPANS_MAX:
            span = Span(KINDS[kind], rank.desc.first_layer + layer, size, began, max(began, ended))
            self._latest[kind, id, layer] = span
            self._count += 1
            rank.spans.append(span)
        else:
            self.dropped += 1
