"""Brings signals to the event loop, such that a late one cannot cut the exit short."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Mapping


def handle_for_good(handlers: Mapping[signal.Signals, Callable[[], None]]) -> None:
    """Call it before any other Python thread starts: they inherit that these signals are blocked.

    With `loop.add_signal_handler`, the default action is back as soon as the loop closes.
    """
    loop = asyncio.get_running_loop()

    def relay() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while True:
                loop.call_soon_threadsafe(handlers[signal.Signals(signal.sigwait(handlers))])

    signal.pthread_sigmask(signal.SIG_BLOCK, handlers)
    threading.Thread(target=relay, daemon=True).start()
