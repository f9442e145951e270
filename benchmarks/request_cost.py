"""What a request costs beside many others, and with many ranks."""

import contextlib
import itertools
import statistics
import time

import kvxferd
from benchmarks.rows import HEAD, Series, row
from kvxferd._cli.launch import private_daemon
from kvxferd._core.errors import Failure
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.transfer.lifecycle import Timeouts
from kvxferd._core.transfer.rendezvous import PullRecord, SendRecord
from kvxferd._core.transfer.send_table import SendTable

_ROUNDS, _REPEATS, _BLOCKS = 5, 50, 8
_LAYOUT = kvxferd.Layout.attention(layers=1, kv_heads=64, head_dim=1, block_size=1)


def load_seconds(socket: str, open_sends: tuple[int, ...]) -> list[float]:
    """The calling thread's CPU time in one `load`, for an engine with each number, in turn."""
    own = list(range(_BLOCKS))
    keys = [bytes([number]) for number in own]
    samples: dict[kvxferd.Engine, list[float]] = {}
    with contextlib.ExitStack() as stack:
        for count in open_sends:
            engine = stack.enter_context(kvxferd.connect(socket, model=f"bench-{count}"))
            blocks = engine.allocate(_LAYOUT, (1 + count) * _BLOCKS).blocks
            engine.save(keys, blocks=own).result()
            for at in range(_BLOCKS, blocks, _BLOCKS):
                engine.send(f"{count}-{at}", blocks=range(at, at + _BLOCKS), tokens=_BLOCKS)
            samples[engine] = []
        for _ in range(_REPEATS):
            for engine, found in samples.items():
                began = time.thread_time()
                load = engine.load(keys, blocks=own)
                found.append(time.thread_time() - began)
                load.result()
    return [statistics.median(found) for found in samples.values()]


class _Effects:
    def __init__(self) -> None:
        self.streams = self.successes = 0

    def stream(self, send: SendRecord, pull: PullRecord) -> None:
        self.streams += 1

    def end(self, send: SendRecord, failure: Failure | None) -> None:
        self.successes += failure is None


def table_seconds(tp_size: int) -> float:
    """The sending daemon's table, for one request with so many ranks on each side."""
    ranks = [kvxferd.Rank(tp=tp, tp_size=tp_size) for tp in range(tp_size)]
    descs = [RankDescriptor("bench", "default", rank, _LAYOUT, 0, 1) for rank in ranks]
    effects, ids, samples = _Effects(), itertools.count(1), []
    table = SendTable(effects, Timeouts(30, 300))  # type: ignore[arg-type]
    for desc in descs:
        table.attach(desc)
    for _ in range(_REPEATS):
        began, numbers = time.thread_time(), [next(ids) for _ in descs]
        for id, desc in zip(numbers, descs, strict=True):
            send = SendRecord(id=id, rank_desc=desc, tokens=9, opened_at=0, timeout=None)
            table.open(send, 0)
            pull = PullRecord(
                link=1, transfer=id, request="", rank_desc=desc, have=0, tokens=9, tag=None
            )
            table.pull(pull, 0)
        for id in numbers:
            table.acknowledge(1, id, 0)
        samples.append(time.thread_time() - began)
    if not effects.streams == effects.successes == _REPEATS * tp_size:
        raise RuntimeError("not every rank was served once")
    return statistics.median(samples)


def main() -> None:
    def series(label: str, seconds: tuple[float, ...]) -> Series:
        return Series(label, [each * 1e6 for each in seconds], "µs")

    print(*HEAD, sep="\n")
    rounds = []
    for _ in range(_ROUNDS):
        with private_daemon(pool={"host_bytes": "16MiB"}) as daemon:
            loads = load_seconds(daemon.socket, (50, 5000))
        rounds.append((*loads, table_seconds(8), table_seconds(64)))
    few, many, narrow, wide = zip(*rounds, strict=True)
    print(
        row(
            "A `load` beside 5,000 open sends", series("", many), series("beside 50", few), high=1.5
        )
    )
    print(row("Pairing a request at TP 64", series("", wide), series("TP 8", narrow), high=9))


if __name__ == "__main__":
    main()
