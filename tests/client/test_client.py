"""The client's arguments: wrong ones raise at once, and change nothing."""

import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.fixtures import fixed
from support.kv import SHAPE, SOURCE, TARGET, TOKENS
from support.waiting import SETTLE, WAIT_SECONDS, fail, succeed

import kvxferd
from kvxferd import Layout, Rank
from kvxferd._memory import available_bytes

transport = fixed("shm")


def test_a_daemon_that_is_not_running_gets_an_error_that_says_how_to_start_it(cluster):
    with pytest.raises(kvxferd.DaemonError, match=r"absent\.sock: start one with `kvxferd serve"):
        kvxferd.connect(cluster.folder / "absent.sock", model="m")
    daemon = cluster.daemon()
    with pytest.raises(ValueError, match="path of the daemon's Unix socket"):
        kvxferd.connect(daemon.address, model="m")
    daemon.kill()
    with pytest.raises(ConnectionError, match="kvxferd serve"):
        kvxferd.connect(daemon.socket, model="m")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model": ""}, "model"),
        ({"name": "x" * 513}, "name"),
        ({"rank": 0}, "rank"),
        ({"signals": "externl"}, "signals"),
        ({"queue_key": 5}, "queue_key goes with"),
        ({"signals": "external", "queue_key": 2**32}, "queue_key"),
        ({"signals": "external", "queue_key": 0}, "key is 0"),
        ({"signals": "counters", "counter_suffix": "../x"}, "counter_suffix"),
    ],
)
def test_connect(nodes, options, named):
    with pytest.raises(ValueError, match=named):
        kvxferd.connect(nodes.near.socket, **{"model": "m", **options})


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: Rank(tp=2, tp_size=2), "tp must"),
        (lambda: Rank(dp_size=0), "dp_size"),
        (lambda: Layout.attention(**{**SHAPE, "layers": 513}), "layers"),
        (lambda: Layout.attention(**{**SHAPE, "head_dim": 1.5}), "head_dim"),
        (lambda: Layout.attention(**{**SHAPE, "order": "nhd"}), "order"),
        (lambda: Layout.attention(**SHAPE, dtype="bf16"), "dtype must be one of"),
    ],
)
def test_ranks_and_layouts(build, named):
    with pytest.raises(ValueError, match=named):
        build()


BAD_FOR_BOTH = [
    ({"blocks": [*SOURCE[:6], 64]}, "block id 64 is out of range"),
    ({"blocks": [-1, *SOURCE[1:]]}, "block id -1 is out of range"),
    ({"blocks": SOURCE[:6]}, "too short: 100 tokens need 7 blocks"),
    ({"blocks": [1.0] * 7}, "blocks must be a list"),
    ({"blocks": None}, "blocks must be a list"),
    ({"tokens": -1}, "tokens"),
    ({"tokens": True}, "tokens"),
    ({"id": ""}, "id must"),
    ({"id": 7}, "id must"),
    ({"id": "\ud800"}, "id must"),
    ({"id": "é" * 257}, "id must"),
    ({"tag": b"x" * 257}, "tag"),
    ({"timeout": -1}, "timeout"),
    ({"timeout": math.nan}, "timeout"),
]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        *BAD_FOR_BOTH,
        ({"written": 101}, "written"),
        ({"slot": -1}, "slot"),
        ({"written": 48}, "needs a slot"),
    ],
)
def test_send(prefill, options, named):
    with pytest.raises(ValueError, match=named):
        prefill.send(**{"id": "r", "blocks": SOURCE, "tokens": TOKENS, **options})
    assert not prefill.offer("r").done()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        *BAD_FOR_BOTH,
        ({"have": 101}, "have"),
        ({"blocks": [1] * 7}, "stands twice"),
        ({"blocks": [*SOURCE[:6], SOURCE[0]], "have": 96}, "stands twice"),
        ({"source": "localhost"}, "source: 'localhost' is not an address"),
        ({"source": "0.0.0.0:1"}, "cannot be dialled"),
        ({"source": []}, "source must list"),
    ],
)
def test_receive(nodes, decode, options, named):
    call = {"id": "r", "source": nodes.near.address, "blocks": SOURCE, "tokens": TOKENS}
    with pytest.raises(ValueError, match=named):
        decode.receive(**{**call, **options})
    assert not decode.receive(**call).done()


