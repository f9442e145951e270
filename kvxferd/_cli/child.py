"""Calls the methods of an object in a child process: one line of JSON each way, over pipes."""

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from kvxferd._cli.launch import ChildError, die_with_parent

# The child takes our import path. With `-m` it would take the current folder, and in a clone that
# holds the package without its compiled part.
_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as c; c.serve(sys.argv[1])"


class Child(contextlib.AbstractContextManager["Child"]):
    """`target` is "module:Class". Building the object counts as a call; `result` waits for it."""

    def __init__(self, target: str, *arguments: Any, env: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, target, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        self.start("__init__", *arguments)

    def start(self, method: str, *arguments: Any) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `result` reports a child that has ended
            self.process.stdin.write(json.dumps([method, arguments]) + "\n")
            self.process.stdin.flush()

    def result(self) -> Any:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            raise ChildError(f"a child process ended with status {self.process.wait()}")
        succeeded, value = json.loads(line)
        if not succeeded:
            raise ChildError(value)
        return value

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.result()

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.communicate()


def serve(target: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print must not mix with the answers
    subject = None
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            if method == "__init__":
                subject, value = pkgutil.resolve_name(target)(*arguments), None
            else:
                value = getattr(subject, method)(*arguments)
        except Exception as error:  # noqa: BLE001 - the parent raises it
            problem = traceback.format_exception_only(error)[0].strip()
            print(json.dumps([False, problem]), file=answers)
        else:
            print(json.dumps([True, value]), file=answers)
