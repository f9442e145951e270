"""The last layer's time while both daemons' metrics are being read."""

import contextlib
import http.client
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from kvxferd._cli.bench import ranks
from kvxferd._cli.bench.rig import Rig
from kvxferd._cli.child import Child
from kvxferd._cli.launch import LocalDaemon, private_daemon

# Far more often than Prometheus would, or next to no request would meet a scrape.
_PAUSE_SECONDS = 0.1


def metrics_page(daemon: LocalDaemon) -> bytes:
    with contextlib.closing(http.client.HTTPConnection(daemon.metrics_address)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read()


def last_layer(block_bytes: int, pool_bytes: int, samples: int) -> dict[str, float]:
    shape = block_bytes, pool_bytes // (2 * ranks.LAYERS) // block_bytes
    with contextlib.ExitStack() as stack:
        near, far = daemons = [stack.enter_context(private_daemon(transport="tcp")) for _ in "ab"]
        prefill = stack.enter_context(Child(f"{ranks.__name__}:Prefill", near.socket, *shape))
        decode = stack.enter_context(
            Child(f"{ranks.__name__}:Decode", far.socket, *shape, near.address)
        )
        prefill.result()
        decode.result()
        enough = threading.Event()
        scraping = stack.enter_context(ThreadPoolExecutor()).submit(_scrape, daemons, enough)
        try:
            figures = Rig(daemons, prefill, decode, block_bytes).last_layer(samples)
        finally:
            enough.set()
        return figures | {"scrapes": scraping.result()}


def _scrape(daemons: list[LocalDaemon], enough: threading.Event) -> int:
    """Prometheus is on another host, so this thread takes only idle time."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    count = 0
    while not enough.wait(_PAUSE_SECONDS / len(daemons)):
        if b"kvxferd_bytes_total" not in metrics_page(daemons[count % len(daemons)]):
            raise RuntimeError("a daemon did not give its metrics")
        count += 1
    return count
