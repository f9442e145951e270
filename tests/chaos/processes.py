"""The daemons and ranks as processes that may be killed and started again."""

import asyncio
import json
import sys

from support.cluster import Daemon

from benchmarks.namespaces import inside
from kvxferd._cli.launch import die_with_parent


class DaemonProcess:
    def __init__(self, folder, name, host, tally, **settings):
        self.name = f"daemon {name}"
        self.host = host
        self._tally = tally
        with inside(host.namespace):
            self.daemon = Daemon(folder, name, **settings)

    def signal(self, number):
        self.daemon.process.send_signal(number)

    async def kill(self):
        self.check_running()
        await asyncio.to_thread(self.daemon.kill)
        self._check_log()

    async def start(self):
        await asyncio.to_thread(self._start)

    def check_running(self):
        if (status := self.daemon.process.poll()) is not None:
            self._tally.violation(f"crash: {self.name} ended by itself with status {status}")
        return status is None

    def stop(self):
        running = self.daemon.process.poll() is None
        self.daemon.stop()
        if running and (status := self.daemon.process.returncode):
            self._tally.violation(f"crash: {self.name} stopped with status {status}")
        self._check_log()

    def _start(self):
        with inside(self.host.namespace):
            self.daemon.start()

    def _check_log(self):
        lines = self.daemon.log_path.read_text().splitlines()
        errors = [str(line) for line in self.daemon.log() if line["level"] == "error"]
        for line in errors + [line for line in lines if not line.startswith("{")]:
            self._tally.violation(f"crash: {self.name} logged {line}")


class RankProcess:
    def __init__(self, folder, name, host, tally, **arguments):
        self.name = f"rank {name}"
        self.ready = asyncio.Event()
        self._log_path = folder / f"rank-{name}.log"
        self._host, self._tally, self._arguments = host, tally, arguments
        self._ends = {}  # by request number

    async def start(self):
        command = ["nsenter", f"--net={self._host.path}", sys.executable, "-m", "chaos.rank"]
        with self._log_path.open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                *command,
                json.dumps(self._arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        self._expected_status = None
        self._listening = asyncio.create_task(self._listen())
        await self.ready.wait()

    def signal(self, number):
        self._process.send_signal(number)

    async def kill(self):
        self._expected_status = -9
        self.ready.clear()
        self._process.kill()
        await self._listening

    async def stop(self):
        self._expected_status = 0
        self._process.stdin.close()
        await self._listening

    def order(self, *words):
        if self.ready.is_set():
            self._process.stdin.write(json.dumps(words).encode() + b"\n")

    def call(self, verb, request):
        """A future for the transfer's failure reason, which is None on success."""
        end = asyncio.get_running_loop().create_future()
        if self.ready.is_set():
            self._ends[request.number] = end
            self.order(verb, vars(request))
        else:
            end.set_result("killed")
        return end

    async def _listen(self):
        async for line in self._process.stdout:
            match json.loads(line):
                case ["ready"]:
                    self.ready.set()
                case ["ended", number, reason, detail]:
                    self._tally.ended(reason, detail)
                    self._ends.pop(number).set_result(reason)
                case ["violation", text]:
                    self._tally.violation(f"{text}, on {self.name}")
        self.ready.clear()
        while self._ends:
            self._ends.popitem()[1].set_result("killed")
        status, log = await self._process.wait(), self._log_path.read_text()
        if status != self._expected_status or "Traceback" in log:
            self._tally.violation(f"crash: {self.name} ended with status {status}: {log[-2000:]}")
