"""Steps whose chunks and block tables come from attention metadata."""

import itertools
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fixtures import fixed
from support.kv import SOURCE, TARGET, TOKENS, keys
from support.shapes import Shape, kv, recurrent
from support.waiting import SETTLE, WAIT_SECONDS, fail, succeed

from kvxferd import AttentionMetadataView, ExpandedDecodeMetadataView, Rank, TransferError
from kvxferd._client.metadata.batch import checked_batch
from kvxferd._client.metadata.tables import Reading
from kvxferd._core import limits

WHOLE = ("r", TARGET, 0, TOKENS)
OTHER = [20, 21, 22, 23, 24, 25, 26]
FORMS = ["block_table", "paged"]
transport = fixed("tcp")
daemon_settings = fixed({"staging": {"ring_bytes": "1MiB"}, "pool": {"host_bytes": "4MiB"}})


@pytest.fixture
def staged(late_device, nodes):
    return nodes.prefill(device=late_device)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def sums(lengths):
    return [0, *itertools.accumulate(lengths)]


def tables_of(form, tables, lengths, size=16):
    if form == "block_table":
        width = max(map(len, tables)) + 1
        return {"block_table": [table + [0] * (width - len(table)) for table in tables]}
    return {
        "paged_kv_indptr": sums(map(len, tables)),
        "paged_kv_indices": [block for table in tables for block in table],
        "paged_kv_last_page_len": [length % size or size for length in lengths],
    }


def view(form, *sequences, put=ints, **fields):
    """Each sequence is (table, cached, new)."""
    tables, cached, new = zip(*sequences, strict=True)
    lengths = [sum(pair) for pair in zip(cached, new, strict=True)]
    fields = {**tables_of(form, tables, lengths), **fields}
    return AttentionMetadataView(
        kv_seq_lens_host_values=lengths,
        q_seq_lens_host_values=new,
        **{name: put(values) for name, values in fields.items()},
    )


class Inputs:
    """One allocation on a device, which the engine fills again for each step."""

    def __init__(self, device):
        self._device, self._memory, self._used = device, device.allocate(4096), 0

    def __call__(self, values):
        host, offset = ints(values), self._used
        self._used += host.nbytes
        self._device.write(self._memory, offset, host.numpy().tobytes())
        return self._device.view(self._memory, offset, host.shape, host.stride(), "int32")

    def reuse(self):
        self._device.write(self._memory, 0, bytes(4096))
        self._used = 0


def compute(worker, metadata, slots, *writes):
    with worker.step(metadata=metadata, slots=slots) as step:
        for layer in worker.layers:
            for write in writes:
                worker.write(*write, [layer])
            step.layer_written(layer)


def open_both(prefill, decode, blocks=()):
    out = prefill.send("r", blocks=blocks, tokens=TOKENS, slot=5)
    return out, decode.fetch("r", prefill)


def derived(metadata, slots, size=16):
    """The chunks, and each slot's blocks and state."""
    chunks, tables, _, _ = checked_batch(None, metadata, slots, 1, size)
    take = lambda slot, tokens: tables.take(Reading(), slot, tokens, True)()[1:3]  # noqa: E731
    return chunks, [take(slot, cached + new) for slot, cached, new in chunks]


KV_FIELDS = ["kv_seq_lens_host_values", "kv_seq_lens_host", "kv_seq_lens", "kv_cu_seq_lens"]
Q_FIELDS = ["q_seq_lens_host", "q_seq_lens", "q_cu_seq_lens", "qo_indptr"]
CONTAINERS = [
    list,
    ints,
    lambda values: np.array(values, np.int64),
    lambda values: np.array(values, np.int32, order="F"),
    lambda values: np.flip(np.flip(values).copy()),
    lambda values: ints(values).repeat_interleave(3, -1)[..., ::3],
]


