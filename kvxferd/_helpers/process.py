"""A helper's main loop: builds one object, and calls its methods as the daemon says.

A line of JSON on stdin is `[number, method, arguments]`, and one on stdout `[number, problem,
result]`. Number 0 answers the start. Each method has a thread, so a slow one delays only itself,
or as many as the object's `threads` gives it.
"""

import ctypes
import functools
import json
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvxferd import _native

_PR_SET_PDEATHSIG = 1


class VendorError(Exception):
    """The text names the cause and, where there is one, the fix."""


class Staging:
    """The memory that the daemon shares with this process."""

    def __init__(self, fd: int) -> None:
        self.mapping = _native.Mapping(fd)
        self.view = view = memoryview(self.mapping)
        self.size = len(view)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        self.mapping.populate(0, self.size)


def main(target: str, settings: str) -> None:
    """`target` is "module:Class"."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining daemon still needs it
    answers, answering = os.fdopen(os.dup(1), "w", buffering=1), threading.Lock()
    os.dup2(2, 1)  # what libraries print must not mix with the answers
    subject: Any = None

    def answer(number: int, call: Callable[..., Any], arguments: list[Any]) -> None:
        try:
            line = json.dumps([number, None, call(*arguments)])
        except Exception as error:  # noqa: BLE001 - the daemon logs it, and ends this process
            problem = str(error) if isinstance(error, VendorError) else repr(error)
            line = json.dumps([number, problem, None])
        with answering:
            answers.write(f"{line}\n")

    def start() -> None:
        nonlocal subject
        subject = pkgutil.resolve_name(target)(**json.loads(settings))

    answer(0, start, [])
    counts: dict[str, int] = getattr(subject, "threads", {})
    threads = functools.cache(lambda method: ThreadPoolExecutor(counts.get(method, 1)))
    for number, method, arguments in map(json.loads, sys.stdin):
        threads(method).submit(answer, number, getattr(subject, method), arguments)
    os._exit(0)  # the libraries' own clean-up may wait for the network
