"""A rank in a process of its own, on whichever kvxferd its Python has."""

import functools
import json
import sys
import zlib

import numpy as np
from support.kv import BLOCKS, FULL, SOURCE, TARGET, TOKENS, Worker
from support.staged import HALF, Numpy, StagedWorker

import kvxferd


class OtherPlanes(Worker):
    """MLA and an interleaved plane, in layers that differ, with a scale for each block."""

    def _new_cache(self, layout, blocks):
        token = functools.partial(kvxferd.Plane.per_token, dtype="int8", head_dim=8)
        scale = kvxferd.Plane.per_block("scale", kv_heads=2, head_dim=16, dtype="float32")
        both = kvxferd.Plane.interleaved("kv", [token(name, kv_heads=2) for name in "kv"])
        layers = [[token("latent", kv_heads=1), token("rope", kv_heads=1)], [both, scale]]
        return self.engine.allocate(kvxferd.Layout.of(layers), blocks)

    def planes(self):
        return [(0, "latent"), (0, "rope"), (1, "kv"), (1, "scale")]

    def view(self, layer, plane):
        """Each block's bytes, cut into 16 rows."""
        return np.frombuffer(self.cache.memory(layer, plane), np.uint8).reshape(BLOCKS, 16, 1, -1)

    def _put(self, view, request, table, begin, end, layer, plane):
        noise = np.random.default_rng(zlib.crc32(f"{request} {layer} {plane}".encode()))
        view[table] = noise.integers(0, 256, view[table].shape, np.uint8)


class Sharded(Worker):
    def _new_cache(self, layout, blocks):
        planes = [kvxferd.Plane.per_token(n, kv_heads=1, head_dim=8, dtype="int8") for n in "kv"]
        dcp = {"dcp_size": self.rank.tp_size} if self.rank.tp_size > 1 else {}
        return self.engine.allocate(kvxferd.Layout.of([planes], **dcp), blocks)

    def planes(self):
        return []


class Rank:
    def connect_one_of(self, socket, model, dcp_size):
        """Returns the daemon's address, or the error's text."""
        try:
            self._worker = Sharded(socket, model=model, rank=kvxferd.Rank(0, dcp_size))
        except kvxferd.DaemonError as error:
            return str(error)
        return self._worker.address

    def detail(self):
        try:
            self._transfer.result(0)
        except kvxferd.TransferError as error:
            return error.detail

    def connect(self, socket, staged, options, other_planes=False):
        options = {"shape": HALF, **options}
        if staged:
            self._worker = StagedWorker(socket, Numpy(), **options)
        else:
            self._worker = (OtherPlanes if other_planes else Worker)(socket, **options)
        return self._worker.address

    def send(self, request, options):
        self._transfer = self._worker.send(request, blocks=SOURCE, tokens=TOKENS, slot=0, **options)

    def withdraw(self):
        self._transfer.withdraw()

    def set_payload(self, text):
        self._transfer.set_payload(text.encode())

    def compute(self, request):
        self._worker.compute(request, SOURCE)

    def receive(self, request, source, options):
        self._transfer = self._worker.fetch(request, source, **options)

    def save(self, request):
        self._transfer = self._worker.keep(request)

    def load(self, request):
        self._transfer = self._worker.recall(request)

    def hits(self, request):
        return self._worker.hits(request)

    def outcome(self, seconds):
        try:
            self._transfer.result(seconds)
        except kvxferd.TransferError as error:
            return error.reason
        return "ok"

    def reset(self):
        self._worker.reset()

    def check(self, request, whole_blocks):
        self._worker.assert_holds((request, TARGET, 0, FULL if whole_blocks else TOKENS))

    def close(self):
        self._worker.close()


if __name__ == "__main__":
    rank = Rank()
    print(json.dumps(kvxferd.__file__), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(rank, method)(*arguments)), flush=True)
