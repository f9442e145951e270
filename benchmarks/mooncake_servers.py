"""A Mooncake Store: its master, and a client that lends it memory. Both listen on every address."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.ports import free_port
from kvxferd._cli.launch import ChildError, die_with_parent

_START_SECONDS = 60.0


class StoreServers:
    def __init__(self, folder: Path, size: int, env: Mapping[str, str] | None = None) -> None:
        self._folder, self._size = folder, size
        self._env = {**os.environ, "MC_FORCE_TCP": "1", **(env or {})}
        self._master_port, self._metrics_port, self._lender_port = (free_port() for _ in range(3))
        self._running: list[subprocess.Popen[bytes]] = []
        self.address = f"127.0.0.1:{self._master_port}"
        self.start()

    def start(self) -> None:
        """Empty, and on the same port as before."""
        self.start_master()
        self.start_lender()

    def start_master(self) -> None:
        self.master = self._run(
            "mooncake_master",
            self._master_port,
            f"--rpc_port={self._master_port}",
            f"--metrics_port={self._metrics_port}",
        )

    def start_lender(self) -> None:
        self.lender = self._run(
            "mooncake_client",
            self._lender_port,
            f"--port={self._lender_port}",
            "--host=127.0.0.1",
            "--metadata_server=P2PHANDSHAKE",
            f"--master_server_address={self.address}",
            "--protocol=tcp",
            f"--global_segment_size={self._size}",
        )

    def stop(self) -> None:
        while self._running:
            (process := self._running.pop()).kill()
            process.wait()

    def __enter__(self) -> "StoreServers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _run(self, program: str, port: int, *options: str) -> "subprocess.Popen[bytes]":
        package = importlib.util.find_spec("mooncake")
        assert package is not None
        assert package.submodule_search_locations
        command = [Path(package.submodule_search_locations[0], program), *options]
        with (log_path := self._folder / f"{program}.log").open("wb") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env=self._env,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        self._running.append(process)
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return process
            time.sleep(0.02)
        self.stop()
        raise ChildError(f"{program} did not start: {log_path.read_text()[-2000:]}")