def test_an_open_id_and_a_held_slot_are_refused(prefill):
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=3)
    for call in (lambda: prefill.offer("r"), lambda: prefill.fetch("r", prefill)):
        with pytest.raises(ValueError, match="'r' is already open"):
            call()
    with pytest.raises(ValueError, match="slot 3 is held by request 'r'"):
        prefill.offer("other", slot=3)
    out.cancel()
    assert not prefill.offer("r", slot=3).done()


def test_a_step_that_the_table_does_not_cover_raises_and_can_be_tried_again(prefill, decode):
    out = prefill.send("r", blocks=SOURCE[:6], tokens=TOKENS, slot=0)
    with pytest.raises(ValueError, match="table of 'r' is too short"):
        prefill.compute("r", SOURCE)
    with pytest.raises(ValueError, match="out of range"):
        out.extend([64])
    out.extend(SOURCE[6:])
    prefill.compute("r", SOURCE)
    succeed(decode.fetch("r", prefill), out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))


@pytest.mark.parametrize("chunks", [None, [5], [(0, 0)], [(0, -1, 1)], [(0, 0, 1), (0, 1, 1)]])
def test_step(prefill, chunks):
    with pytest.raises(ValueError, match="step"):
        prefill.step(chunks)


def test_layers_have_the_models_global_numbers(nodes):
    prefill = nodes.prefill(rank=Rank(pp=1, pp_size=2))
    into = nodes.decode(rank=prefill.rank).fetch("pp", prefill)
    prefill.send("pp", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, 0, TOKENS)]) as step:
        written = step.layer_written
        for wrong in (4, -1, 2**70, True, 2.0):
            with pytest.raises(ValueError, match="layer must be an integer from 2 to 3"):
                written(wrong)
        written(layer=np.int64(3))
        assert into.wait_layer(3, WAIT_SECONDS)
        assert not into.wait_layer(2, 0)
        written(2)
        succeed(into)
        for call in (step.layer_written, step.attention_start, prefill.offer("r").wait_layer):
            with pytest.raises(ValueError, match="layer must be an integer from 2 to 3, not 1"):
                call(1)
    with pytest.raises(RuntimeError, match="not open"):
        written(2)
    with pytest.raises(IndexError):
        prefill.cache[0]


def test_any_text_is_an_id_and_arrays_are_tables(prefill, decode):
    request = 'ü"\n{}\0 ../$(x) %s'
    prefill.write(request, SOURCE)
    out = prefill.send(request, blocks=torch.tensor(SOURCE), tokens=np.int32(TOKENS))
    succeed(decode.fetch(request, prefill, np.array(TARGET)), out)
    decode.assert_holds((request, TARGET, 0, TOKENS))


@pytest.mark.parametrize(
    ("order", "rank", "shape"),
    [
        ("NHD", Rank(), (9, 16, 4, 32)),
        ("HND", Rank(tp=1, tp_size=2), (9, 2, 16, 32)),
        ("NHD", Rank(tp=5, tp_size=8), (9, 16, 1, 32)),
    ],
)
def test_the_cache_is_torch_tensors_over_the_pool(nodes, order, rank, shape):
    with kvxferd.connect(nodes.near.socket, model="m", rank=rank) as engine:
        layout = Layout.attention(**{**SHAPE, "order": order}, dtype=torch.bfloat16)
        cache = engine.allocate(layout, blocks=9)
    tensor = cache[2]["v"]
    assert (tensor.shape, tensor.dtype, len(list(cache))) == (shape, torch.bfloat16, 4)
    tensor[0, 0, 0, 1] = 1.0
    assert bytes(cache.memory(2, "v")[:4]) == b"\0\0\x80\x3f"
    del cache, engine
    assert tensor.sum() == 1


def test_allocate(nodes):
    layout = Layout.attention(**SHAPE)
    with (
        kvxferd.connect(nodes.near.socket, model="m", rank=Rank(tp_size=3)) as engine,
        pytest.raises(ValueError, match="kv_heads 4 cannot be split over tp_size 3"),
    ):
        engine.allocate(layout, 1)
    with kvxferd.connect(nodes.near.socket, model="m", rank=Rank(pp=1, pp_size=2)) as engine:
        with pytest.raises(RuntimeError, match="allocate"):
            engine.send("r", blocks=[], tokens=0)
        with pytest.raises(MemoryError, match=r"needs \d+ bytes of memory, and \d+ are available"):
            engine.allocate(layout, 2**28)
        with pytest.raises(ValueError, match="layers must be"):
            engine.allocate(layout, 1, layers=range(3, 5))
        assert engine.allocate(layout, 1, layers=range(1, 4)).layers == range(1, 4)
        with pytest.raises(ValueError, match="cache already"):
            engine.allocate(layout, 1)
    with pytest.raises(RuntimeError, match="closed"):
        engine.send("r", blocks=[], tokens=0)


