"""Runs a private daemon as a child process, for the demo, the doctor, benchmarks and tests."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from kvxferd._cli.errors import CommandError
from kvxferd._daemon.config.source import without_config

_START_SECONDS = 30.0
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class ChildError(CommandError):
    """A child process has failed."""


def die_with_parent() -> None:
    """So that killing the command, even with SIGKILL, leaves no child behind."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class LocalDaemon(contextlib.AbstractContextManager["LocalDaemon"]):
    """Listens on free loopback ports, unless `settings` (top-level config keys) say otherwise."""

    def __init__(self, directory: Path, name: str, **settings: Any) -> None:
        self.socket = str(directory / f"{name}.sock")
        self.log_path = directory / f"{name}.log"
        self._config_path = directory / f"{name}.yaml"
        self._config = {
            "socket": self.socket,
            "listen": "127.0.0.1:0",
            "drain_timeout_seconds": 0,
            "metrics": {"listen": "127.0.0.1:0"},
            "log": {"format": "json"},
            **settings,
        }
        self.start()

    def start(self) -> None:
        """Starts it, or starts it again on the same port, and waits until it is ready."""
        self._config_path.write_text(yaml.safe_dump(self._config))
        command = [sys.executable, "-m", "kvxferd", "serve", "--config", self._config_path.name]
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self._config_path.parent,
                env=without_config(os.environ),
                stdin=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for our caller, which then stops us in order
                preexec_fn=die_with_parent,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not (ready := [line for line in self.log() if line["message"] == "ready"]):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                said = self.log_path.read_text().strip()
                raise ChildError(f"a daemon did not start in the temporary folder (TMPDIR): {said}")
            time.sleep(0.01)
        self.address: str = ready[0]["listen"]
        self.metrics_address: str = ready[0]["metrics"]
        self._config["listen"] = self.address

    def log(self) -> list[dict[str, Any]]:
        lines = self.log_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def __exit__(self, *exception: object) -> None:
        self.stop()


@contextlib.contextmanager
def private_daemon(**settings: Any) -> Iterator[LocalDaemon]:
    with (
        tempfile.TemporaryDirectory(prefix="kvxferd-") as folder,
        LocalDaemon(Path(folder), "private", **settings) as daemon,
    ):
        yield daemon
