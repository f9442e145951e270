"""Signal queues that are removed or unusable, and the guard of a keyed one, which is left on."""

import contextlib
import random
import time

import pytest
import sysv_ipc
from support.faults import own_queue_keys
from support.fixtures import fixed
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import SETTLE, await_heard, eventually, succeed

CHUNK = (0, 0, TOKENS)
transport = fixed("tcp")


def overlaps(prefill, decode, signal):
    """Moves a request. Returns whether its first layer came before the step's end."""
    decode.reset()
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    prefill.write("r", SOURCE)
    with prefill.step([CHUNK]) as step:
        signal(step)
        early = into.wait_layer(0, SETTLE)
    succeed(into, out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))
    return early


def await_removal_logged(daemon, key):
    def logged():
        lines = (line for line in daemon.log() if line["message"] == "cannot read a signal queue")
        return [line for line in lines if int(line["queue_key"], 16) == key % 2**32]

    assert "RemoveIPC" in eventually(logged)[0]["detail"]


def test_a_removed_private_queue_is_replaced_and_its_unread_signals_are_made_up_for(
    nodes, prefill, decode
):
    key = own_queue_keys(nodes.near)[-1]
    out, into = prefill.send("a", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("a", prefill)
    await_heard(prefill, decode)
    with nodes.near.frozen():
        prefill.compute("a", SOURCE)
        queue = sysv_ipc.MessageQueue(key)
        assert queue.current_messages > 0
        queue.remove()
    succeed(into, out)
    decode.assert_holds(("a", TARGET, 0, TOKENS))
    await_removal_logged(nodes.near, key)
    eventually(lambda: overlaps(prefill, decode, lambda step: step.layer_written(0)))
    prefill.close()
    with pytest.raises(sysv_ipc.ExistentialError):
        sysv_ipc.MessageQueue(key)


def test_a_removed_keyed_queue_is_replaced_for_a_sender_that_opens_it_again(
    nodes, decode, queue, sender, cleanup
):
    prefill = nodes.prefill(signals="external", queue_key=queue.key)
    queue.remove()
    await_removal_logged(nodes.near, queue.key)
    sender.do("queue", queue.key)
    cleanup.callback(sysv_ipc.MessageQueue(queue.key).remove)
    cleanup.callback(prefill.close)
    eventually(lambda: overlaps(prefill, decode, lambda _: sender.signal(0, 3, CHUNK)))
    with nodes.near.frozen():  # the new queue is guarded too
        sender.signal(0, 9, CHUNK)


def test_a_rank_detaches_although_its_queue_takes_no_message(cluster, queue):
    daemon = cluster.daemon()
    prefill = cluster.worker(daemon, signals="external", queue_key=queue.key)
    queue.max_size = 0
    prefill.close()
    daemon.await_metric("ranks", 0)


def test_pauses_under_the_guard_cost_only_overlap(nodes, decode, queue, sender):
    """Prompts are equally long, so a run that counted for a later step would send stale KV."""
    prefill, rng = nodes.prefill(signals="external", queue_key=queue.key), random.Random(0)
    sender.do("queue", queue.key)
    read, steps = nodes.near.growth("signals_total"), 16
    with contextlib.ExitStack() as pause:
        for number in range(steps):
            request, table = f"r{number}", list(range(number * 4, number * 4 + 4))
            prefill.send(request, blocks=table, tokens=64, slot=0)
            decode.fetch(request, prefill, table, 64)
            with prefill.step([(0, 0, 64)]):
                for layer in range(4):
                    if rng.random() < 0.25:
                        pause.close()
                        time.sleep(0.02)  # for the daemon to act on what it takes as written
                        if rng.random() < 0.5:
                            pause.enter_context(nodes.near.frozen())
                    prefill.write(request, table, 0, 64, [layer])
                    sender.signal(layer, layer, (0, 0, 64))
    ended = []
    eventually(lambda: ended.extend(prefill.finished() + decode.finished()) or len(ended) == 32)
    succeed(*ended)
    decode.assert_holds(*((f"r{n}", range(n * 4, n * 4 + 4), 0, 64) for n in range(steps)))
    assert read() < 4 * steps  # the guard has discarded some
    eventually(lambda: overlaps(prefill, decode, lambda _: sender.signal(0, 3, CHUNK)))
