"""Tells systemd how the daemon is doing, in the datagrams of sd_notify(3)."""

import os
import socket
import time

from kvxferd._daemon.runtime import logs


class Supervisor:
    """Without one, its methods do nothing."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no helper process speaks for the daemon.
        name, period, pid = (
            os.environ.pop(variable, "")
            for variable in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
        )
        self._address = f"\0{name[1:]}" if name.startswith("@") else name
        self._failing = False
        watched = name and period.isdecimal() and pid in ("", str(os.getpid()))
        self.watchdog_seconds = int(period) / 1e6 if watched else 0.0  # 0: it has none

    def ready(self, reload_problem: str | None = None) -> None:
        status = (
            f"serving; the last reload failed: {reload_problem}" if reload_problem else "serving"
        )
        self._say("READY=1", f"STATUS={' '.join(status.splitlines())[:500]}")

    def reloading(self) -> None:
        self._say("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._say("STOPPING=1", "STATUS=draining")

    def alive(self) -> None:
        if self.watchdog_seconds:
            self._say("WATCHDOG=1")

    def _say(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                text = "\n".join(lines).encode(errors="replace")
                sock.sendto(text, socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._failing:
                logs.warning("cannot notify the supervisor", error=error)
            self._failing = True
        else:
            self._failing = False
