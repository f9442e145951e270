"""DP ranks share a node's windows, staging memory and links by what each needs."""

import contextlib
import os
import struct
import subprocess
import sys

import pytest
from support.devices import one_device
from support.fixtures import fixed
from support.freezing import freeze
from support.kv import SOURCE, TARGET, TOKENS
from support.staged import HALF, Numpy
from support.waiting import await_heard, eventually, fail, settles, succeed

from kvxferd import AttentionMetadataView, Rank

TOKEN = 512  # bytes in a layer
WINDOW = 8192
TOTAL = 4 * WINDOW
SKEWED = [TOKENS, 8, 8, 0]
SHORT = 8 * TOKEN
SHARED_STAGING = 192 << 10  # with one slot of the ring, a whole request
STAGING = {"staging": {"ring_bytes": "64KiB", "shared_bytes": SHARED_STAGING}}
GATE = {"gate": {"sends": True, "window_bytes": WINDOW, "deadline_seconds": 600}}
EQUAL = {"dp": {"sizing": "equal"}}
ELSEWHERE = list(range(40, 47))

transport = fixed("tcp")
daemon_settings = fixed({**GATE, **STAGING, "pool": {"host_bytes": "1MiB"}})


def by_dp(daemon, name, **labels):
    found = [s for s in daemon.samples() if s.name == f"kvxferd_dp_{name}"]
    return [s.value for s in found if labels.items() <= s.labels.items()]


def await_by_dp(daemon, name, values):
    eventually(lambda: by_dp(daemon, name) == values, f"{name} == {values}")


class DpGroup:
    """Four DP ranks, each with one request or none, and a rank that receives them all."""

    def __init__(self, cluster, daemon, decode, tokens=SKEWED, **options):
        self.daemon, self.decode, self.tokens = daemon, decode, tokens
        self.ranks = [
            cluster.worker(daemon, rank=Rank(dp=dp, dp_size=4), **options) for dp in range(4)
        ]
        self._before = by_dp(daemon, "bytes_total", direction="send")
        self._transfers, self._held = [], []
        for dp, count in enumerate(tokens):
            if count:
                self.ranks[dp].write(f"r{dp}", SOURCE, 0, count)
                out = self.ranks[dp].send(f"r{dp}", blocks=SOURCE, tokens=count, slot=0)
                self.expect(out, count)

    def expect(self, out, count=TOKENS):
        table = [8 * len(self._held) + block for block in range(7)]
        self._transfers += [out, into := self.decode.fetch(out.id, self.daemon, table, count)]
        self._held.append((out.id, table, 0, count))
        return into

    @contextlib.contextmanager
    def step(self, counts=None, **fields):
        """Afterwards every request must arrive, exactly."""
        view = counts and AttentionMetadataView(dp_global_token_nums=counts, **fields)
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(rank.step([(0, 0, count)] if count else [], view))
                for rank, count in zip(self.ranks, self.tokens, strict=True)
            ]
        succeed(*self._transfers)
        self.decode.assert_holds(*self._held)

    def sent(self):
        now = by_dp(self.daemon, "bytes_total", direction="send")
        return [after - before for after, before in zip(now, self._before, strict=True)]


@pytest.fixture
def dp_group_of(nodes, shared_daemons):
    def form(tokens=SKEWED, **options):
        options = {"model": nodes.model, "shape": HALF, **options}
        decode = nodes.decode(model=options["model"], shape=HALF)
        return DpGroup(shared_daemons, nodes.near, decode, tokens, **options)

    return form


def begin_layer(layer, *steps):
    for step in steps:
        step.layer_written(layer)
        step.attention_start(layer)


# Windows


@pytest.mark.parametrize("device", [None, Numpy()], ids=["mapped", "staged"])
def test_metadata_keeps_room_for_ranks_that_have_not_written_yet(dp_group_of, device):
    dp_group, long = dp_group_of(device=device), TOTAL - 2 * SHORT
    with dp_group.step(SKEWED) as steps:
        await_by_dp(dp_group.daemon, "window_bytes", [long, SHORT, SHORT, 0])
        begin_layer(0, steps[0])
        settles(dp_group.sent, [long, 0, 0, 0])
        begin_layer(0, *steps[1:])
        settles(dp_group.sent, [long, SHORT, SHORT, 0])
        begin_layer(1, *steps)
        settles(dp_group.sent, [2 * long, 2 * SHORT, 2 * SHORT, 0])


