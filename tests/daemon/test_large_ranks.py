"""Work that grows with a rank's memory or transfers leaves the daemon's event loop free."""

import contextlib
import http.client
import re
import time

import pytest
from support.large import BLOCK_BYTES
from support.staged import HALF, Numpy
from support.waiting import SETTLE, WAIT_SECONDS, eventually, succeed

from kvxferd import Rank
from kvxferd._cli.child import Child
from kvxferd._core.address import Address

LARGE_BYTES = 256 << 20


@pytest.fixture
def large(cleanup):
    def start(daemon, *size):
        child = cleanup.enter_context(Child("support.large:Large", daemon.socket, *size))
        child.result()
        return child

    return start


def thread_cpu_ns(daemon, thread):
    return int(daemon.proc(f"task/{thread}/schedstat").read_text().split()[0])


def maps_large_memory(daemon):
    areas = re.findall(r"^(\w+)-(\w+) .*memfd:kvxferd-", daemon.proc("maps").read_text(), re.M)
    return any(int(end, 16) - int(start, 16) > 16 << 20 for start, end in areas)


@contextlib.contextmanager
def unmapped_by_its_own_thread(*daemons):
    assert all(map(maps_large_memory, daemons))
    before = [(d, t := d.threads("kvxferd-unmap")[0], thread_cpu_ns(d, t)) for d in daemons]
    yield
    eventually(lambda: not any(map(maps_large_memory, daemons)))
    eventually(lambda: all(thread_cpu_ns(d, thread) > ns for d, thread, ns in before))


def test_a_killed_ranks_pool_is_unmapped_off_the_loop_of_each_daemon(cluster, large):
    near, far = cluster.daemon(transport="shm"), cluster.daemon(transport="shm")
    prefill, decode = large(near, (64 << 20) // BLOCK_BYTES), large(far, 1)
    prefill.call("send", 1)
    decode.call("receive", near.address)
    with unmapped_by_its_own_thread(near, far):
        prefill.process.kill()


def test_shared_staging_is_made_and_freed_off_the_loop(cluster):
    daemon = cluster.daemon(staging={"ring_bytes": "64KiB", "shared_bytes": LARGE_BYTES})
    pid = daemon.process.pid
    process_clock = ~pid << 3 | 2  # as clock_getcpuclockid(3) gives it
    loop, whole = thread_cpu_ns(daemon, pid), time.clock_gettime_ns(process_clock)
    staged = cluster.worker(daemon, Numpy(), shape=HALF, rank=Rank(dp_size=2))
    loop, whole = thread_cpu_ns(daemon, pid) - loop, time.clock_gettime_ns(process_clock) - whole
    assert loop < whole / 2
    succeed(staged.offer("r"), cluster.worker(daemon, shape=HALF, name="d").fetch("r", daemon))
    with unmapped_by_its_own_thread(daemon):
        staged.close()


def test_the_daemon_answers_while_it_ends_a_killed_ranks_many_transfers(cluster, large):
    daemon, count = cluster.daemon(), 16384
    (rank := large(daemon, 1)).call("send", count)
    daemon.await_metric("open_transfers", count)
    page = http.client.HTTPConnection(*Address.parse(daemon.metrics_address), WAIT_SECONDS)
    with contextlib.closing(page):
        with daemon.frozen():
            rank.process.kill()
            rank.process.wait()
            page.request("GET", "/metrics")
            time.sleep(SETTLE)
        text = page.getresponse().read().decode()
    (still_open,) = re.findall(r'^kvxferd_open_transfers\{direction="send"\} (\S+)', text, re.M)
    assert 0 < float(still_open) < count
    large(daemon, 1)  # the rank is free for the next
    assert daemon.metric("open_transfers") == 0


def test_the_daemon_answers_while_it_ends_a_lost_links_many_receives(cluster, large):
    source, daemon, count = cluster.daemon(), cluster.daemon(), 16384
    large(daemon, count, True).call("open_receives", count, source.address)
    daemon.await_metric("open_transfers", count)
    source.kill()
    seen = set()
    eventually(lambda: seen.add(daemon.metric("open_transfers")) or 0 in seen)
    assert seen - {0, count}
