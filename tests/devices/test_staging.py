"""An engine's own tensors, in any arrangement, pass exactly through a ring of eight small slots."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.devices import Cpu
from support.fixtures import fixed
from support.kv import BLOCK_BYTES, FULL, SHAPE, SOURCE, TARGET, TOKENS, keys
from support.staged import HALF, TINY_RING, Numpy, Placement
from support.waiting import eventually, succeed

import kvxferd
from kvxferd import _memory

WHOLE = ("r", TARGET, 0, TOKENS)
SMALL = {"blocks": 32, "shape": {"layers": 2, "kv_heads": 2, "head_dim": 8}}
tcp_only = pytest.mark.parametrize("transport", ["tcp"], scope="module")
_numbers = itertools.count()

daemon_settings = fixed({**TINY_RING, "pool": {"host_bytes": "16MiB"}})


@pytest.mark.parametrize("staged", ["sender", "receiver", "both"])
def test_mapped_and_staged_ends_mix(device, nodes, staged):
    prefill = nodes.prefill(device=None if staged == "receiver" else device)
    decode = nodes.decode(device=None if staged == "sender" else device)
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    prefill.compute("r", SOURCE)
    succeed(into)
    decode.assert_holds(WHOLE)
    succeed(out)
    prefill.assert_holds(("r", SOURCE, 0, TOKENS))


@tcp_only
@pytest.mark.parametrize("order", ["NHD", "HND"])
def test_chunks_that_split_blocks_reach_a_receiver_that_has_some(device, nodes, order):
    options = {"device": device, "shape": {"order": order}}
    prefill, decode = nodes.prefill(**options), nodes.decode(**options)
    into = decode.fetch("r", prefill, have=37, tokens=99)
    out = prefill.send("r", blocks=[], tokens=TOKENS, slot=0)
    for cached, new, blocks in (0, 40, SOURCE[:3]), (40, 40, SOURCE[3:5]), (80, 20, SOURCE[5:]):
        out.extend(blocks)
        prefill.compute("r", SOURCE, cached, new)
    succeed(into, out)
    decode.assert_holds(("r", TARGET, 37, 99))


def check_placement(nodes, device, placement, shape, have=5, tokens=TOKENS):
    """Each direction meets a mapped rank, so that a wrong place cannot cancel itself out."""
    options = {"blocks": 32, "shape": shape, "model": f"{nodes.model}/{next(_numbers)}"}
    staged = nodes.prefill(device=device, placement=placement, **options)
    mapped = nodes.decode(**options)
    with staged.engine, mapped.engine:
        staged.reset(("out", SOURCE, 0, tokens))
        out = staged.send("out", blocks=SOURCE, tokens=tokens)
        succeed(mapped.fetch("out", staged, tokens=tokens, have=have), out)
        mapped.assert_holds(("out", TARGET, have, tokens))
        staged.reset()
        succeed(staged.fetch("in", mapped, tokens=tokens, have=have), mapped.offer("in"))
        staged.assert_holds(("in", TARGET, have, tokens))


PLACEMENTS = {
    "dense": Placement(gaps={}, offset=0),
    "planes within a block": Placement("lbpthd"),
    "planes within a token": Placement("lbtphd", {}),
    "layers within a block": Placement("blpthd", {"b": 1}),
    "heads first": Placement("lphbtd"),
    "padded heads": Placement(gaps={"h": 3, "t": 1, "b": 5}, offset=1),
    "every other element": Placement(gaps={"d": 1}),
    "transposed": Placement("lpbhdt"),
}


@tcp_only
@pytest.mark.parametrize("name", PLACEMENTS)
def test_views_of_one_allocation(device, nodes, name):
    check_placement(nodes, device, PLACEMENTS[name], SMALL["shape"])


@tcp_only
@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(
    placement=st.builds(
        Placement,
        st.permutations("lpbthd").map("".join) | st.just(""),
        st.dictionaries(st.sampled_from("lpbthd"), st.integers(1, 3), max_size=3),
        st.integers(0, 9),
        st.sets(st.sampled_from("lpbthd")).map(sorted),
    ),
    order=st.sampled_from(["NHD", "HND"]),
    heads=st.integers(1, 3),
    dim=st.sampled_from([1, 6, 40]),
    span=st.lists(st.integers(0, TOKENS), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_any_view_even_with_negative_strides(nodes, placement, order, heads, dim, span):
    shape = {**HALF, "layers": 2, "kv_heads": heads, "head_dim": dim, "order": order}
    check_placement(nodes, Numpy(), placement, shape, *span)


def test_a_request_a_hundred_times_the_ring_streams_through(nodes):
    table, tokens = list(range(200)), 200 * 16 - 3
    prefill, decode = (make(device=Cpu(), blocks=200) for make in (nodes.prefill, nodes.decode))
    succeed(decode.fetch("r", prefill, table[::-1], tokens), prefill.offer("r", table, tokens))
    decode.assert_holds(("r", table[::-1], 0, tokens))


def test_many_transfers_of_every_kind_interleave_both_ways(device, nodes):
    ranks = nodes.prefill(device=device, blocks=72), nodes.decode(device=device, blocks=72)
    tables = [list(range(3 * i, 3 * i + 3)) for i in range(24)]
    transfers, expected = [], {rank: [] for rank in ranks}
    for side, (rank, other) in enumerate((ranks, ranks[::-1])):
        succeed(rank.keep("old", tables[20]))
        expected[rank] += [("old", table, 0, 48) for table in tables[20:]]
        for slot in range(10):
            id, mine, theirs = f"{side} {slot}", tables[slot], tables[10 + slot]
            transfers += [
                other.fetch(id, rank, theirs, 45),
                rank.send(id, blocks=mine, tokens=45, slot=slot),
                rank.save(keys(id, 2), blocks=mine[:2], slot=slot),
            ]
            expected[rank].append((id, mine, 0, 45))
            expected[other].append((id, theirs, 0, 45))
    for side, rank in enumerate(ranks):
        transfers += [rank.recall("old", table) for table in tables[21:]]
        with rank.step([(slot, 0, 45) for slot in range(10)]) as step:
            for layer in rank.layers:
                for slot in range(10):
                    rank.write(f"{side} {slot}", tables[slot], 0, 45, [layer])
                step.layer_written(layer)
    succeed(*transfers)
    for side, rank in enumerate(ranks):
        rank.assert_holds(*expected[rank])
        rank.reset()
        succeed(rank.recall(f"{side} 9", [1, 0]))
        rank.assert_holds((f"{side} 9", [1, 0], 0, 32))


@tcp_only
def test_the_rings_metrics(late_device, nodes):
    prefill, decode = nodes.prefill(device=late_device), nodes.decode(device=late_device)
    sides = (nodes.near, "to_host"), (nodes.far, "to_device")
    waits = nodes.far.growth("ring_waits_total", direction="to_device")
    for daemon, direction in sides:
        assert daemon.metric("ring_capacity_bytes", direction=direction) == 32 << 10
        assert daemon.metric("ring_used_bytes") == 0
    mapped = nodes.prefill(name="mapped")
    with late_device.copies_stalled():
        transfers = [prefill.keep("r"), mapped.offer("r"), decode.fetch("r", mapped)]
        eventually(lambda: waits() > 0)
        for daemon, direction in sides:
            used = eventually(lambda: daemon.metric("ring_used_bytes"))  # noqa: B023
            assert used == daemon.metric("ring_used_bytes", direction=direction) <= 32 << 10
    succeed(*transfers)
    for daemon, _ in sides:
        daemon.await_metric("ring_used_bytes", 0)


@tcp_only
def test_the_pool_takes_and_fills_interleaved_views(device, nodes):
    staged, mapped = (
        nodes.prefill(device=device, placement=Placement("lbtphd")),
        nodes.prefill(name="b"),
    )
    saved = nodes.near.growth("pool_bytes_total", direction="save")
    staged.reset(("a", SOURCE, 0, FULL))
    succeed(staged.save(keys("a"), blocks=SOURCE), mapped.keep("b"))
    staged.reset()
    mapped.reset()
    succeed(mapped.recall("a"), staged.recall("b"))
    mapped.assert_holds(("a", TARGET, 0, FULL))
    staged.assert_holds(("b", TARGET, 0, FULL))
    assert saved() == 14 * BLOCK_BYTES


def plane(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape or (8, 16, 4, 32), dtype=dtype)


def good_tensors():
    return [{"k": plane(), "v": plane()} for _ in range(4)]


def read_only():
    array = np.zeros((8, 16, 4, 32), np.float16)
    array.flags.writeable = False
    return array


@pytest.fixture
def engine(nodes):
    with kvxferd.connect(nodes.near.socket, model=nodes.model) as engine:
        yield engine


@tcp_only
def test_tensors_that_do_not_match_are_named_and_leave_the_rank_usable(engine):
    layout = kvxferd.Layout.attention(**SHAPE, dtype="float16")
    good = lambda *shape: plane(*shape, dtype=torch.float16)  # noqa: E731
    tensors = [{"k": good(), "v": good()} for _ in range(4)]
    needed = r".*needs float16 \[8, 16, 4, 32\]"
    for wrong, message in [
        (good(8, 4, 16, 32), r"float16 \[8, 4, 16, 32\]" + needed),
        (good(9, 16, 4, 32), r"\[9, 16, 4, 32\]" + needed),
        (good(8, 16, 128), r"\[8, 16, 128\]" + needed),
        (plane(), r"bfloat16 \[8, 16, 4, 32\]" + needed),
        (good(1, 16, 4, 32).expand(8, -1, -1, -1), "overlap"),
        (good().to("meta"), "meta"),
        (read_only(), "read-only"),
        (None, "expected a torch tensor"),
    ]:
        with pytest.raises(ValueError, match=f"layer 2, plane v: .*{message}"):
            engine.register(layout, [*tensors[:2], {"k": good(), "v": wrong}, tensors[3]])
    for wrong, message in [
        (tensors[:3], "has 3 layers, and this rank holds 4"),
        ([*tensors[:3], {"k": good()}], "layer 3 must be a dict"),
        ([(good(), good())] * 4, "layer 0 must be a dict"),
        (good(), "must be a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.register(layout, wrong)
    assert engine.register(layout, tensors)[3]["v"] is tensors[3]["v"]
    with pytest.raises(ValueError, match="has its cache already"):
        engine.register(layout, tensors)


@tcp_only
def test_tensors_on_two_devices_are_refused(late_device, engine):
    tensors, memory = good_tensors(), late_device.allocate(32 << 10)
    tensors[1]["k"] = late_device.view(memory, 0, plane().shape, plane().stride(), "bfloat16")
    with pytest.raises(ValueError, match=f"layer 1, plane k: .*{late_device.kind}:0.*on cpu"):
        engine.register(kvxferd.Layout.attention(**SHAPE), tensors)


@tcp_only
def test_a_ring_that_the_engine_has_no_room_for_names_both_sizes(engine, monkeypatch):
    layout = kvxferd.Layout.attention(**SHAPE)
    with monkeypatch.context() as patch:
        patch.setattr(_memory, "available_bytes", lambda: 12345)
        with pytest.raises(MemoryError, match=r"staging ring needs \d+ bytes.* 12345 are"):
            engine.register(layout, good_tensors())
    assert engine.register(layout, good_tensors()).blocks == 8


def test_one_tensor_for_two_layers_is_refused(nodes):
    planes = {name: np.zeros((2, 16, 1, 4), np.float16) for name in "kv"}
    layout = kvxferd.Layout.attention(layers=2, kv_heads=1, head_dim=4, dtype="float16")
    with (
        kvxferd.connect(nodes.near.socket, model=nodes.model) as engine,
        pytest.raises(ValueError, match=r"layer 1, plane k: .* memory of layer 0, plane k"),
    ):
        engine.register(layout, [planes] * 2)
