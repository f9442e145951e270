"""Layer signals from an engine's own code: FastDeploy's queue message and its two counters."""

import ctypes
import struct
from pathlib import Path

import pytest
import sysv_ipc
from support.fixtures import fixed
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import SETTLE, WAIT_SECONDS, awaits, eventually, fail, succeed

import kvxferd
from kvxferd import Rank
from kvxferd._daemon.config.keys import QueueConfig
from kvxferd._daemon.ranks.queue_keys import queue_key

CHUNK = (0, 0, TOKENS)

transport = fixed("tcp")


@pytest.fixture
def prefill(nodes, queue, sender, unguarded):
    sender.do("queue", queue.key)
    return nodes.prefill(signals="external", queue_key=queue.key)


def start(prefill, decode, request="r"):
    decode.reset()
    prefill.reset()
    return prefill.send(request, blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch(
        request, prefill
    )


def assert_streams_layer_by_layer(prefill, decode, sender):
    out, into = start(prefill, decode)
    with prefill.step([CHUNK]):
        for layer in range(4):
            assert not into.wait_layer(layer, 0.03)
            prefill.write("r", SOURCE, layers=[layer])
            sender.signal(layer, layer, CHUNK)
            assert into.wait_layer(layer, WAIT_SECONDS)
    succeed(into, out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def assert_waits_for_the_end_of_the_step(prefill, decode, signal):
    out, into = start(prefill, decode)
    with prefill.step([CHUNK]):
        signal()
        assert not into.wait_layer(1, SETTLE)
        prefill.write("r", SOURCE)
    succeed(into, out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_a_blocking_sender_streams_each_layer(prefill, decode, sender):
    for _ in range(2):
        assert_streams_layer_by_layer(prefill, decode, sender)


def test_signals_may_come_before_their_step_is_declared(prefill, decode, sender):
    out, into = start(prefill, decode)
    prefill.write("r", SOURCE)
    sender.signal(0, 2, CHUNK)
    assert not into.wait_layer(0, SETTLE)
    with prefill.step([CHUNK]):
        assert into.wait_layer(2, WAIT_SECONDS)
        assert not into.wait_layer(3, SETTLE)
    succeed(into, out)


def test_a_batch_of_chunks_among_idle_steps_and_steps_without_a_send(prefill, decode, sender):
    with prefill.step([(3, 0, 9)]):
        sender.signal(0, 3, (3, 0, 9))
    with prefill.step([(3, 9, 0)]):
        sender.signal(0, 3)
    out, into = start(prefill, decode)
    with prefill.step([(7, 5, 5), (0, 0, 40)]):
        prefill.write("r", SOURCE, 0, 40)
        sender.signal(0, 4, (0, 0, 40), (7, 5, 5))  # the fifth is a draft layer's
    with prefill.step([(0, 40, 60)]):
        assert not into.wait_layer(0, SETTLE)
        prefill.write("r", SOURCE, 40, 100)
        sender.signal(0, 4, (0, 40, 60))
        succeed(into, out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


def test_a_late_run_never_counts_for_the_next_prompt_of_equal_length(prefill, decode, sender):
    with prefill.step([CHUNK]):
        pass
    assert_waits_for_the_end_of_the_step(prefill, decode, lambda: sender.signal(0, 3, CHUNK))


def test_a_surplus_run_does_not_count_for_the_next_prompt(prefill, decode, sender):
    with prefill.step([CHUNK]):
        for _ in range(2):
            sender.signal(0, 3, CHUNK)
    assert_streams_layer_by_layer(prefill, decode, sender)


def test_a_step_with_no_new_tokens_has_no_run_and_sends_at_its_end(prefill, decode, sender):
    out, into = start(prefill, decode)
    with prefill.step([(0, TOKENS, 0)]):
        prefill.write("r", SOURCE)
    succeed(into, out)
    assert_streams_layer_by_layer(prefill, decode, sender)


def test_messages_from_before_attaching_count_for_nothing(nodes, decode, queue, sender):
    sender.do("queue", queue.key)
    sender.signal(0, 1, CHUNK)
    prefill = nodes.prefill(signals="external", queue_key=queue.key)
    assert_streams_layer_by_layer(prefill, decode, sender)


@pytest.mark.parametrize("fault", ["gap", "unequal chunks", "no start"])
def test_doubt_lasts_until_the_step_ends(nodes, prefill, decode, sender, fault):
    def signal():
        if fault == "gap":
            sender.signal(0, 0, CHUNK)
        sender.signal(*((0, 3, (0, 0, 99)) if fault == "unequal chunks" else (2, 3, CHUNK)))
        nodes.near.await_metric("ranks_in_doubt", 1)
        sender.signal(0, 3, CHUNK)

    def step():
        prefill.write("r", SOURCE, layers=[0])
        signal()

    assert_waits_for_the_end_of_the_step(prefill, decode, step)
    nodes.near.await_metric("ranks_in_doubt", 0)
    assert_streams_layer_by_layer(prefill, decode, sender)


def test_malformed_messages_are_counted_and_the_reader_goes_on(
    nodes, prefill, decode, queue, sender
):
    words = lambda *values: struct.pack(f"{len(values)}i", *values)  # noqa: E731
    malformed = [
        b"",
        b"short",
        words(513, 0).ljust(6152, b"\0"),
        words(-1, 0),
        words(1, -1, *CHUNK),
        words(2, 0, *CHUNK),
        words(1, 0, 0, -5, 100),
        words(1, 0, *CHUNK).ljust(8000, b"\0"),
    ]
    before = nodes.near.metric("signals_total", outcome="malformed")
    for message in malformed:
        queue.send(message)
    nodes.near.await_metric("signals_total", before + len(malformed), outcome="malformed")
    assert_streams_layer_by_layer(prefill, decode, sender)


def test_the_sender_never_stalls_whatever_the_peer_does(cluster, queue, sender, unguarded):
    near, far = (cluster.daemon(transport="tcp", heartbeat_timeout_seconds=30) for _ in range(2))
    options = {"blocks": 128, "shape": {"kv_heads": 8, "head_dim": 128, "layers": 8}}
    prefill = cluster.worker(near, signals="external", queue_key=queue.key, **options)
    decode, table = cluster.worker(far, **options), list(range(128))
    sender.do("queue", queue.key)
    assert queue.max_size // 6152 == 2 or Path("/proc/sys/kernel/msgmnb").read_text() != "16384\n"
    succeed(prefill.offer("warm"), decode.fetch("warm", prefill))
    out = prefill.send("r", blocks=table, tokens=2048, slot=0)
    into = decode.fetch("r", prefill, table, 2048)
    awaits(near, ("send", "engine", 0))
    with far.frozen():
        for _ in range(200):
            with prefill.step([(0, 0, 2048)]):
                sender.signal(0, 7, (0, 0, 2048))
        assert not out.done()
        assert near.metric("signals_total") > 1500
    succeed(into, out)


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_the_sender_never_stalls_whatever_its_daemon_does(cluster, queue, sender, fault):
    near, far = cluster.daemon(), cluster.daemon()
    prefill = cluster.worker(near, signals="external", queue_key=queue.key)
    decode = cluster.worker(far)
    sender.do("queue", queue.key)

    def run_steps():
        for _ in range(20):
            with prefill.step([CHUNK]):
                sender.signal(0, 3, CHUNK)

    if fault == "frozen":
        with near.frozen():
            run_steps()
    else:
        near.kill()
        run_steps()
        near.start()
        eventually(lambda: prefill._transfers.connection.up)
    # Signals that were lost or left over may delay a step, but never let one go early.
    assert_waits_for_the_end_of_the_step(prefill, decode, lambda: sender.signal(0, 0, (0, 0, 1)))
    assert_streams_layer_by_layer(prefill, decode, sender)


def test_a_keyed_queue_outlives_the_rank_and_the_daemon(cluster, queue):
    near = cluster.daemon()
    cluster.worker(near, signals="external", queue_key=queue.key).close()
    near.stop()
    assert sysv_ipc.MessageQueue(queue.key).id == queue.id


def test_the_ends_of_steps_still_count_when_someone_removes_the_queue(prefill, decode, queue):
    queue.remove()
    assert_waits_for_the_end_of_the_step(prefill, decode, lambda: None)


def test_the_default_key_is_the_one_that_libc_gives_the_engine(cluster, sender, cleanup):
    near = cluster.daemon(queue={"path": str(cluster.folder), "dp_ranks_per_node": 4})
    prefill = cluster.worker(near, signals="external", rank=Rank(dp=6, dp_size=8))
    key = ctypes.CDLL(None).ftok(bytes(cluster.folder), 1024 + 2)
    cleanup.callback(sysv_ipc.MessageQueue(key).remove)
    sender.do("ftok", cluster.folder, 1024 + 2)
    assert_streams_layer_by_layer(prefill, cluster.worker(cluster.daemon()), sender)


def test_each_scheme_gives_the_engines_key(tmp_path):
    def key(index, **config):
        rank = Rank(tp=index % 2, tp_size=2, dp=index // 2, dp_size=128)
        return queue_key(QueueConfig(path=str(tmp_path), **config), rank, None)

    for index in (0, 1, 127, 128, 255):
        assert key(index) == ctypes.CDLL(None).ftok(bytes(tmp_path), 1024 + index)
    status = tmp_path.stat()
    assert (
        key(3, scheme="custom") % 2**32
        == (status.st_dev % 16 * 256 + status.st_ino % 256) * 2**20 + 1027
    )
    shifted = [key(index, scheme="custom_shift", base_ids=(8002, 8002)) for index in range(4)]
    assert [k % 2**20 for k in shifted] == [0x1F420, 0x3E840, 0x7D080, 0xFA100]
    assert {k >> 20 for k in shifted} == {key(0, scheme="custom") >> 20}
    assert key(1, keys=(5, 0xFFFFFFF0)) == -16
    with pytest.raises(ValueError, match=r"queue.keys .* none for node-local rank 2"):
        key(2, keys=(5, 6))


def test_ranks_whose_keys_collide_are_refused(cluster, cleanup):
    settings = {"path": str(cluster.folder), "scheme": "custom_shift"}
    near = cluster.daemon(queue=settings)
    cluster.worker(near, signals="external", rank=Rank(tp=6, tp_size=8))
    key = queue_key(QueueConfig(**settings), Rank(tp=6, tp_size=8), None)
    cleanup.callback(sysv_ipc.MessageQueue(key).remove)
    with pytest.raises(ValueError, match=f"{key % 2**32:08x} collides with that of rank tp=6"):
        cluster.worker(near, signals="external", rank=Rank(tp=7, tp_size=8))
    with pytest.raises(ValueError, match="collides"):
        cluster.worker(near, signals="external", name="other", queue_key=key)


def test_a_key_path_that_is_missing_is_named(cluster):
    near = cluster.daemon(queue={"path": str(cluster.folder / "absent")})
    with pytest.raises(ValueError, match=r"queue.path .*absent"):
        kvxferd.connect(near.socket, model="m", signals="external")


def test_two_engines_with_our_client_never_share_a_queue(nodes, decode):
    first, second = nodes.prefill(name="first"), nodes.prefill(name="second")
    out, into = start(first, decode)
    with first.step([CHUNK]):
        second.send("other", blocks=SOURCE, tokens=TOKENS, slot=0)
        second.compute("other", SOURCE)
        assert not into.wait_layer(0, SETTLE)
        out.cancel()
    fail("cancelled", into)


@pytest.mark.parametrize("stored_step", [None, 100001])
def test_counters_say_how_far_a_declared_step_has_come(nodes, decode, sender, suffix, stored_step):
    if stored_step is not None:  # a restarted engine goes on from here, and soon wraps
        path = Path(f"/dev/shm/splitwise_complete_prefilled_step_{suffix}")
        path.write_bytes(struct.pack("i", stored_step))
    prefill = nodes.prefill(signals="counters", counter_suffix=suffix)
    sender.do("counters", suffix)
    for _ in range(3):
        out, into = start(prefill, decode)
        with prefill.step([CHUNK]):
            assert not into.wait_layer(0, 0.05)  # the layer counter still shows the last pass
            sender.do("pass")
            prefill.write("r", SOURCE, layers=[0, 1])
            sender.do("layer", 1)
            assert into.wait_layer(0, WAIT_SECONDS)
            assert into.wait_layer(1, WAIT_SECONDS)
            assert not into.wait_layer(2, 0.05)
            prefill.write("r", SOURCE, layers=[2, 3])
            sender.do("layer", 3)
            succeed(into, out)
        decode.assert_holds(("r", TARGET, 0, TOKENS))
    with pytest.raises(ValueError, match="counters collide"):
        nodes.prefill(signals="counters", counter_suffix=suffix, name="other")
