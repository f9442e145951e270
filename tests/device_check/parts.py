"""Runs the check's parts, each in processes of its own and within a time limit."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from device_check import journal
from device_check.journal import FAILED, NOT_RUN, PASSED, RUNNING, SKIPPED, Entry
from device_check.wheels import ROOT

_KILL_SECONDS = 2  # a process that is stuck in a driver may never end
_SOME_FAILED, _NONE_CHOSEN = 1, 5  # pytest's exit statuses


@dataclass
class Part:
    name: str
    state: str = NOT_RUN
    seconds: float = 0
    status: int | None = None
    output: str = ""
    tests: dict[str, Entry] = field(default_factory=dict)


class Runner:
    def __init__(self, folder: Path, environment: Mapping[str, str], seconds: float) -> None:
        self._folder = folder
        self._environment = environment
        self._deadline = time.monotonic() + seconds
        self.stop = threading.Event()

    def python(self, name: str, seconds: float, *arguments: object) -> Part:
        began = time.monotonic()
        until = min(began + seconds, self._deadline)
        if began >= until or self.stop.is_set():
            return Part(name, output="The check's time was up.")
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *map(str, arguments)],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < until and not self.stop.wait(0.05):
                pass
            if (status := process.returncode) is None:
                _end(process)
            log.seek(0)
            output = log.read()
        took = time.monotonic() - began
        if status is None:
            output += f"\nIt was stopped after {took:.0f} s."
        elif status:
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            output += f"\nThe process ended {how}."
        return Part(name, PASSED if status == 0 else FAILED, took, status, output)

    def tests(self, file: Path, device: str, seconds: float, seconds_per_test: float) -> Part:
        """After a crash, a hang or a failure, a new process goes on with the next test.

        One fault can break a process's device for good. Each new process takes twice as many
        failures as the last, so that starting them cannot use up the time.
        """
        began, notes = time.monotonic(), self._folder / f"{file.stem}.jsonl"
        notes.unlink(missing_ok=True)
        pytest = ["-m", "pytest", file, "-q", "--tb=short", f"--rootdir={file.parent}"]
        pytest += [f"--config-file={ROOT}/pyproject.toml", "-p", "no:cacheprovider"]
        pytest += ["-p", "pytest_timeout", "--timeout=0", "-p", "no:faulthandler"]
        pytest += ["-p", "device_check.plugin", f"--checked-device={device}"]
        pytest += [f"--journal={notes}", f"--seconds-per-test={seconds_per_test}"]
        trouble, tests = "", {}
        for attempt in itertools.count():
            left = began + seconds - time.monotonic()
            run = self.python(file.name, left, *pytest, f"--maxfail={2**attempt}")
            before, tests = tests, journal.read(notes)
            new = {entry.state for test, entry in tests.items() if entry != before.get(test)}
            for test, entry in tests.items():
                if entry.state == RUNNING:
                    tests[test] = Entry(FAILED, f"{entry.text}\n{run.output}")
                    journal.note(notes, test, *tests[test])
            expected = (_SOME_FAILED,) if FAILED in new else (0, _NONE_CHOSEN)
            if RUNNING not in new and run.status not in expected:  # as at an import, or at its exit
                trouble += run.output
            if new <= {NOT_RUN} or all(entry.state != NOT_RUN for entry in tests.values()):
                break
        states = {entry.state for entry in tests.values()}
        fine = not trouble and states <= {PASSED, SKIPPED}
        took = time.monotonic() - began
        return Part(file.name, PASSED if fine else FAILED, took, run.status, trouble, tests)


def _end(process: subprocess.Popen[bytes]) -> None:
    """With SIGABRT first, on which Python prints where each thread is."""
    for number in (signal.SIGABRT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_KILL_SECONDS)
