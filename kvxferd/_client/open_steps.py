"""The steps that are open in this process, for `kvxferd.gate.record_attention_compute_start`."""

import os
import threading
from collections.abc import Callable

Listener = Callable[[object | None], None]

_threads: dict[Listener, int] = {}  # the thread that entered each step
os.register_at_fork(after_in_child=_threads.clear)


def add(listener: Listener) -> None:
    _threads[listener] = threading.get_ident()


def discard(listener: Listener) -> None:
    _threads.pop(listener, None)


def attention_started(gate: object | None) -> None:
    """Tells the steps that this thread entered. If it entered none, it computes for all of them."""
    known, thread = _threads.copy(), threading.get_ident()
    for listener in [step for step, owner in known.items() if owner == thread] or known:
        listener(gate)
