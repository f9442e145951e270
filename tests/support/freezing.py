"""SIGSTOP returns at once, and a process's other threads run on until one of them has taken it."""

import contextlib
import os
import signal
from pathlib import Path

from support.waiting import eventually


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: _is_stopped(pid), f"the stop of process {pid}")


@contextlib.contextmanager
def frozen(pid):
    try:
        freeze(pid)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
            os.kill(pid, signal.SIGCONT)


def _is_stopped(pid):
    try:
        stats = [task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/stat")]
    except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
        return False
    return {stat.rpartition(")")[2].split()[0] for stat in stats} == {"T"}
