"""What a device goes without, and what it costs to wait for it."""

import math
import time
from collections.abc import Callable, Iterator

from kvxferd._cli.doctor.findings import Finding, fine, warning
from kvxferd._core.protocol.client import Fallback
from kvxferd._devices import Device

_SPINNING_SHARE = 0.5
_TELLING_SECONDS = 0.02  # a shorter wait is mostly the cost of its calls


def examine(device: Device, keep_busy: Callable[[], object]) -> Iterator[Finding]:
    """`keep_busy` queues some work on the current stream."""
    for row in device.fallbacks():
        fallback = Fallback(*row)
        yield warning(f"it goes without {fallback.title}: {fallback.cause}", fallback.fix)
    if device.native.synchronous:
        return
    keep_busy()
    event = device.native.record(device.current_stream())
    assert event is not None
    began, cpu_began = time.monotonic(), time.thread_time()
    event.wait(math.inf)
    cpu_seconds, seconds = time.thread_time() - cpu_began, time.monotonic() - began
    text = f"a wait of {seconds * 1e3:.1f} ms for an event took {cpu_seconds * 1e3:.1f} ms of CPU"
    if seconds >= _TELLING_SECONDS and cpu_seconds > _SPINNING_SHARE * seconds:
        fix = "Leave each rank three spare cores, and report this with the driver's version."
        yield warning(f"{text}, so waiting spins a core", fix)
    else:
        yield fine(text)
