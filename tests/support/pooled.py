"""Engines of any shape that save and load whole prefixes, and daemons with a disk tier."""

import math
from dataclasses import dataclass

from support.engines import ShapedEngine
from support.kv import BLOCK_BYTES, keys
from support.shapes import Shape
from support.waiting import WAIT_SECONDS, eventually, succeed


@dataclass
class Saving(Shape):
    """It has every block of a window."""

    def first_token(self, spec, tokens):
        return 0


@dataclass
class Loading(Shape):
    """It gets the last window, in whole blocks."""

    def first_token(self, spec, tokens):
        first, size = max(super().first_token(spec, tokens), 0), self.entry_tokens(spec.group)
        return first // size * size


def key_tokens(shape):
    groups = {spec.group for layer in shape.layers for spec in layer} - {"state"}
    return math.lcm(*map(shape.entry_tokens, groups)) if groups else 16


@dataclass
class Split:
    """A shape whose ranks are dealt out to some daemons, in equal runs."""

    shape: Shape
    node: int
    nodes: int

    def ranks(self):
        ranks = self.shape.ranks()
        return [each for n, each in enumerate(ranks) if n * self.nodes // len(ranks) == self.node]

    def __getattr__(self, name):
        return getattr(self.shape, name)


class PooledEngine:
    def __init__(self, stack, daemons, model, shape, **options):
        self.size = key_tokens(shape)
        self.parts = [
            ShapedEngine(stack, daemon, model, Split(shape, node, len(daemons)), 256, **options)
            for node, daemon in enumerate(daemons)
        ]
        self.ranks = [rank for part in self.parts for rank in part]

    def save(self, request, count):
        saves = []
        for part in self.parts:
            tables = part.tables(count * self.size)
            for rank in part:
                rank.write(request, tables, 0, count * self.size)
            saves += [rank.save(keys(request, count), blocks=tables) for rank in part]
        succeed(*saves)

    def hits(self, request, count):
        """On each node."""
        return [part[0].lookup(keys(request, count)) for part in self.parts]

    def load(self, request, count):
        for rank in self.ranks:
            rank.reset()
        return [
            rank.load(keys(request, count), blocks=part.tables(count * self.size))
            for part in self.parts
            for rank in part
        ]

    def assert_loads(self, request, count):
        eventually(lambda: set(self.hits(request, count)) == {count}, f"{count} hits")
        succeed(*self.load(request, count))
        for part in self.parts:
            part.assert_holds(request, tokens=count * self.size)


def with_disk(folder, host_blocks=16, disk_blocks=256, **more):
    """The settings of a daemon that is patient with its disk."""
    sizes = {"host_bytes": host_blocks * BLOCK_BYTES, "disk_bytes": disk_blocks * BLOCK_BYTES}
    patient = {"disk_timeout_seconds": WAIT_SECONDS, "disk_staging_bytes": "4MiB"}
    return {"pool": {"disk_path": str(folder), **sizes, **patient, **more}}


def await_written(daemon):
    daemon.await_metric("disk_waiting_blocks", 0)


def restart(daemon):
    """By a kill. Returns when it has read its disk's keys."""
    daemon.kill()
    daemon.start()
    eventually(lambda: any("disk tier's keys" in line["message"] for line in daemon.log()))
