"""Staged transfers that end with copies in flight, behind slow peers, or on a failing device."""

import time

import pytest
from support.devices import Cpu, one_device
from support.fixtures import fixed
from support.kv import FULL, SOURCE, TARGET, TOKENS, keys
from support.staged import TINY_RING
from support.waiting import LIMIT, SETTLE, WAIT_SECONDS, eventually, fail, succeed

WHOLE = ("r", TARGET, 0, TOKENS)
SETTINGS = {**TINY_RING, "pool": {"host_bytes": "16MiB"}}
transport = fixed("tcp")
daemon_settings = fixed(SETTINGS)


def await_write_in_flight(worker, transfer):
    eventually(lambda: worker._transfers.device_copier.writes(transfer._state.entry))


def assert_stays_untouched(worker):
    worker.reset()
    time.sleep(0.05)
    worker.assert_holds()


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("receive", "cancel"),
        ("receive", "sender cancels"),
        ("receive", "timeout"),
        ("load", "cancel"),
        ("load", "timeout"),
    ],
)
def test_it_is_not_done_while_the_device_copier_can_write(
    late_device, nodes, prefill, kind, ending
):
    decode = nodes.decode(device=late_device)
    succeed(decode.keep("a"))
    decode.finished()
    timeout = LIMIT if ending == "timeout" else None
    out = prefill.offer("a")
    with late_device.copies_stalled():
        if kind == "load":
            into = decode.recall("a", timeout=timeout)
        else:
            into = decode.fetch("a", prefill, timeout=timeout)
        await_write_in_flight(decode, into)
        if ending != "timeout":
            (into if ending == "cancel" else out).cancel()
        nodes.far.await_metric("open_transfers", 0)
        assert not into.wait(SETTLE)
        assert decode.finished() == []
    fail("timeout" if timeout else "cancelled", into)
    assert decode.finished() == [into]
    assert_stays_untouched(decode)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(WHOLE)


@one_device
def test_closing_does_not_free_blocks_that_the_device_copier_can_write(late_device, nodes, prefill):
    decode = nodes.decode(device=late_device)
    with late_device.copies_stalled():
        out, into = prefill.offer("r"), decode.fetch("r", prefill)
        await_write_in_flight(decode, into)
        decode.close()
        fail("cancelled", out)
        assert not into.done()
    fail("cancelled", into)
    assert_stays_untouched(decode)


@pytest.mark.parametrize("ending", ["cancel", "restart"])
def test_a_late_read_of_blocks_given_back_is_discarded(late_device, nodes, decode, ending):
    prefill = nodes.prefill(device=late_device)
    into = decode.fetch("r", prefill)
    with late_device.copies_stalled():
        out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
        save = prefill.save(keys("r", 1), blocks=SOURCE[:1], slot=0)
        prefill.compute("r", SOURCE)
        nodes.near.await_metric("ring_used_bytes", 16 << 10)
        getattr(out, ending)()
        save.cancel()
        fail("cancelled", save)
        prefill.reset(("the next owner", SOURCE, 0, FULL))
    time.sleep(SETTLE)
    decode.assert_holds()
    assert prefill.hits("r") == 0
    if ending == "cancel":
        fail("cancelled", out, into)
        out = prefill.send("r", blocks=[], tokens=TOKENS, slot=0)
        into = decode.fetch("r", prefill)
    out.extend(table := list(range(40, 47)))
    prefill.compute("r", table)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_writes_of_an_old_attempt_never_count_for_the_new_one(late_device, nodes, prefill):
    decode = nodes.decode(device=late_device)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with late_device.copies_stalled():
        into = decode.fetch("r", prefill)
        prefill.write("first attempt", SOURCE)
        with prefill.step([(0, 0, TOKENS)]) as step:
            step.layer_written(0)
            await_write_in_flight(decode, into)
            out.restart()
        out.extend(SOURCE)
        prefill.compute("r", SOURCE)
        assert not into.wait(SETTLE)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_a_new_daemon_takes_over_a_ring_with_copies_in_flight(late_device, cluster, nodes):
    daemon, other = cluster.daemon(**SETTINGS), nodes.prefill()
    staged = cluster.worker(daemon, device=late_device, model=nodes.model)
    with late_device.copies_stalled():
        save = staged.keep("old")
        other.offer("a")
        into = staged.fetch("a", other, list(range(40, 47)))
        await_write_in_flight(staged, into)
        eventually(lambda: daemon.metric("ring_used_bytes", direction="to_host"))
        daemon.kill()
        fail("daemon_lost", save)
        daemon.start()
        eventually(lambda: daemon.metric("ring_capacity_bytes"))
        assert not into.done()
        staged.reset(("b", [50, 51], 0, 32))
        later = [other.offer("r"), staged.fetch("r", other)]
        later += [
            staged.send("b", blocks=[50, 51], tokens=32),
            other.fetch("b", staged, [50, 51], 32),
        ]
        assert not later[1].wait(SETTLE)
    fail("daemon_lost", into)
    succeed(*later)
    staged.write("the next owner", range(40, 47))
    late_device.synchronize()
    staged.assert_holds(WHOLE, ("b", [50, 51], 0, 32), ("the next owner", range(40, 47), 0, TOKENS))
    other.assert_holds(("r", SOURCE, 0, TOKENS), ("b", [50, 51], 0, 32))


