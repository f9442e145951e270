"""Real daemons, and the ranks attached to them."""

import contextlib
import http.client
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvxferd._cli.launch import LocalDaemon
from kvxferd._core.address import Address
from support.freezing import frozen
from support.kv import RegisteredWorker, Worker
from support.private_network import DIRECT, OVER_TCP, direct_over_tcp, is_private
from support.staged import StagedWorker
from support.waiting import WAIT_SECONDS, eventually

MAPPED = "mapped"  # in place of a device


class Daemon(LocalDaemon):
    killed = False

    def __init__(self, folder, name, **settings):
        if settings.get("transport") == "mooncake":
            settings.setdefault("mooncake", OVER_TCP)
        if library := DIRECT.get(settings.get("transport")):
            settings |= direct_over_tcp(library, **settings.get("direct", {}))
        self.is_direct = "direct" in settings
        super().__init__(folder, name, **settings)

    def get(self, path, method="GET"):
        connection = http.client.HTTPConnection(*Address.parse(self.metrics_address), WAIT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = [s for s in self.samples() if s.name == f"kvxferd_{name}"]
        assert found, f"no metric {name}"
        return sum(s.value for s in found if labels.items() <= s.labels.items())

    def growth(self, name, **labels):
        """A function that gives how much the metric has grown since now."""
        before = self.metric(name, **labels)
        return lambda: self.metric(name, **labels) - before

    def await_metric(self, name, value, **labels):
        eventually(lambda: self.metric(name, **labels) == value, f"{name}{labels} == {value}")

    def flush(self, model):
        command = [sys.executable, "-m", "kvxferd", "flush", "--socket", self.socket]
        options = {"cwd": self.log_path.parent, "capture_output": True, "text": True}
        return subprocess.run([*command, "--model", model], check=True, **options).stdout

    def helper(self, kind):
        """The process id of its Mooncake "Engine", which serves, or of its "Reader", if it runs."""
        for child in self.proc(f"task/{self.process.pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                if f":{kind}\0" in Path(f"/proc/{child}/cmdline").read_text():
                    return int(child)
        return None

    def proc(self, name):
        return Path(f"/proc/{self.process.pid}/{name}")

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    def start(self):
        assert "mooncake" not in self._config or is_private(), "Mooncake listens on every address"
        self.killed = False
        super().start()

    def threads(self, name, count=1):
        """Waits for so many of that name, which a new thread takes only when it first runs."""

        def named():
            files = self.proc("task").glob("*/comm")
            return [int(file.parent.name) for file in files if file.read_text().strip() == name]

        eventually(lambda: len(named()) >= count, f"{count} threads named {name}")
        return named()

    def frozen(self):
        return frozen(self.process.pid)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.daemons = []
        self.workers = []

    def daemon(self, **settings):
        self.daemons.append(Daemon(self.folder, f"d{len(self.daemons)}", **settings))
        return self.daemons[-1]

    def worker(self, daemon, device=None, **options):
        """Registered on `device`, or else mapped unless the daemon has the direct path. Ask for a
        device's fixture before the cluster's, so that it outlasts the rank."""
        if device is None and daemon.is_direct:
            self.workers.append(RegisteredWorker(daemon.socket, **options))
        elif device is None or device is MAPPED:
            self.workers.append(Worker(daemon.socket, **options))
        else:
            self.workers.append(StagedWorker(daemon.socket, device, **options))
        return self.workers[-1]

    def pair(self, worker_options=(), **settings):
        """A prefill rank and a decode rank, each on a daemon of its own."""
        near, far = self.daemon(**settings), self.daemon(**settings)
        options = dict(worker_options)
        return near, far, self.worker(near, **options), self.worker(far, **options)

    def close_workers(self):
        while self.workers:
            self.workers.pop().close()

    def close(self):
        """Also checks that every daemon ends cleanly: no crash, no sanitizer report."""
        self.close_workers()
        for daemon in self.daemons:
            daemon.process.terminate()
        for daemon in self.daemons:
            daemon.stop()
        for daemon in self.daemons:
            log = daemon.log_path.read_text()
            assert daemon.killed or daemon.process.returncode == 0, log
            assert all(line.startswith("{") for line in log.splitlines()), log
            assert not [line for line in daemon.log() if line["level"] == "error"], log


@contextlib.contextmanager
def new_cluster():
    # Not tmp_path: the path of a Unix socket may have 107 bytes at most.
    with (
        tempfile.TemporaryDirectory(prefix="kvxferd-") as folder,
        contextlib.closing(Cluster(Path(folder))) as cluster,
    ):
        yield cluster


def refused_start(folder, **settings):
    config = {"socket": str(folder / "x.sock"), "listen": "127.0.0.1:0", **settings}
    config.setdefault("metrics", {"listen": "127.0.0.1:0"})
    (folder / "x.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    command = [sys.executable, "-m", "kvxferd", "serve", "--config", "x.yaml"]
    result = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=WAIT_SECONDS
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr
