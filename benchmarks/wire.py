"""What compact transfers put on the wire, and what they cost in time at their worst."""

import contextlib
import socket
import statistics
import threading
import time

from benchmarks.deployment import BLOCK_TOKENS, Pace, Shape, Side, deployment
from kvxferd._core.address import Address

_LENGTHS = (100, 113, 257, 1000, 4097)


def overhead() -> dict[str, float]:
    """Of the request with the most overhead. The first one also pays for opening the link."""
    shape, counts = Shape(kv_heads=1), []
    with (
        deployment(shape, max(_LENGTHS), Side(), Side()) as ours,
        contextlib.closing(_CountingProxy(ours.sources[0])) as proxy,
    ):
        ours.sources = [proxy.address]
        for tokens in _LENGTHS:
            before = proxy.bytes
            ours.run([tokens], Pace(rest_seconds=0.002))
            counts.append((proxy.bytes - before, tokens * shape.token_bytes))
    wire, valid = max(counts, key=lambda count: count[0] / count[1])
    return {"wire_kib": wire / 1024, "valid_kib": valid / 1024}


def partial_block(staged: bool, repeats: int) -> dict[str, float]:
    """In HND, one token of a block is a run for each head, and the whole block a single run."""
    side = Side(staged=staged)
    times: dict[int, list[float]] = {1: [], BLOCK_TOKENS: []}
    with deployment(Shape(order="HND"), BLOCK_TOKENS, side, side) as ours:
        for _ in range(1 + repeats):
            for tokens, seconds in times.items():
                ours.open([tokens])
                time.sleep(0.005)  # for the two sides to meet
                seconds += ours.burst([tokens])
                ours.check([tokens])
    compact, whole = (statistics.median(seconds[1:]) * 1e6 for seconds in times.values())
    return {"compact_us": compact, "whole_us": whole}


class _CountingProxy:
    """Counts what all its connections carry, both ways."""

    def __init__(self, target: str) -> None:
        self.bytes = 0
        self._lock = threading.Lock()
        self._target = Address.parse(target)
        self._sockets = [listener := socket.create_server(("127.0.0.1", 0))]
        self.address = str(Address(*listener.getsockname()))
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def close(self) -> None:
        for sock in self._sockets:
            with contextlib.suppress(OSError), sock:
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(self._target)
                self._sockets += ends
                for way in (ends, ends[::-1]):
                    threading.Thread(target=self._forward, args=way, daemon=True).start()

    def _forward(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                with self._lock:
                    self.bytes += len(data)
                sink.sendall(data)
