"""Checks the host's memory, processors and device drivers."""

import ctypes
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from kvxferd import _native
from kvxferd._cli.doctor.findings import Finding, failure, fine, warning
from kvxferd._cli.output import size
from kvxferd._core.protocol.overview import Details
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.runtime.affinity import chosen_cpus
from kvxferd._daemon.runtime.data_threads import data_threads, usable_cpus
from kvxferd._daemon.runtime.errors import StartError
from kvxferd._devices import cuda, npu
from kvxferd._memory import available_bytes, host_available_bytes

_SPARE_BYTES_MIN = 128 << 20
_DESCRIPTORS_MIN = 4096
_DRIVERS = (
    ("cuda", "/dev/nvidiactl", cuda.LIBRARY, "Install the NVIDIA driver's libraries."),
    ("npu", "/dev/davinci_manager", npu.LIBRARY, "Install CANN, and source its set_env.sh."),
)


def memory(config: Config, running: bool) -> Iterator[Finding]:
    """A daemon that runs has taken its pool already."""
    free, ring = available_bytes(), config.staging.ring_bytes
    needed = 0 if running else _own_bytes(config)
    fix = "Lower pool.host_bytes or staging.shared_bytes, or raise the daemon's memory limit."
    if needed > free:
        yield failure(f"the config needs {size(needed)}, and {size(free)} are available", fix)
    elif free - needed < _SPARE_BYTES_MIN:
        yield warning(f"only {size(free - needed)} are left beside the daemon", fix)
    else:
        yield fine(f"{size(free - needed)} are left beside the daemon")
    if ring > (left := host_available_bytes()):
        text = f"each rank's ring needs {size(ring)}, and the host has {size(left)}"
        yield failure(text, "Lower staging.ring_bytes.")


def _own_bytes(config: Config) -> int:
    store = config.store.staging_bytes * (config.store.kind != "none")
    transport = config.mooncake.staging_bytes * (config.transport == "mooncake")
    return config.pool.host_bytes + config.staging.shared_bytes + store + transport


def descriptors(details: Details | None) -> Iterator[Finding]:
    """Without a daemon's own count, the limit that one would get if it were started from here."""
    if details and details.descriptors:
        used, limit = details.descriptors.open, details.descriptors.limit
        text = f"the daemon has {used} open, of {limit}"
    else:
        used, limit = 0, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        text = f"a daemon that starts here may open {limit}"
    fix = (
        f"Raise its hard limit to {max(65536, 2 * limit)} and restart it: LimitNOFILE in its unit, "
        f"`--ulimit nofile` for a container, or `ulimit -Hn`."
    )
    if used >= limit - 1:
        yield failure(f"{text}, so no rank or peer can connect", fix)
    elif used > 0.8 * limit or limit < _DESCRIPTORS_MIN:
        yield warning(f"{text}; each rank and peer takes several", fix)
    else:
        yield fine(text)


def cpus(config: Config, ranks: int) -> Iterator[Finding]:
    try:
        count = usable_cpus(chosen_cpus(config))
    except StartError as error:
        yield failure(error, "Correct that key, or leave it out.")
        return
    threads, kernels = data_threads(config, ranks, count), _native.kernels()
    if count < threads:
        text = f"{threads} data threads share {count} CPUs"
        yield warning(text, "Give the daemon more CPUs, or lower data_threads.")
    if "portable" in kernels:
        yield warning(
            "checksums or copies use portable code, which is slower",
            "Let this machine use SSE4.2 and PCLMUL, or CRC32 and PMULL on Arm.",
        )
    elif count >= threads:
        yield fine(f"{count} for {threads} data threads, with the kernels {' and '.join(kernels)}")


def drivers() -> Iterator[Finding]:
    present = [driver for driver in _DRIVERS if Path(driver[1]).exists()]
    if not present:
        yield fine("no GPU or NPU is visible here; only engines need one")
    for kind, node, library, fix in present:
        try:
            ctypes.CDLL(library)
        except OSError as error:
            yield warning(f"{node} is there, but {error}", f"{fix} Only engines need that.")
            continue
        if os.access(node, os.R_OK | os.W_OK):
            yield fine(f"{library} loads; `kvxferd doctor --device {kind}` tries it out")
        else:
            yield warning(f"this user may not open {node}", "Add the engine's user to its group.")
