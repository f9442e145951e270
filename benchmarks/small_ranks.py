"""A rank for small verified requests, in a process of its own. Times are time.monotonic()."""

import hashlib
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

import kvxferd
from kvxferd._cli.bench.rig import WrongBytesError
from kvxferd._cli.child import Child

BLOCKS = 1024
_LAYERS, _TOKENS = 2, 16
_LAYOUT = kvxferd.Layout.attention(layers=_LAYERS, kv_heads=2, head_dim=64, dtype="float16")
_BLOCK_WORDS = 512  # 4 KiB in each plane, so a block is 16 KiB
_WAIT_SECONDS = 30.0


def start_rank(socket: str, registered: bool = False) -> Child:
    return Child(f"{__name__}:Rank", socket, registered, env={"OPENBLAS_NUM_THREADS": "1"})


class Rank:
    """A request is one block, whose contents follow from its id."""

    def __init__(self, socket: str, registered: bool) -> None:
        self._engine = kvxferd.connect(socket, model="bench")
        if registered:
            tensors = np.ones((_LAYERS, 2, BLOCKS, _TOKENS, 2, 64), np.float16)
            self._engine.register(_LAYOUT, [{"k": k, "v": v} for k, v in tensors])
            memories = [plane.data for layer in tensors for plane in layer]
        else:
            cache = self._engine.allocate(_LAYOUT, BLOCKS)
            memories = [cache.memory(layer, plane) for layer in cache.layers for plane in "kv"]
        self._planes = [np.frombuffer(m, np.uint64).reshape(BLOCKS, -1) for m in memories]
        self._watcher = ThreadPoolExecutor(1)
        self._failed_at: Future[float] = Future()

    def send(self, ids: list[str], stepped: bool = False) -> bool:
        """Returns whether all succeeded."""
        for plane, content in zip(self._planes, self._contents(ids), strict=True):
            plane[: len(ids)] = content
        sends = [
            self._engine.send(id, blocks=[n], tokens=_TOKENS, slot=n if stepped else None)
            for n, id in enumerate(ids)
        ]
        if stepped:
            with self._engine.step([(n, 0, _TOKENS) for n in range(len(ids))]) as step:
                for layer in range(_LAYERS):
                    step.layer_written(layer)
        return self._all_succeed(list(sends))

    def receive(self, ids: list[str], source: str) -> float | None:
        """Returns when the last arrived, or None if one failed."""
        receives = [
            self._engine.receive(id, source=source, blocks=[n], tokens=_TOKENS)
            for n, id in enumerate(ids)
        ]
        if not self._all_succeed(receives):
            return None
        arrived = time.monotonic()
        for plane, content in zip(self._planes, self._contents(ids), strict=True):
            if not np.array_equal(plane[: len(ids)], content):
                raise WrongBytesError("the receiver's pool does not hold what was sent")
        return arrived

    def offer(self, id: str) -> bool:
        """Sends without waiting. Returns False if that failed at once."""
        for plane, content in zip(self._planes, self._contents([id]), strict=True):
            plane[:1] = content
        return not self._engine.send(id, blocks=[0], tokens=_TOKENS).done()

    def begin_send(self, id: str) -> None:
        """Leaves a large request open, whose first block is all that is written."""
        table = list(range(1, BLOCKS))
        self._tokens = len(table) * _TOKENS
        self._watch(
            self._engine.send(id, blocks=table, tokens=self._tokens, slot=0, written=_TOKENS)
        )

    def complete_send(self) -> None:
        with self._engine.step([(0, _TOKENS, self._tokens - _TOKENS)]):
            pass

    def begin_receive(self, id: str, source: str) -> None:
        table = list(range(1, BLOCKS))
        tokens = len(table) * _TOKENS
        self._watch(self._engine.receive(id, source=source, blocks=table, tokens=tokens))

    def has_failed(self) -> bool:
        return self._failed_at.done()

    def failed_at(self) -> float:
        """Of the request that was left open."""
        return self._failed_at.result()

    def _watch(self, transfer: kvxferd.Transfer) -> None:
        def wait() -> float:
            try:
                transfer.result(_WAIT_SECONDS)
            except kvxferd.TransferError:
                return time.monotonic()
            raise RuntimeError("a request succeeded without its other side")

        self._failed_at = self._watcher.submit(wait)

    def _all_succeed(self, transfers: list[kvxferd.Transfer]) -> bool:
        try:
            for transfer in transfers:
                transfer.result(_WAIT_SECONDS)
        except kvxferd.TransferError:
            return False
        finally:
            self._engine.finished()
        return True

    def _contents(self, ids: list[str]) -> np.ndarray:
        hashes = b"".join(hashlib.blake2b(id.encode(), digest_size=8).digest() for id in ids)
        places = np.arange(len(self._planes) * _BLOCK_WORDS, dtype=np.uint64)
        contents = places.reshape(-1, 1, _BLOCK_WORDS) + np.frombuffer(hashes, np.uint64)[:, None]
        return np.asarray(contents)
