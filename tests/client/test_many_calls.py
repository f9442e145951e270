"""Calls in a batch, and what a call costs beside many open transfers."""

import random

import pytest
from support.fixtures import fixed
from support.kv import SOURCE, TARGET, TOKENS, keys
from support.waiting import eventually, succeed
from support.work import lines_run

from kvxferd._client.readers import ReadersByBlock
from kvxferd._wire import Wire

transport = fixed("shm")
daemon_settings = fixed({"pool": {"host_bytes": "32MiB"}})


@pytest.fixture
def writes(prefill, monkeypatch):
    """The bytes of each write that prefill's own calls make. Its thread is kept from writing."""
    connection, flush, sizes = prefill._transfers.connection, Wire.flush, []

    def counted(wire):
        if wire is connection._wire:
            sizes.append(wire.unsent_bytes)
        return flush(wire)

    in_thread = connection._flush
    with connection._lock:
        monkeypatch.setattr(Wire, "flush", counted)
        monkeypatch.setattr(connection, "_flush", lambda w: not connection._closing or in_thread(w))
        monkeypatch.setattr(connection, "_watch", lambda wire, now: None)
    return sizes


def test_a_batch_is_one_write_when_its_outermost_block_ends(prefill, decode, writes):
    with prefill.batch():
        with prefill.batch():
            out = prefill.send("r", blocks=[], tokens=TOKENS, slot=0)
        out.extend(SOURCE)
        prefill.compute("r", SOURCE)
        held = prefill._transfers.connection._wire.unsent_bytes
        assert not writes
    assert writes == [held]
    succeed(decode.fetch("r", prefill), out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_nothing_waits_for_the_end_of_a_batch_in_vain(nodes, prefill, decode, writes):
    with prefill.batch():
        succeed(prefill.keep("r"))
        assert prefill.hits("r") == len(SOURCE)
        writes.clear()
        outs = [prefill.send(f"r{n}", blocks=SOURCE, tokens=TOKENS) for n in range(100)]
        assert 1 <= len(writes) <= 10  # the daemon starts on a long one
    succeed(decode.fetch("r99", prefill), outs[-1])
    with pytest.raises(ValueError, match="already open"), prefill.batch():  # noqa: PT012
        out = prefill.offer("before")
        prefill.offer("before")
    succeed(decode.fetch("before", prefill))
    eventually(out.done)


def test_a_load_and_a_restart_cost_the_same_beside_any_number_of_sends(prefill):
    succeed(prefill.keep("r", SOURCE))
    out = prefill.send("preempted", blocks=[], tokens=TOKENS, slot=0)

    def work():
        loads = []
        with prefill.batch():
            prefill.hits("r")  # so that nothing is unsent, and the batch holds these two
            lines = lines_run(lambda: loads.append(prefill.load(keys("r"), blocks=TARGET)))
            lines += lines_run(out.restart)
        succeed(*loads)
        return lines

    alone = work()
    spare = next(block for block in SOURCE if block not in TARGET)
    for number in range(500):
        prefill.send(f"r{number}", blocks=[spare], tokens=1)
    assert work() <= alone + 20


def test_the_index_of_readers_agrees_with_their_tables():
    rng, index, tables = random.Random(0), ReadersByBlock(), {}
    for _ in range(2000):
        reader = rng.choice("abcdef")
        if rng.random() < 0.6:
            blocks = rng.choices(range(12), k=3)
            index.add(reader, blocks)
            tables.setdefault(reader, []).extend(blocks)
        else:
            index.remove(reader, tables.pop(reader, []))
        asked = set(rng.sample(range(12), 2))
        assert index.of(asked) == {each for each, table in tables.items() if asked & set(table)}
    for reader, table in tables.items():
        index.remove(reader, table)
    assert not any(vars(index).values())