def test_signals_alone_count_from_when_they_come_and_the_total_holds(dp_group_of):
    dp_group = dp_group_of()
    with dp_group.step() as steps:
        begin_layer(0, steps[0])
        settles(dp_group.sent, [TOTAL, 0, 0, 0])
        begin_layer(0, *steps[1:])
        await_by_dp(dp_group.daemon, "waiting_bytes", [TOKENS * TOKEN - TOTAL, SHORT, SHORT, 0])
        settles(dp_group.sent, [TOTAL, 0, 0, 0])
        steps[0].layer_written(1)
        await_by_dp(dp_group.daemon, "waiting_bytes", [2 * TOKENS * TOKEN - TOTAL, SHORT, SHORT, 0])
        for step in steps:
            step.attention_end(0)
        for step in steps:
            step.attention_start(1)
        settles(dp_group.sent, [2 * TOTAL - 2 * SHORT, SHORT, SHORT, 0])


def test_equal_sizing_gives_each_rank_its_own_window(cluster, nodes):
    dp_group = DpGroup(cluster, cluster.daemon(**GATE, **EQUAL), nodes.decode(), model=nodes.model)
    with dp_group.step(SKEWED) as steps:
        begin_layer(0, *steps)
        settles(dp_group.sent, [WINDOW, SHORT, SHORT, 0])


def test_idle_and_decoding_ranks_reserve_nothing_and_their_earlier_transfers_go_on(dp_group_of):
    dp_group = dp_group_of([TOKENS, TOKENS, 0, 0])
    with dp_group.step([TOKENS, TOKENS, 0, 0], dp_is_decode=[0, 1, 0, 0]) as steps:
        await_by_dp(dp_group.daemon, "window_bytes", [TOTAL, 0, 0, 0])
        steps[3].__exit__(None, None, None)
        eventually(dp_group.expect(dp_group.ranks[3].offer("idle"), TOKENS).done)
        dp_group.expect(dp_group.ranks[1].offer("decoding", ELSEWHERE))
        await_by_dp(dp_group.daemon, "window_bytes", [TOTAL / 2, TOTAL / 2, 0, 0])
        begin_layer(0, steps[0])
        steps[1].attention_start(0)
        settles(dp_group.sent, [TOTAL / 2, TOTAL / 2, 0, 4 * TOKENS * TOKEN])


def test_a_gated_load_gets_what_the_other_ranks_leave(dp_group_of):
    dp_group = dp_group_of([0, 8, 0, 0])
    loaded = dp_group.daemon.growth("dp_bytes_total", dp="0", direction="load")
    succeed(dp_group.ranks[0].keep("old"))
    with dp_group.step([0, 8, 0, 0]) as steps:
        load = dp_group.ranks[0].recall("old")
        await_by_dp(dp_group.daemon, "window_bytes", [TOTAL - SHORT, SHORT, 0, 0])
        steps[0].attention_start(0)
        settles(loaded, TOTAL - SHORT)
        steps[1].attention_start(0)
        steps[1].attention_end(0)
        settles(loaded, TOTAL)
    succeed(load)


@pytest.mark.parametrize("counts", [[0, 0, 0, 0], SKEWED[::-1], [2**31 - 1] * 4])
def test_wrong_counts_hold_up_nothing_that_is_written(dp_group_of, counts):
    dp_group = dp_group_of(device=Numpy())
    with dp_group.step(counts) as steps:
        for step in steps:
            step.layer_written(0)
        await_by_dp(dp_group.daemon, "waiting_bytes", [TOKENS * TOKEN, SHORT, SHORT, 0])
        for step in reversed(steps):
            step.attention_start(0)
        for step in steps[1:]:
            eventually(lambda: dp_group.sent()[1:3] == [SHORT, SHORT])
            step.attention_end(0)
        settles(dp_group.sent, [TOTAL - 2 * SHORT, SHORT, SHORT, 0])


# The link


def transfers_of_frames(data_connection):
    at = 0
    while at < len(data_connection):
        _, pieces, payload, _, transfer = struct.unpack_from("<4IQ", data_connection, at)
        at += 48 + 16 * pieces + payload
        yield transfer


