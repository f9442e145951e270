"""An engine's rank with known KV, checked token by token with code that shares none with ours."""

import zlib

import numpy as np

import kvxferd

CANARY = 0xA5
BLOCKS = 64
SOURCE = [7, 3, 9, 12, 4, 30, 8]
TARGET = [5, 1, 2, 9, 8, 0, 6]
TOKENS = 100
FULL = 112  # tokens in those tables
BLOCK_BYTES = 32 << 10  # in all layers
SHAPE = {"layers": 4, "kv_heads": 4, "head_dim": 32, "block_size": 16, "order": "NHD"}


class Worker:
    """Its KV is random bits or, if `compressible`, bfloat16 values on a bell curve."""

    compressible = False

    def __init__(self, socket, *, blocks=BLOCKS, shape=(), model="test/model", **options):
        self.compressible = options.pop("compressible", False)
        self.shape = {**SHAPE, **dict(shape)}
        self.rank = options.setdefault("rank", kvxferd.Rank())
        self.engine = kvxferd.connect(socket, model=model, **options)
        self.heads = max(self.shape["kv_heads"] // self.rank.tp_size, 1)
        self.cache = self._new_cache(kvxferd.Layout.attention(**self.shape), blocks)
        self.layers = self.cache.layers
        self.reset()

    def _new_cache(self, layout, blocks):
        return self.engine.allocate(layout, blocks)

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def reset(self):
        for layer, plane in self.planes():
            self.view(layer, plane)[:] = CANARY

    def planes(self):
        return [(layer, plane) for layer in self.layers for plane in "kv"]

    def view(self, layer, plane):
        """Bytes as [blocks, tokens, heads, head bytes], whatever the order in memory."""
        raw = self._bytes(layer, plane)
        size = self.shape["block_size"]
        if self.shape["order"] == "NHD":
            return raw.reshape(self.cache.blocks, size, self.heads, -1)
        return raw.reshape(self.cache.blocks, self.heads, size, -1).swapaxes(1, 2)

    def _bytes(self, layer, plane):
        return np.frombuffer(self.cache.memory(layer, plane), np.uint8)

    def write(self, request, table, begin=0, end=TOKENS, layers=None):
        for layer, plane in self.planes():
            if layers is None or layer in layers:
                self._put(self.view(layer, plane), request, table, begin, end, layer, plane)

    def assert_holds(self, *requests):
        """Each is (request, table, begin, end). Every other byte must still be the canary."""
        for layer, plane in self.planes():
            found = self.view(layer, plane)
            expected = np.full_like(found, CANARY)
            for request in requests:
                self._put(expected, *request, layer, plane)
            wrong = np.argwhere((found != expected).any(axis=(2, 3)))
            assert not len(wrong), (
                f"layer {layer} {plane}: wrong (block, token) {wrong[:4].tolist()}"
            )

    def _put(self, view, request, table, begin, end, layer, plane):
        """A head has the same values on whichever rank holds it."""
        total = self.shape["kv_heads"]
        first = self.rank.tp * total // self.rank.tp_size
        rng = np.random.default_rng(zlib.crc32(f"{request} {layer} {plane}".encode()))
        size = end * total * view[0, 0, 0].size
        if self.compressible:
            values = rng.standard_normal(size // 2, np.float32).view(np.uint16)[1::2].tobytes()
        else:
            values = rng.bytes(size)
        values = np.frombuffer(values, np.uint8)
        values = values.reshape(end, total, *view.shape[3:])
        view[self._rows(table, begin, end)] = values[begin:, first : first + self.heads]

    def _rows(self, table, begin, end):
        tokens, size = np.arange(begin, end), self.shape["block_size"]
        return np.asarray(table, int)[tokens // size], tokens % size

    def compute(self, request, table, cached=0, new=TOKENS, slot=0):
        """One step that writes and signals each layer in turn."""
        with self.step([(slot, cached, new)]) as step:
            for layer in self.layers:
                self.write(request, table, cached, cached + new, [layer])
                step.layer_written(layer)

    def offer(self, request, table=SOURCE, tokens=TOKENS, **options):
        """Writes a request and sends it, with nothing left to compute."""
        self.write(request, table, 0, tokens)
        return self.send(request, blocks=table, tokens=tokens, **options)

    def fetch(self, request, source, table=TARGET, tokens=TOKENS, **options):
        source = getattr(source, "address", source)
        return self.receive(request, source=source, blocks=table, tokens=tokens, **options)

    def keep(self, request, table=SOURCE, **options):
        """Writes a request's full blocks and saves them, with nothing left to compute."""
        self.write(request, table, 0, len(table) * self.shape["block_size"])
        return self.save(keys(request, len(table)), blocks=table, **options)

    def recall(self, request, table=TARGET, **options):
        return self.load(keys(request, len(table)), blocks=table, **options)

    def hits(self, request, blocks=FULL // 16):
        return self.lookup(keys(request, blocks))


class RegisteredWorker(Worker):
    """Its cache is CPU tensors of its own, which a test reads and writes as a mapped one."""

    def _new_cache(self, layout, blocks):
        import torch

        axes = [self.shape["block_size"], self.heads][:: 1 if self.shape["order"] == "NHD" else -1]
        size, dtype = (blocks, *axes, self.shape["head_dim"]), self.shape.get("dtype", "bfloat16")
        tensors = [
            {plane: torch.empty(size, dtype=getattr(torch, dtype)) for plane in "kv"}
            for _ in range(self.shape["layers"] // self.rank.pp_size)
        ]
        self._raw = [{p: t.view(torch.uint8).numpy() for p, t in ts.items()} for ts in tensors]
        return self.engine.register(layout, tensors)

    def _bytes(self, layer, plane):
        return self._raw[layer - self.layers[0]][plane]


def keys(request, blocks=FULL // 16):
    return [f"{request} up to block {block}".encode() for block in range(blocks)]


def arrived(transfer):
    """Its layers so far. This does not block, and so leaves the gate alone."""
    return [layer for layer in range(SHAPE["layers"]) if transfer.wait_layer(layer, 0)]
