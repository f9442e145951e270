"""Keeps the daemon's memory on a NUMA node, and the threads that move KV on some CPUs."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from kvxferd import _native
from kvxferd._daemon.config.keys import Config
from kvxferd._daemon.config.values import CPUS
from kvxferd._daemon.runtime.errors import StartError

_NODES = Path("/sys/devices/system/node")


def chosen_cpus(config: Config) -> set[int]:
    """Empty if any will do. Raises StartError for a CPU or a node that cannot be had."""
    node, allowed = config.affinity.numa_node, os.sched_getaffinity(0)
    _check_nodes(config)
    cpus = set(itertools.chain(*config.affinity.cpus))
    if lacking := sorted(cpus - allowed):
        raise StartError(
            f"affinity.cpus: this process may not run on CPU {lacking[0]}; "
            f"`taskset -cp $$` lists those that it may"
        )
    if cpus or node is None:
        return cpus
    ranges = (_NODES / f"node{node}/cpulist").read_text().strip().split(",")
    return allowed & {cpu for text in ranges if text for cpu in CPUS.parse(text)}


def place_memory(config: Config) -> None:
    """For all that this process allocates from now on. Raises StartError."""
    _check_nodes(config)
    if config.affinity.numa_node is not None:
        try:
            _native.prefer_node(config.affinity.numa_node)
        except OSError as error:
            raise StartError(
                f"affinity.numa_node: {error.strerror}; a container needs CAP_SYS_NICE for it"
            ) from None


@contextlib.contextmanager
def threads_on(cpus: set[int]) -> Iterator[None]:
    """A thread that is started in the block inherits them."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # the cpuset has lost them all since the start
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def ring_node(config: Config, index: int) -> int | None:
    """For the ring of the rank with that number on this host."""
    nodes = config.affinity.ring_nodes
    return nodes[index] if index < len(nodes) else config.affinity.numa_node


def _check_nodes(config: Config) -> None:
    affinity = config.affinity
    for key, nodes in (("numa_node", [affinity.numa_node]), ("ring_nodes", affinity.ring_nodes)):
        for node in nodes:
            if node is not None and not (_NODES / f"node{node}").exists():
                raise StartError(f"affinity.{key}: this host has no NUMA node {node}; see `lscpu`")
