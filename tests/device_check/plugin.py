"""Has pytest run the device tests only, and note each in a journal that outlasts a crash."""

import faulthandler
import os
from pathlib import Path

import pytest

from device_check import journal
from device_check.selection import FIXTURES, has_library

# A real device cannot run these, and they would not get as far as a skip.
ONLY_FOR_THE_TEST_DEVICE = {
    "test_bad_memory_is_an_error": "a real device may fault on a copy that is out of bounds",
    "test_a_fault_ends_a_wait": "a real device cannot be made to fail",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--checked-device", choices=["cuda", "npu", "test"])
    parser.addoption("--journal", type=Path)
    parser.addoption("--seconds-per-test", type=float)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Check(config))


class _Check:
    def __init__(self, config: pytest.Config) -> None:
        self._device = config.getoption("--checked-device")
        self._journal = config.getoption("--journal")
        self._seconds = config.getoption("--seconds-per-test")
        self._stderr = os.dup(2)  # before a test's output is captured
        faulthandler.enable(self._stderr)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        known = journal.read(self._journal)
        chosen = [item for item in items if self._is_on_the_device(item)]
        chosen.sort(key=lambda item: "late_device" in item.fixturenames)  # the likeliest to hang
        for item in chosen:
            if item.nodeid not in known:
                journal.note(self._journal, item.nodeid, journal.NOT_RUN)
        items[:] = [
            item
            for item in chosen
            if item.nodeid not in known or known[item.nodeid].state == journal.NOT_RUN
        ]

    def _is_on_the_device(self, item: pytest.Item) -> bool:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        transport = parameters.get("transport", "")
        if transport == "mooncake":  # the host need not have it
            return False
        if transport.startswith("direct-") and not has_library(transport.removeprefix("direct-")):
            return False
        kind = "cuda" if self._device == "test" else self._device
        if self._device == "test" and "torch_device" in parameters:  # it has no torch operators
            kind = "cpu"
        return any(parameters.get(name) == kind for name in FIXTURES)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Function) -> None:
        journal.note(self._journal, item.nodeid, journal.RUNNING)
        # Unlike a timer in Python, this ends a test that hangs while it holds the GIL.
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._stderr)
        if self._device != "test" and item.originalname in ONLY_FOR_THE_TEST_DEVICE:
            pytest.skip(journal.HARDWARE + ONLY_FOR_THE_TEST_DEVICE[item.originalname])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup":
            self._reports = []
        self._reports.append(report)
        if report.failed:  # at once, since the teardown may hang
            journal.note(self._journal, report.nodeid, journal.RUNNING, self._failures())
        if report.when == "teardown":
            journal.note(self._journal, report.nodeid, *self._outcome())

    def _failures(self) -> str:
        return "\n".join(r.longreprtext + r.capstderr for r in self._reports if r.failed)

    def _outcome(self) -> tuple[str, str]:
        if failures := self._failures():
            return journal.FAILED, failures
        for report in self._reports:
            if report.skipped:
                reason = report.longrepr[2].removeprefix("Skipped: ")
                by_hardware = reason.startswith(journal.HARDWARE)
                state = journal.SKIPPED if by_hardware else journal.FAILED
                return state, reason.removeprefix(journal.HARDWARE)
        return journal.PASSED, ""
