"""Whole engines with a cache of any shape, on real daemons."""

import collections
import random
import zlib

import numpy as np

import kvxferd
from support.kv import CANARY, TOKENS
from support.waiting import succeed


class ShapedRank:
    """Mapped, or else registered as padded views of one allocation on `device`. With `aliased`, its
    groups lie over each other there."""

    def __init__(self, engine, shape, rank, layers, blocks, device=None, aliased=False):
        self.engine, self.shape, self.rank, self.layers = engine, shape, rank, layers
        self._specs = [(layer, spec) for layer in layers for spec in shape.layers[layer]]
        self._blocks = [spec.block(rank, shape.size(spec.group)) for _, spec in self._specs]
        self._count, self._device = blocks, device
        if device is None:
            self.cache = engine.allocate(shape.layout(), blocks, layers=layers)
            memories = [self.cache.memory(layer, spec.name) for layer, spec in self._specs]
            self._regions = [np.frombuffer(m, np.uint8).reshape(blocks, -1) for m in memories]
            self._places = range(len(memories))
        else:
            self._register(aliased)
        self.reset()

    def _register(self, aliased):
        counts, self._places = collections.Counter(), []
        for _, spec in self._specs:
            self._places.append(counts[aliased and spec.group])
            counts[aliased and spec.group] += 1
        page = max(block.size for block in self._blocks) // 8 * 8 + 16
        self._regions = np.empty((max(counts.values()), self._count, page), np.uint8)
        self._memory = self._device.allocate(self._regions.size)
        tensors = {layer: {} for layer in self.layers}
        for (layer, spec), block, place in zip(
            self._specs, self._blocks, self._places, strict=True
        ):
            *shape, item = block.shape
            strides = [page // item, *(s // block.itemsize // item for s in block.strides[:-1])]
            tensors[layer][spec.name] = self._device.view(
                self._memory, place * self._count * page, [self._count, *shape], strides, spec.dtype
            )
        layout = self.shape.layout()
        self.cache = self.engine.register(layout, list(tensors.values()), layers=self.layers)

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def reset(self):
        for region in self._regions:
            region[:] = CANARY
        self._upload()

    def write(self, request, tables, begin=0, end=TOKENS, tokens=None, layers=None):
        self._put(self._regions, request, tables, begin, end, tokens or end, end, layers)
        self._upload()

    def compute(self, request, tables, begin=0, end=TOKENS, tokens=TOKENS):
        with self.step([(0, begin, end - begin)]) as step:
            for layer in self.layers:
                self.write(request, tables, begin, end, tokens, [layer])
                step.layer_written(layer)

    def assert_holds(self, request=None, tables=None, have=0, tokens=TOKENS, computed=None):
        """Every other byte must still be the canary."""
        expected = [np.full_like(region, CANARY) for region in self._regions]
        if request is not None:
            self._put(expected, request, tables, have, tokens, tokens, computed or tokens, None)
        found = self._regions
        if self._device is not None:
            found = np.frombuffer(self._device.read(self._memory), np.uint8).reshape(found.shape)
        for (layer, spec), place in zip(self._specs, self._places, strict=True):
            wrong = np.argwhere(found[place] != expected[place])[:4].tolist()
            assert not wrong, f"{self.rank}, layer {layer}, {spec}: wrong (block, byte) {wrong}"

    def _put(self, regions, request, tables, begin, end, tokens, computed, layers):
        """A state, and what belongs to a whole block, changes with each token that it takes in."""
        for (layer, spec), place in zip(self._specs, self._places, strict=True):
            if layers is not None and layer not in layers:
                continue
            size = self.shape.entry_tokens(spec.group)
            for name, entry, offsets, labels in self.shape.elements(
                spec, self.rank, begin, end, tokens
            ):
                filled = min(computed, (entry + 1) * size)
                if spec.group == "full" and self.shape.interleave == self.shape.size("full"):
                    later = self.shape.dcp_size - 1 - self.rank.tp % self.shape.dcp_size
                    filled = min(computed, (entry + 1) * size - later * self.shape.interleave)
                age = {"state": computed, "block": filled, "opaque": filled}.get(spec.form)
                salt = zlib.crc32(f"{request} {layer} {name} {age}".encode())
                mixed = (labels + salt) % 65521 * 40503
                regions[place][tables[spec.group][entry], offsets] = mixed * (mixed >> 9) >> 11

    def _upload(self):
        if self._device is not None:
            self._device.write(self._memory, 0, self._regions.tobytes())


class ShapedEngine(list):
    def __init__(self, stack, daemon, model, shape, blocks=64, name="default", **memory):
        self.shape, self.address, self._blocks = shape, daemon.address, blocks
        for rank, layers in shape.ranks():
            engine = kvxferd.connect(daemon.socket, model=model, rank=rank, name=name)
            self.append(
                ShapedRank(stack.enter_context(engine), shape, rank, layers, blocks, **memory)
            )

    def tables(self, tokens=TOKENS, seed=0):
        """No block is in two groups, and those that lie before a window are None."""
        ids = iter(
            random.Random(f"{seed} {self.address}").sample(range(self._blocks), self._blocks)
        )
        tables = {}
        for group, spec in {s.group: s for layer in self.shape.layers for s in layer}.items():
            size = tokens if group == "state" else self.shape.entry_tokens(group)
            first = self.shape.first_token(spec, tokens)
            tables[group] = [
                next(ids) if at + size > first else None for at in range(0, tokens, size)
            ]
        return tables

    def send(self, request, tables, tokens=TOKENS, **options):
        return [rank.send(request, blocks=tables, tokens=tokens, **options) for rank in self]

    def offer(self, request, tokens=TOKENS):
        for rank in self:
            rank.write(request, self.tables(tokens), 0, tokens)
        return self.send(request, self.tables(tokens), tokens)

    def compute(self, *chunk):
        for rank in self:
            rank.compute(*chunk)

    def fetch(self, request, source, tokens=TOKENS, have=0):
        call = {"source": source.address, "blocks": self.tables(tokens), "tokens": tokens}
        return [rank.receive(request, have=have, **call) for rank in self]

    def assert_holds(self, request=None, have=0, tokens=TOKENS, computed=None):
        for rank in self:
            rank.assert_holds(request, self.tables(tokens), have, tokens, computed)


class Engines:
    """Attaches engines to a test's two daemons."""

    def __init__(self, nodes, stack):
        self._nodes, self._stack = nodes, stack

    def prefill(self, shape, **options):
        return ShapedEngine(self._stack, self._nodes.near, self._nodes.model, shape, **options)

    def decode(self, shape, model=None, **options):
        model = model or self._nodes.model
        return ShapedEngine(self._stack, self._nodes.far, model, shape, **options)

    def move(self, sending, receiving, have=0, **options):
        """Moves a request that is computed in three chunks, and checks every byte."""
        prefill, decode = self.prefill(sending, **options), self.decode(receiving, **options)
        tables = prefill.tables()
        transfers = decode.fetch("r", prefill, have=have) + prefill.send("r", tables, slot=0)
        for begin, end in ((0, 40), (40, 90), (90, TOKENS)):
            prefill.compute("r", tables, begin, end)
        succeed(*transfers)
        decode.assert_holds("r", have)
        return prefill, decode