def test_more_stalled_peers_than_slots_do_not_stop_a_healthy_one(nodes, proxy_to):
    options = {"blocks": 136, "shape": {"kv_heads": 8, "head_dim": 128, "layers": 2}}
    prefill, decode = nodes.prefill(device=Cpu(), **options), nodes.decode(**options)
    table, tokens, spare = list(range(128)), 128 * 16, list(range(128, 135))
    prefill.write("large", table, 0, tokens)
    proxies, stalled = [proxy_to(nodes.near) for _ in range(5)], []
    sent, waits = nodes.near.growth("bytes_total"), nodes.near.growth("ring_waits_total")
    for id, proxy in zip("abcde", proxies, strict=True):
        proxy.data_connections_open.clear()
        stalled += [
            prefill.send(id, blocks=table, tokens=tokens),
            decode.fetch(id, proxy, table, tokens),
        ]

    def backed_up():
        before = sent()
        time.sleep(SETTLE)
        return 0 < before == sent()

    eventually(backed_up)
    assert waits() > 0
    succeed(prefill.offer("r", spare), decode.fetch("r", prefill, spare))
    assert not any(transfer.done() for transfer in stalled)
    for transfer in stalled[2:]:
        transfer.cancel()
    proxies[0].data_connections_open.set()
    succeed(*stalled[:2])  # with the frames whose slots were taken back
    assert all(transfer.wait(WAIT_SECONDS) for transfer in stalled)
    decode.assert_holds(("large", table, 0, tokens), ("r", spare, 0, TOKENS))


@one_device
def test_a_stuck_device_copier_fails_reads_at_the_stall_limit_and_may_recover(late_device, cluster):
    daemon = cluster.daemon(stall_timeout_seconds=LIMIT, **SETTINGS)
    prefill, decode = cluster.worker(daemon, late_device), cluster.worker(daemon, name="decode")
    with late_device.copies_stalled():
        fail("device", prefill.keep("a"), prefill.offer("a"), decode.fetch("a", daemon))
    daemon.await_metric("ring_used_bytes", 0)
    succeed(prefill.keep("r"), prefill.offer("r"), decode.fetch("r", daemon))
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize("noticed_by", ["mover", "call"])
def test_a_device_fault_ends_its_ranks_transfers_only(late_device, nodes, prefill, noticed_by):
    faulty, healthy = nodes.decode(device=late_device), nodes.decode(name="healthy")
    into = faulty.fetch("a", prefill)
    save = faulty.save(keys("a"), blocks=range(40, 47), slot=0)
    late_device.synchronize()
    time.sleep(0.05)
    with late_device.broken():
        if noticed_by == "call":
            fail("device", faulty.send("b", blocks=SOURCE, tokens=TOKENS))
        fail("device", prefill.offer("a"), into, save)
        succeed(prefill.offer("r"), healthy.fetch("r", prefill))
        fail("device", faulty.fetch("later", prefill))
        faulty.close()
    healthy.assert_holds(WHOLE)
    assert healthy.hits("a") == 0