@pytest.mark.parametrize(("sizing", "low", "high"), [("auto", 0.03, 0.1), ("equal", 0.4, 0.6)])
def test_the_long_transfers_share_of_frames_beside_a_short_one(
    cluster, proxy_to, sizing, low, high
):
    near = cluster.daemon(send_rate_bytes_per_second="2MB/s", dp={"sizing": sizing})
    decode = cluster.worker(cluster.daemon(transport="tcp", connections_per_peer=1))
    proxy, transfers = proxy_to(near), []
    requests = [("long", list(range(32)), 0, 512), ("short", list(range(32, 48)), 0, 256)]
    with contextlib.ExitStack() as steps:
        for dp, (request, table, _, tokens) in enumerate(requests):
            rank = cluster.worker(near, rank=Rank(dp=dp, dp_size=2))
            transfers.append(rank.offer(request, table, tokens, slot=0, written=16))
            transfers.append(decode.fetch(request, proxy, table, tokens))
            steps.enter_context(rank.step([(0, 16, tokens - 16)]))
            near.await_metric("dp_bytes_total", 4 * 16 * TOKEN, dp=str(dp))
        with near.frozen():  # so that both become ready at once
            steps.close()
    succeed(*transfers)
    decode.assert_holds(*requests)
    frames = list(transfers_of_frames(proxy.data_connection_bytes))
    short = [index for index, transfer in enumerate(frames) if transfer != frames[0]]
    meanwhile = frames[short[len(short) // 2] : short[-1]]
    assert low < meanwhile.count(frames[0]) / len(meanwhile) < high


# The shared staging


def staged_pair(cluster, daemon, device, **options):
    options = {"shape": HALF, **options}
    return [cluster.worker(daemon, device, rank=Rank(dp=dp, dp_size=2), **options) for dp in (0, 1)]


def borrow_everything(daemon, rank, decode, device, request):
    """Only with all of the shared staging can a whole request be ordered from a device that
    stands."""
    decode.reset()
    out = rank.offer(request)
    device.synchronize()
    with device.copies_stalled():
        into = decode.fetch(request, daemon)
        daemon.await_metric("dp_staging_bytes", SHARED_STAGING, dp=str(rank.rank.dp))
        # Each layer may end in a slot that is partly filled.
        eventually(lambda: daemon.metric("dp_waiting_bytes") <= 4 * 4096)
    succeed(into, out)
    decode.assert_holds((request, TARGET, 0, TOKENS))
    daemon.await_metric("dp_staging_bytes", 0)


def test_each_rank_in_turn_may_borrow_all_of_the_shared_staging(late_device, nodes, shared_daemons):
    decode = nodes.decode(shape=HALF)
    for rank in staged_pair(shared_daemons, nodes.near, late_device, model=nodes.model):
        borrow_everything(nodes.near, rank, decode, late_device, f"r{rank.rank.dp}")


@one_device
def test_a_mapped_rank_that_comes_first_costs_the_others_no_shared_staging(late_device, nodes):
    nodes.prefill(rank=Rank(dp=0, dp_size=2), shape=HALF)
    rank = nodes.prefill(device=late_device, rank=Rank(dp=1, dp_size=2), shape=HALF)
    borrow_everything(nodes.near, rank, nodes.decode(shape=HALF), late_device, "r")


@one_device
def test_a_rank_that_closes_amid_copies_returns_the_shared_staging(
    late_device, nodes, shared_daemons
):
    decode = nodes.decode(shape=HALF)
    leaver, other = staged_pair(shared_daemons, nodes.near, late_device, model=nodes.model)
    with late_device.copies_stalled():
        out, into = leaver.offer("lost"), decode.fetch("lost", nodes.near)
        await_by_dp(nodes.near, "staging_bytes", [SHARED_STAGING, 0])
        leaver.close()
    fail("cancelled", out, into)
    borrow_everything(nodes.near, other, decode, late_device, "r")


@one_device
def test_a_new_daemon_lends_new_shared_staging_while_copies_into_the_old_run(
    late_device, cluster, nodes
):
    daemon, decode = cluster.daemon(**STAGING), nodes.decode(shape=HALF)
    rank, _ = staged_pair(cluster, daemon, late_device, model=nodes.model)
    with late_device.copies_stalled():
        out, into = rank.offer("lost"), decode.fetch("lost", daemon)
        await_by_dp(daemon, "staging_bytes", [SHARED_STAGING, 0])
        daemon.kill()
        fail("daemon_lost", out)
        into.cancel()
        daemon.start()
        await_by_dp(daemon, "staging_bytes", [0, 0])
    succeed(rank.offer("first"), decode.fetch("first", daemon))
    decode.assert_holds(("first", TARGET, 0, TOKENS))
    borrow_everything(daemon, rank, decode, late_device, "second")


def test_a_rank_that_hangs_and_dies_with_the_shared_staging_stops_no_other(nodes, doomed):
    options = {"model": "test/model", "shape": HALF}
    child, decode = doomed(nodes.near, staged=True, dp_size=2), nodes.decode(**options)
    other = nodes.prefill(device=Numpy(), rank=Rank(dp=1, dp_size=2), **options)
    child.call("offer", "lost")
    freeze(child.process.pid)
    lost = decode.fetch("lost", nodes.near, ELSEWHERE)
    await_by_dp(nodes.near, "staging_bytes", [SHARED_STAGING, 0])
    succeed(other.offer("beside"), decode.fetch("beside", nodes.near))
    decode.assert_holds(("beside", TARGET, 0, TOKENS))
    child.process.kill()
    fail("engine_lost", lost)
    succeed(other.offer("after"), decode.fetch("after", nodes.near))
    decode.assert_holds(("after", TARGET, 0, TOKENS))
    eventually(lambda: nodes.near.proc("maps").read_text().count("kvxferd-staging-ring") == 1)


# Metrics and status


def status(daemon, **env):
    command = [sys.executable, "-m", "kvxferd", "status", "--socket", daemon.socket]
    text = subprocess.check_output(
        command, text=True, cwd=daemon.log_path.parent, env={**os.environ, **env}
    )
    return text.rpartition("\n\n")[2]  # the last engine's table


def test_metrics_and_status_show_each_ranks_tokens_budget_and_bytes(dp_group_of):
    dp_group = dp_group_of([TOKENS, 8, 0, 0])
    with dp_group.step([TOKENS, 8, 3, 0], dp_is_decode=[0, 0, 1, 0]) as steps:
        await_by_dp(dp_group.daemon, "window_bytes", [TOTAL - SHORT, SHORT, 0, 0])
        begin_layer(0, *steps)
        settles(dp_group.sent, [TOTAL - SHORT, SHORT, 0, 0])
        assert by_dp(dp_group.daemon, "tokens") == [TOKENS, 8, 3, 0]
        assert by_dp(dp_group.daemon, "step_bytes") == [4 * TOKENS * TOKEN, 4 * SHORT, 0, 0]
        assert [" ".join(line.split()) for line in status(dp_group.daemon).splitlines()[1:]] == [
            "dp ranks state tokens from step window staging waiting sent received saved loaded",
            "0 1 step 100 metadata 200.0KiB 28.0KiB 0B 22.0KiB 28.0KiB 0B 0B 0B",
            "1 1 step 8 metadata 16.0KiB 4.0KiB 0B 0B 4.0KiB 0B 0B 0B",
            "2 1 decode 3 metadata 0B 0B 0B 0B 0B 0B 0B 0B",
            "3 1 idle 0 metadata 0B 0B 0B 0B 0B 0B 0B 0B",
        ]
    for rank in dp_group.ranks:
        rank.close()
    await_by_dp(dp_group.daemon, "tokens", [])
    assert dp_group.sent() == [4 * TOKENS * TOKEN, 4 * SHORT, 0, 0]


def test_status_shows_any_name_as_text_and_the_largest_step(nodes):
    assert "No rank" in status(nodes.near)
    shape = {"layers": 32, "kv_heads": 16, "head_dim": 128}
    rank = nodes.prefill(model="模型\x1b[2J\n", name="a\u202eb", blocks=1, shape=shape)
    with rank.step([(slot, 0, 2**31 - 1) for slot in range(1 << 16)]):
        title, _, row = status(nodes.near, PYTHONIOENCODING="ascii").splitlines()
    assert title == r"'\u6a21\u578b\x1b[2J\n' ('a\u202eb'), compact transfers"
    assert row.split()[:5] == ["0", "1", "step", str((2**31 - 1) << 16), "signals"]


def test_frames_taken_back_from_the_ring_fit_the_shared_staging_smaller_slots(cluster):
    staging = {"ring_bytes": "1MiB", "shared_bytes": "1MiB"}
    link = {"transport": "tcp", "heartbeat_timeout_seconds": 30}
    near = cluster.daemon(staging=staging, send_rate_bytes_per_second="300MB", **link)
    options = {"blocks": 128, "shape": {**HALF, "head_dim": 128}}
    table, tokens = list(range(128)), 2048
    prefill = cluster.worker(near, Numpy(), rank=Rank(dp_size=2), **options)
    fars = [cluster.daemon(**link) for _ in range(5)]
    decodes = [cluster.worker(far, **options) for far in fars]
    prefill.write("r", table, 0, tokens)
    intos = [decode.fetch(f"r{n}", near, table, tokens) for n, decode in enumerate(decodes)]
    for decode in decodes:
        await_heard(prefill, decode)
    with contextlib.ExitStack() as frozen:
        for far in fars:
            frozen.enter_context(far.frozen())
        outs = [prefill.send(f"r{n}", blocks=table, tokens=tokens) for n in range(len(fars))]
        eventually(lambda: near.metric("ring_waits_total", direction="to_host"))
        assert not outs[0].wait(0.3)
    succeed(*intos, *outs)
    for decode in decodes:
        decode.assert_holds(("r", table, 0, tokens))
