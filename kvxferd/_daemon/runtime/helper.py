"""Keeps a helper process running, and calls it. kvxferd/_helpers/process.py is the other end.

A vendor's library lives in such a process, since its calls cannot be cancelled and it may crash.
Ending the process also ends whatever it was still writing.
"""

import asyncio
import contextlib
import itertools
import json
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from kvxferd._daemon.runtime import logs
from kvxferd._daemon.runtime.deadline import Deadline
from kvxferd._daemon.runtime.tasks import Tasks
from kvxferd._wire import explain

# With `-m` it would import from the current folder.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from kvxferd._helpers.process import main; main(*sys.argv[1:3])"
)
_START_SECONDS = 60.0
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.05, 5.0  # before a start; each failed one doubles it
_LINE_BYTES_MAX = 1 << 20


class HelperError(Exception):
    pass


class Helper:
    def __init__(self, title: str, target: str, start: Callable[[], Awaitable[None]]) -> None:
        """`start` calls `launch`, each time that no earlier process is left."""
        self.up = asyncio.Event()
        self.since = 0.0  # when it last came up
        self.failures = 0
        self.problem = "it has not started"
        self._title, self._target, self._start = title, target, start
        self._process: asyncio.subprocess.Process | None = None  # until it is told to end
        self._ended = asyncio.Event()
        self._ended.set()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count(1)
        self._tasks = Tasks()

    async def start(self) -> None:
        """Raises HelperError."""
        await self._start()
        if self._process is None:
            raise HelperError(self.problem)
        self.since = time.monotonic()
        self.up.set()

    def keep_running(self) -> None:
        self._tasks.start(self._restart_forever())

    async def launch(self, **settings: Any) -> None:
        """A setting whose name ends in _fd is a descriptor to pass on."""
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _BOOT, self._target, json.dumps(settings), *sys.path),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[value for name, value in settings.items() if name.endswith("_fd")],
                start_new_session=True,
                limit=_LINE_BYTES_MAX,
            )
        except OSError as error:
            raise HelperError(f"cannot start a process: {explain(error)}") from None
        self._ended.clear()
        self._tasks.start(self._attend(process))
        await self._answer(0, _START_SECONDS)

    async def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        """Raises HelperError. A process that fails a call, or is late with it, is replaced."""
        if self._process is None:
            raise HelperError(self.problem)
        assert self._process.stdin is not None
        number = next(self._numbers)
        self._process.stdin.write(json.dumps([number, method, arguments]).encode() + b"\n")
        return await self._answer(number, seconds)

    def end(self, problem: str) -> None:
        if self._process is None:
            return
        if self.up.is_set():
            self.failures += 1
            logs.warning(f"{self._title} is down", detail=problem)
        self.up.clear()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        self._process, self.problem = None, problem
        while self._calls:
            if not (answer := self._calls.popitem()[1]).done():
                answer.set_exception(HelperError(problem))

    async def close(self) -> None:
        self.up.clear()
        await self._tasks.cancel()
        self.end("the daemon is shutting down")

    async def _answer(self, number: int, seconds: float) -> Any:
        answer = self._calls[number] = asyncio.get_running_loop().create_future()
        timer = Deadline(seconds, lambda: self.end(f"no answer in {seconds:g} s"))
        try:
            return await answer
        finally:
            timer.cancel()

    async def _attend(self, process: asyncio.subprocess.Process) -> None:
        try:
            await asyncio.gather(self._take_answers(process), self._take_output(process))
            self.end(f"its process ended with status {await process.wait()}")
        finally:
            self.end("the daemon is shutting down")
            await process.wait()
            self._ended.set()

    async def _take_answers(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout is not None
        while (line := await process.stdout.readline()).endswith(b"\n"):
            number, problem, result = json.loads(line)
            if problem is not None:
                self.end(problem)
            elif (answer := self._calls.pop(number, None)) and not answer.done():
                answer.set_result(result)

    async def _take_output(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr is not None
        while text := await process.stderr.read(4096):
            logs.debug(f"{self._title} says", text=text.decode(errors="replace").strip())

    async def _restart_forever(self) -> None:
        pause = _PAUSE_SECONDS_MIN
        while True:
            await self._ended.wait()
            await asyncio.sleep(pause)
            try:
                await self.start()
            except HelperError as error:
                pause = min(2 * pause, _PAUSE_SECONDS_MAX)
                logs.debug(f"{self._title} is still down", detail=error)
            else:
                pause = _PAUSE_SECONDS_MIN
                logs.info(f"{self._title} is back")