@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_chunks_and_tables_are_those_that_the_metadata_was_built_from(rng):
    size, count = rng.choice([1, 4, 16]), rng.randint(1, 6)
    new = [rng.choice([1, size, rng.randint(1, 40)]) for _ in range(count)]
    kv = [added + rng.choice([0, size, rng.randint(0, 40)]) for added in new]
    ids = iter(rng.sample(range(1, 1000), 600))
    owners = [{token // size: next(ids) for token in range(length)} for length in kv]
    needed = [list(blocks.values()) for blocks in owners]
    allocated = [table + [next(ids) for _ in range(rng.randint(0, 2))] for table in needed]
    slots = [rng.choice([slot, slot, None]) for slot in rng.sample(range(50), count)]
    fields, states = {}, rng.sample(range(9), count)
    for form in rng.sample(FORMS, rng.randint(1, 2)):
        fields |= tables_of(form, allocated, kv, size)
    for names, lengths in ((KV_FIELDS, kv), (Q_FIELDS, new)):
        for name in rng.sample(names, rng.randint(1, 4)):
            bare = {"qo_indptr": sums(lengths), "q_cu_seq_lens": sums(lengths)[1:]}
            fields[name] = rng.choice([bare.get(name, lengths), sums(lengths)])
    fields["linear_state_indices"] = states
    metadata = SimpleNamespace(**{k: rng.choice(CONTAINERS)(v) for k, v in fields.items()})
    tracked = [row for row in range(count) if slots[row] is not None]
    assert derived(metadata, slots, size) == (
        [(slots[row], kv[row] - new[row], new[row]) for row in tracked],
        [(needed[row], states[row]) for row in tracked],
    )


def test_a_plain_prefill_needs_only_one_kind_of_lengths():
    table = ints([[4, 2]])
    for lengths in ({"q_seq_lens": ints([20])}, {"kv_cu_seq_lens": ints([0, 20])}):
        metadata = AttentionMetadataView(is_prefill=True, block_table=table, **lengths)
        assert derived(metadata, [3]) == ([(3, 0, 20)], [([4, 2], None)])


def test_padding_rows_may_hold_anything():
    metadata = SimpleNamespace(
        kv_seq_lens=[20, 0, 40],
        q_seq_lens=[1, 1, 1],
        linear_state_indices=[-1, -7, 0],
        **tables_of("paged", [[4, 2], [0], [0]], [20, 1, 1]),
    )
    assert derived(metadata, [3, None, None]) == ([(3, 19, 1)], [([4, 2], None)])


@pytest.mark.parametrize("form", FORMS)
def test_expanded_decode_rows_count_as_their_sequence(form):
    rows = [([4, 2], 15, 1), ([4, 2], 16, 1), ([9], 6, 1), ([9], 7, 1)]
    expected = ([(3, 15, 2), (1, 6, 2)], [([4, 2], None), ([9], None)])
    assert derived(view(form, *rows), [3, 3, 1, 1]) == expected

    def beside(lengths):
        tables = tables_of(form, [row[0] for row in rows], lengths)
        expanded = ExpandedDecodeMetadataView(
            enabled=True, kv_seq_lens_host_values=lengths, **{k: ints(v) for k, v in tables.items()}
        )
        return AttentionMetadataView(
            kv_seq_lens=ints([17, 8]), q_seq_lens=ints([2, 2]), expanded_decode_metadata=expanded
        )

    assert derived(beside([16, 17, 7, 8]), [3, 1]) == expected
    with pytest.raises(ValueError, match=r"expanded_decode_metadata\.kv_seq_lens_host_values"):
        derived(beside([16, 17, 8, 8]), [3, 1])


@pytest.mark.parametrize("form", FORMS)
def test_a_chunked_prefill_gets_its_tables_from_the_steps(device, nodes, decode, form):
    prefill, inputs = nodes.prefill(device=device), Inputs(device)
    out, into = open_both(prefill, decode)
    short = prefill.send("s", blocks=OTHER[:1], tokens=20, slot=0)
    fetched = decode.fetch("s", prefill, [40, 41], 20)
    first = view(form, ([50], 3, 1), (SOURCE[:3], 0, 40), (OTHER, 0, 24), put=inputs)
    compute(prefill, first, [None, 5, 0], ("r", SOURCE, 0, 40), ("s", OTHER, 0, 24))
    inputs.reuse()
    second = view(form, (SOURCE, 40, 60), (OTHER, 24, 1), put=inputs)
    compute(prefill, second, [5, 0], ("r", SOURCE, 40, TOKENS))
    inputs.reuse()
    succeed(out, into, short, fetched)
    decode.assert_holds(WHOLE, ("s", [40, 41], 0, 20))


def test_layers_leave_before_the_step_ends(late_device, staged, decode):
    out, into = open_both(staged, decode)
    metadata = view("paged", (SOURCE, 0, TOKENS), put=Inputs(late_device))
    with staged.step(metadata=metadata, slots=[5]) as step:
        staged.write("r", SOURCE)
        step.layer_written(0)
        assert into.wait_layer(0, WAIT_SECONDS)
        assert not into.wait_layer(1, 0)
    succeed(out, into)


def test_a_table_may_come_after_its_signals(late_device, prefill, decode):
    """The pool is in host memory, so only the table is late."""
    out, into = open_both(prefill, decode)
    with late_device.stalled():
        metadata = view("block_table", (SOURCE, 0, 98), put=Inputs(late_device))
        compute(prefill, metadata, [5], ("r", SOURCE, 0, 98))
        prefill.compute("r", SOURCE, 98, 2, slot=5)
        time.sleep(SETTLE)
        decode.assert_holds()
    succeed(out, into)
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize("old", [OTHER, [999] * 7])
def test_a_restart_makes_a_late_table_harmless(late_device, staged, decode, old):
    out, into = open_both(staged, decode)
    inputs = Inputs(late_device)
    with late_device.stalled():
        compute(staged, view("paged", (old, 0, TOKENS), put=inputs), [5])
        out.restart()
        with pytest.raises(ValueError, match="too short"):
            staged.compute("r", SOURCE, 0, 1, slot=5)
        inputs.reuse()
        compute(staged, view("paged", (SOURCE, 0, TOKENS), put=inputs), [5], ("r", SOURCE, 0, 100))
    succeed(out, into)
    decode.assert_holds(WHOLE)


def test_a_late_table_does_not_reach_the_next_send_in_its_slot(late_device, staged, decode):
    ended, inputs = staged.send("gone", blocks=[], tokens=TOKENS, slot=5), Inputs(late_device)
    with late_device.stalled():
        compute(staged, view("block_table", (OTHER, 0, 40), put=inputs), [5])
        ended.cancel()
        out, into = open_both(staged, decode)
        metadata = view("block_table", (SOURCE, 0, TOKENS), put=inputs)
        compute(staged, metadata, [5], ("r", SOURCE, 0, TOKENS))
    succeed(out, into)
    decode.assert_holds(WHOLE)


WRONG_LATE = [
    ("block_table", "block_table", [[64, *SOURCE[1:]]]),
    ("block_table", "block_table", [OTHER]),
    ("paged", "paged_kv_indices", [*SOURCE[:6], -1]),
    ("paged", "paged_kv_indptr", [1, 7]),
    ("paged", "paged_kv_indptr", [0, 6]),
    ("paged", "paged_kv_last_page_len", [5]),
]


def test_a_late_table_that_is_wrong_fails_its_send(late_device, staged, decode):
    for number, (form, name, values) in enumerate(WRONG_LATE):
        out = staged.send(f"r{number}", blocks=SOURCE[:1], tokens=TOKENS, slot=5)
        into = decode.fetch(f"r{number}", staged)
        metadata = view(form, (SOURCE, 0, TOKENS), put=Inputs(late_device), **{name: values})
        compute(staged, metadata, [5])
        fail("step_failed", out, into, naming=name)


def test_a_state_index_may_come_late(late_device, engines):
    shape = Shape([recurrent(), kv()])
    prefill, decode = engines.prefill(shape, device=late_device), engines.decode(shape)
    tables = prefill.tables()

    def transfer(request, state):
        transfers = prefill.send(request, {}, slot=5) + decode.fetch(request, prefill)
        rows, put = (tables["full"], 0, TOKENS), Inputs(late_device)
        metadata = view("paged", rows, put=put, linear_state_indices=state)
        with prefill[0].step(metadata=metadata, slots=[5]):
            prefill[0].write(request, tables)
        return transfers

    fail("step_failed", *transfer("wrong", [-2]), naming="linear_state_indices")
    succeed(*transfer("r", tables["state"]))
    decode.assert_holds("r")


def test_a_wrong_row_spares_the_other_sends(late_device, staged, decode):
    wrong = staged.send("wrong", blocks=[], tokens=1, slot=0)
    out, into = open_both(staged, decode)
    metadata = view("block_table", ([64], 0, 1), (SOURCE, 0, TOKENS), put=Inputs(late_device))
    compute(staged, metadata, [0, 5], ("r", SOURCE, 0, TOKENS))
    fail("step_failed", wrong, naming="block_table")
    succeed(out, into)


def test_a_late_table_remembers_a_load_that_failed_meanwhile(late_device, prefill, decode):
    out, into = open_both(prefill, decode)
    with late_device.stalled():
        load = prefill.load(keys("absent", 2), blocks=SOURCE[:2])
        metadata = view("block_table", (SOURCE, 32, 68), put=Inputs(late_device))
        with prefill.step(metadata=metadata, slots=[5]):
            fail("evicted", load)
    fail("evicted", out, into)


def test_a_step_without_sends_copies_nothing(late_device, prefill):
    out = prefill.send("r", blocks=[], tokens=TOKENS, slot=5)
    metadata = view("block_table", (SOURCE, 0, 40), put=Inputs(late_device))
    before = late_device.calls("copy")
    compute(prefill, metadata, [4])
    compute(prefill, metadata, [None])
    assert late_device.calls("copy") == before
    compute(prefill, metadata, [5])
    assert late_device.calls("copy") == before + 1
    assert not out.done()


@pytest.mark.parametrize(("state", "reason"), [("broken", "device"), ("capturing", "step_failed")])
def test_a_device_that_cannot_copy_fails_the_sends(late_device, prefill, state, reason):
    out = prefill.send("r", blocks=[], tokens=TOKENS, slot=5)
    metadata = view("block_table", (SOURCE, 0, 40), put=Inputs(late_device))
    late_device.synchronize()
    with getattr(late_device, state)():
        compute(prefill, metadata, [5])
    fail(reason, out)


def test_pinned_memory_is_bounded_and_used_again(late_device, prefill, decode, monkeypatch):
    monkeypatch.setattr(limits, "READBACK_BYTES_MAX", 64 << 10)
    metadata = view("block_table", (SOURCE, 0, TOKENS), put=Inputs(late_device))
    for first, second in ("ab", "cd"):
        with late_device.stalled():
            out = prefill.send(first, blocks=[], tokens=TOKENS, slot=5)
            compute(prefill, metadata, [5])
            refused = prefill.send(second, blocks=[], tokens=TOKENS, slot=5)
            compute(prefill, metadata, [5])
            fail("overloaded", refused)
        succeed(decode.fetch(first, prefill), out)


def test_closing_ends_the_thread_although_the_device_hangs(late_device, prefill, monkeypatch):
    monkeypatch.setattr("kvxferd._client.metadata.readback._CLOSE_SECONDS", 0.25)
    others = set(threading.enumerate())
    prefill.send("r", blocks=[], tokens=TOKENS, slot=5)
    with late_device.stalled():
        compute(prefill, view("paged", (SOURCE, 0, 40), put=Inputs(late_device)), [5])
        (thread,) = [t for t in set(threading.enumerate()) - others if "readback" in t.name]
        prefill.close()
        thread.join(WAIT_SECONDS)
        assert not thread.is_alive()
    late_device.synchronize()


def test_lengths_and_dp_counts_are_never_read_from_a_device(late_device, prefill):
    there = Inputs(late_device)([20])
    for fields, naming in [
        ({"kv_seq_lens": there, "q_seq_lens": [20]}, "give it kv_seq_lens_host_values"),
        ({"kv_seq_lens": [20], "q_seq_lens": there}, "give it q_seq_lens_host"),
        ({"dp_token_counts": there}, "dp_token_counts must be a list"),
    ]:
        with pytest.raises(ValueError, match=naming):
            prefill.step(metadata=SimpleNamespace(**fields), slots=[0])
    late_device.synchronize()


WRONG = [
    ("dp_token_counts", [1, 2, 3]),
    ("dp_token_counts", [1, -2]),
    ("dp_token_counts", [1.5, 2]),
    ("dp_is_decode", [0]),
    ("dp_is_decode", [0, 2]),
    ("kv_seq_lens_host_values", [20]),
    ("kv_seq_lens_host_values", [20, -100]),
    ("kv_seq_lens_host_values", [20, 1 << 31]),
    ("kv_seq_lens", [20, 99]),
    ("kv_seq_lens", torch.tensor([20.0, 100.0])),
    ("kv_cu_seq_lens", [1, 21, 121]),
    ("q_seq_lens_host", [21, 100]),
    ("q_cu_seq_lens", [0, 120, 20]),
    ("qo_indptr", [20, 120]),
    ("is_prefill", True),
    ("is_prefill", torch.tensor([0, 1])),
    ("is_dummy", torch.empty(0)),
    ("prefill_without_cache", torch.zeros(2).numpy()),
    ("expanded_decode_metadata", SimpleNamespace(enabled=torch.empty(0))),
    ("block_table", [OTHER]),
    ("block_table", [OTHER[:6], SOURCE[:6]]),
    ("block_table", [OTHER, SOURCE[:6]]),
    ("block_table", [OTHER, [*SOURCE[:6], 9]]),
    ("block_table", ints(SOURCE)),
    ("paged_kv_indptr", [1, 2, 9]),
    ("paged_kv_indptr", [0, 9, 2]),
    ("paged_kv_indptr", [0, 3, 9]),
    ("paged_kv_indptr", [0, 2, 10]),
    ("paged_kv_indptr", [0, 9]),
    ("paged_kv_indptr", None),
    ("paged_kv_indices", [30, 31, *SOURCE[:6], 64]),
    ("paged_kv_indices", [30, 31, *OTHER]),
    ("paged_kv_last_page_len", [4, 16]),
    ("paged_kv_last_page_len", [4]),
    ("linear_state_indices", [0]),
]


def test_contradictions_are_named_and_change_nothing(nodes):
    prefill, decode = nodes.prefill(rank=Rank(dp=1, dp_size=2)), nodes.decode()
    first = prefill.send("s", blocks=[], tokens=20, slot=0)
    out, into = open_both(prefill, decode, SOURCE[:1])
    good = {"kv_seq_lens_host_values": [20, TOKENS], "q_seq_lens_host": [4, TOKENS]}
    good |= tables_of("paged", [OTHER[:2], SOURCE], [20, TOKENS])
    for name, value in WRONG:
        with pytest.raises(ValueError, match=name):
            compute(prefill, SimpleNamespace(**{**good, name: value}), [0, 5])
    for slots in ([], [5], [0, 5, None, None], [5, 5], [0, -1], [0, "5"], 5):
        with pytest.raises(ValueError, match="slots"):
            compute(prefill, SimpleNamespace(**good), slots)
    good["paged_kv_indices"][:2] = [40, 41]
    compute(prefill, SimpleNamespace(**good), [0, 5], ("r", SOURCE, 0, 100), ("s", [40, 41], 0, 20))
    succeed(out, into, decode.fetch("s", prefill, [50, 51], 20), first)
    decode.assert_holds(WHOLE, ("s", [50, 51], 0, 20))


def test_a_step_takes_either_chunks_or_slots(prefill):
    metadata = AttentionMetadataView()
    for call in ({"metadata": metadata}, {"slots": [0]}, {"chunks": [], "slots": []}):
        with pytest.raises(ValueError, match="either chunks, or metadata and slots"):
            prefill.step(**call)
    with pytest.raises(ValueError, match="metadata must be"):
        prefill.step([], {"dp_token_counts": [1]})


def test_beside_chunks_tables_and_lengths_do_not_count(nodes, decode):
    prefill = nodes.prefill(rank=Rank(dp_size=2))
    out, into = open_both(prefill, decode, SOURCE)
    metadata = AttentionMetadataView(
        block_table=ints([OTHER]),
        kv_seq_lens=ints([-1]),
        dp_global_token_nums=[3, 1],
        raw_dp_global_token_nums=[3, 0],
        dp_is_decode=[0, 1],
    )
    with prefill.step([(5, 0, TOKENS)], metadata):
        prefill.write("r", SOURCE)
    succeed(out, into)
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize("slots", [[], [None]])
def test_an_idle_ranks_fake_token_reaches_no_send(prefill, decode, slots):
    out = prefill.send("r", blocks=[], tokens=1, slot=0)
    compute(prefill, view("paged", ([0], 0, 1)), slots)
    compute(prefill, view("paged", ([7], 0, 1)), [0], ("r", [7], 0, 1))
    succeed(decode.fetch("r", prefill, [5], 1), out)
    decode.assert_holds(("r", [5], 0, 1))


def test_without_a_table_in_the_metadata_the_send_needs_its_own(prefill, decode):
    out, into = open_both(prefill, decode)
    metadata = SimpleNamespace(is_prefill=True, q_seq_lens=[TOKENS], block_table=torch.empty(0))
    with pytest.raises(ValueError, match="too short"):
        compute(prefill, metadata, [5])
    out.extend(SOURCE)
    compute(prefill, metadata, [5], ("r", SOURCE, 0, TOKENS))
    succeed(out, into)
    decode.assert_holds(WHOLE)


def test_a_late_table_that_raises_fails_only_its_own_step(late_device, staged, decode, monkeypatch):
    def broken(*_):
        raise KeyError("unforeseen")

    with monkeypatch.context() as patch:
        patch.setattr("kvxferd._client.metadata.extend._lacking", broken)
        lost = staged.send("lost", blocks=[], tokens=TOKENS, slot=5)
        compute(staged, view("paged", (OTHER, 0, TOKENS), put=Inputs(late_device)), [5])
        with pytest.raises(TransferError, match="unforeseen") as caught:
            lost.result(WAIT_SECONDS)
    assert caught.value.reason == "step_failed"
    out, into = open_both(staged, decode)
    metadata = view("paged", (SOURCE, 0, TOKENS), put=Inputs(late_device))
    compute(staged, metadata, [5], ("r", SOURCE, 0, TOKENS))
    succeed(out, into)
