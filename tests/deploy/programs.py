"""Finds and runs other projects' programs."""

import contextlib
import os
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from kvxferd._cli.launch import die_with_parent

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"
_FOLDERS = ("build/kubernetes/bin", ".venv-vllm/bin")
_START_SECONDS = 100


def program(name):
    path = os.pathsep.join([os.environ["PATH"], *(str(ROOT / folder) for folder in _FOLDERS)])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def run(name, *arguments, check=True, **options):
    command = [program(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def own_loopback():
    """An address in 127/8 that no other test uses, for servers that cannot take port 0."""
    return "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))


def patiently(condition, what="the start"):
    """Waits through refused connections, for longer than our own daemon would need."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)


@contextlib.contextmanager
def server(folder, name, *arguments, **options):
    """Yields a check that fails, with the log, once the server has ended."""
    log_path = folder / f"{name}.log"
    command = [program(name), *map(str, arguments)]
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, cwd=folder, stdout=log, stderr=log, preexec_fn=die_with_parent, **options
        )

    def running():
        assert process.poll() is None, log_path.read_text()[-3000:]
        return True

    try:
        yield running
    finally:
        process.kill()
        process.wait()