def test_available_memory_is_the_least_of_the_host_and_each_cgroup(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8 kB\n",
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "5000\n",
        "sys/fs/cgroup/pod/memory.current": "3000\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 2500\ninactive_file 500\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert available_bytes(tmp_path) == 2500
    (tmp_path / "sys/fs/cgroup/pod/memory.max").write_text("max\n")
    assert available_bytes(tmp_path) == 8192


def test_past_the_limit_of_open_transfers_comes_a_refusal_that_names_it(prefill):
    outs = [prefill.send(f"r{i}", blocks=[0], tokens=1) for i in range(16385)]
    fail("overloaded", outs.pop(), naming="16384")
    assert not any(out.done() for out in outs)


def test_a_transfer_error_survives_a_process_pool():
    error = pickle.loads(pickle.dumps(kvxferd.TransferError("timeout", "why")))
    assert (error.reason, str(error)) == ("timeout", "timeout: why")


@pytest.mark.parametrize("call", ["attention_start", "attention_end"])
def test_an_attention_call_can_say_that_its_layer_is_written(prefill, decode, call):
    prefill.write("r", SOURCE)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    into = decode.fetch("r", prefill)
    with prefill.step([(0, 0, TOKENS)]) as step:
        attention = getattr(step, call)
        attention(0)
        attention(1, written=False)
        attention(2, written=True)
        attention(layer=np.int64(3), written=True)
        assert all(into.wait_layer(layer, WAIT_SECONDS) for layer in (2, 3))
        assert not any(into.wait_layer(layer, 0) for layer in (0, 1))
        with pytest.raises(ValueError, match="written must be True or False, not 1"):
            attention(0, written=1)
        for wrong in (lambda: attention(0, True), lambda: step.layer_written(0, written=True)):
            with pytest.raises(TypeError):
                wrong()
    succeed(out, into)


def test_a_layers_arrival_wakes_the_thread_that_waits_for_it(prefill, decode, monkeypatch):
    monkeypatch.setattr("kvxferd._client.transfer._WAIT_SLICE_SECONDS", 10 * WAIT_SECONDS)
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    with ThreadPoolExecutor() as pool, prefill.step([(0, 0, TOKENS)]) as step:
        waiting = pool.submit(into.wait_layer, 0)
        time.sleep(SETTLE)
        step.layer_written(0)
        assert waiting.result(WAIT_SECONDS)
    succeed(out, into)


def test_the_public_classes_have_no_name_by_accident():
    def names(kind):
        return " ".join(name for name in dir(kind) if not name.startswith("_"))

    assert names(kvxferd.Step) == "attention_end attention_start layer_written"
    assert names(kvxferd.Transfer) == "cancel done id payload result wait wait_layer"
    assert names(kvxferd.Send) == (
        "cancel done extend id payload restart result set_payload wait wait_layer withdraw"
    )
    assert names(kvxferd.Cache) == "blocks layers layout memory"
    assert names(kvxferd.Engine) == (
        "address allocate batch close finished has_direct_path has_prefix_pool load locate lookup "
        "lookup_tiers "
        "pool_changes receive register save send step watch"
    )


def test_sources_can_be_checked_without_a_connection():
    assert kvxferd.parse_sources("Host:1") == ["host:1"]
    assert kvxferd.parse_sources(["[0::1]:2", "a:1", "[::1]:2"]) == ["[::1]:2", "a:1"]
    for wrong, problem in [
        ("a", "not an address"),
        (None, "not an address"),
        ("0.0.0.0:1", "cannot be dialled"),
        ([], "1 to 64 addresses"),
        (["a:1"] * 65, "1 to 64 addresses"),
    ]:
        with pytest.raises(ValueError, match=problem):
            kvxferd.parse_sources(wrong)
