"""What must hold once the faults are over and the load has drained."""

import os
import time
from functools import partial
from pathlib import Path

_SETTLE_SECONDS = 3
_RETRY_SECONDS = 65  # the longest pause before a route is tried again, and the try
_ENGINES_MEMORY = [
    f"memfd:kvxferd-{name}" for name in ("board", "pulse", "pool", "staging-ring", "direct")
]


def held(daemon):
    names = ("open_transfers", "held_blocks", "ring_used_bytes")
    return [f"{name} is {value:g}" for name in names if (value := daemon.metric(name))]


def kept_of_engines(daemon):
    """For when every rank has gone."""
    descriptors = [os.path.realpath(fd) for fd in daemon.proc("fd").iterdir()]
    found = daemon.proc("maps").read_text() + "".join(descriptors)
    return [f"it still has a {name}" for name in _ENGINES_MEMORY if name in found]


def check_daemons(deployment, tally, find):
    deadline = time.monotonic() + _SETTLE_SECONDS
    for process in filter(lambda process: process.check_running(), deployment.daemons.values()):
        while (problems := find(process.daemon)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for problem in problems:
            tally.violation(f"leak: {process.name}: {problem}")


def check_transports(deployment, tally):
    """Or the run would prove less than it says."""
    for route in deployment.routes:
        receiver = deployment.daemons[route.name[1]].daemon
        if not receiver.metric("peers", transport=route.transport.replace("tls", "tcp")):
            tally.violation(f"route {route.name} did not use {route.transport}")
        if route.transport == "direct" and not _settles(partial(_has_direct_routes, receiver)):
            tally.violation(f"route {route.name} has not gone back to the direct path")
        if route.transport == "tls" and not route.relay.carried_tls:
            tally.violation(f"route {route.name} did not use TLS")


def _has_direct_routes(daemon):
    return daemon.metric("direct_routes", state="on") and not daemon.metric(
        "direct_routes", state="off"
    )


def _settles(condition):
    deadline = time.monotonic() + _RETRY_SECONDS
    while not (held := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return held


def check_host(tally):
    """For when every process has gone. These namespaces were empty at the start."""
    for kind in ("msg", "shm", "sem"):
        if left := Path("/proc/sysvipc", kind).read_text().splitlines()[1:]:
            tally.violation(f"leak: {len(left)} left in /proc/sysvipc/{kind}")
    if left := os.listdir("/dev/shm"):
        tally.violation(f"leak: {left} left in /dev/shm")
