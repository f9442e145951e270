"""Reported failures in which a peer dies or restarts, and rolling upgrades."""

import socket

import pytest
import sysv_ipc
from support.cases import WHOLE, await_attached, begin, only_mapped, only_tcp
from support.faults import own_queue_keys
from support.kv import SOURCE, TOKENS
from support.waiting import SETTLE, WAIT_SECONDS, fail, succeed
from support.wire import hear, say

import kvxferd
from kvxferd._core.address import Address
from kvxferd._core.protocol.framing import ProtocolError, agree

CHUNK = (0, 0, TOKENS)


@only_tcp
def test_one_reset_does_not_ban_a_healthy_peer(case, proxy_to):
    """https://github.com/sgl-project/sglang/issues/13054"""
    (prefill, decode), proxy = case.ranks(), proxy_to(case.near)
    out, into, step = begin(prefill, decode, "r0", 1, source=proxy)
    proxy.cut()
    step.__exit__(None, None, None)
    succeed(out, into)
    for index in range(1, 10):
        table = range(7 * index - 7, 7 * index)
        succeed(prefill.offer(f"r{index}"), decode.fetch(f"r{index}", proxy, table))


def test_fifty_requests_to_a_frozen_peer_do_not_hold_up_fifty_to_another(case):
    """https://github.com/kvcache-ai/Mooncake/issues/828"""
    case.near = case.start(data_threads=1, heartbeat_timeout_seconds=30)
    size = {"blocks": 101, "shape": {"block_size": 128, "layers": 1, "head_dim": 4}}
    (prefill, stuck), healthy = case.ranks(**size), case.rank(case.near, name="healthy", **size)
    offer = lambda index, **options: prefill.offer(f"r{index}", [index], **options)  # noqa: E731
    intos = [stuck.fetch(f"r{index}", prefill, [index]) for index in range(51)]
    succeed(offer(50))  # so the source has heard of the others
    with case.far.frozen():
        patient = [offer(index) for index in range(25)]
        hurried = [offer(index, timeout=0.3) for index in range(25, 50)]
        for index in range(51, 101):
            succeed(offer(index), healthy.fetch(f"r{index}", prefill, [index]))
        fail("timeout", *hurried)
        assert not any(out.done() for out in patient)
    succeed(*patient, *intos[:25])


@pytest.mark.parametrize("victim", ["near", "far"])
def test_a_killed_daemon_fails_its_transfers_and_its_engine_registers_again(case, victim):
    """https://github.com/LMCache/LMCache/issues/3206"""
    setattr(case, victim, daemon := case.start())
    prefill, decode = case.ranks()
    outs = [prefill.send(id, blocks=SOURCE, tokens=TOKENS, slot=ord(id)) for id in "ab"]
    intos = [decode.fetch(id, prefill, range(at, at + 7)) for id, at in (("a", 40), ("b", 50))]
    out, into, step = begin(prefill, decode, "c", 1)
    sides = [(prefill, [*outs, out]), (decode, [*intos, into])]
    (engine, mine), (_, theirs) = sides if victim == "near" else reversed(sides)
    (key,) = own_queue_keys(daemon)
    daemon.kill()
    fail("daemon_lost", *mine, engine.fetch("while it is down", case.near, [63], 1))
    for transfer in theirs:
        with pytest.raises(kvxferd.TransferError, match=r"peer_lost|daemon_lost"):
            transfer.result(WAIT_SECONDS)
    step.layer_written(1)
    with pytest.raises(sysv_ipc.ExistentialError):
        sysv_ipc.MessageQueue(key)

    decode.reset()
    daemon.start()
    await_attached(engine)
    step.__exit__(None, None, None)
    out, into, step = begin(prefill, decode, "r", 4)
    succeed(into, out)
    decode.assert_holds(WHOLE)


@only_tcp
def test_a_foreign_senders_stale_messages_count_for_nothing_after_a_restart(queue, sender, case):
    case.near = case.start()
    prefill = case.rank(case.near, signals="external", queue_key=queue.key)
    decode = case.rank(case.far)
    sender.do("queue", queue.key)
    case.near.kill()
    for _ in range(20):  # the queue holds two of these 80 messages
        with prefill.step([CHUNK]):
            sender.signal(0, 3, CHUNK)
    with prefill.step([CHUNK]):
        case.near.start()
        await_attached(prefill)
        sender.signal(0, 3, CHUNK)  # a whole run, of a step that this daemon never heard of
    prefill._session.signals.close()  # its guard discards a burst if the daemon pauses for 50 ms
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    with prefill.step([CHUNK]):
        assert not into.wait_layer(0, SETTLE)
        prefill.write("r", SOURCE)
        sender.signal(0, 3, CHUNK)
        succeed(into, out)
    decode.assert_holds(WHOLE)


@only_tcp
@only_mapped
@pytest.mark.parametrize(
    ("ours", "agreed"), [([1], 0), ([1, 2], 0), ([2, 3, 99], 3), ([98, 99], 0)]
)
def test_a_receiver_of_other_versions_gets_the_newest_in_common_or_both_lists(case, ours, agreed):
    with socket.create_connection(Address.parse(case.near.address), WAIT_SECONDS) as control:
        say(control, type="hello", versions=ours, checksums=True)
        answer = hear(control)
    assert answer.get("version", 0) == agreed
    assert agreed or f"speaks [3], its caller {ours}" in answer["detail"]


@only_tcp
@only_mapped
@pytest.mark.parametrize("answer", ["refused", "welcome"])
def test_a_source_of_other_versions_fails_the_receive_with_both(case, cleanup, answer):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    into = case.rank(case.far).fetch("r", f"127.0.0.1:{listener.getsockname()[1]}")
    control = cleanup.enter_context(listener.accept()[0])
    with pytest.raises(ProtocolError) as refusal:
        agree([99], hear(control)["versions"])
    welcome = {"version": 99, "token": "t", "checksums": True, "carries": True}
    say(control, type=answer, detail=str(refusal.value), local_socket=None, **welcome)
    fail("protocol", into, naming="99")
    fail("protocol", into, naming="[3]")


@only_tcp
@only_mapped
def test_a_client_that_is_newer_than_its_daemon_is_told_both_versions(case, monkeypatch):
    monkeypatch.setattr("kvxferd._core.protocol.client.CLIENT_VERSIONS", (99,))
    with pytest.raises(kvxferd.DaemonError, match=r"3, 4, 5\], its caller \[99\]; upgrade"):
        kvxferd.connect(case.near.socket, model=case.model)
