"""The fields of newer xLLM's metadata: each that says where KV lies is used or refused."""

from types import SimpleNamespace

import pytest
import torch

from kvxferd import AttentionMetadataView
from kvxferd._client.metadata.batch import checked_batch
from kvxferd._client.metadata.tables import Reading

ONE = {
    "kv_seq_lens_host_values": [20],
    "q_seq_lens_host_values": [20],
    "is_prefill": True,
    "block_table": torch.tensor([[7, 3]]),
}
CHUNKS = [(4, 0, 20)]
both_kinds = pytest.mark.parametrize("kind", [SimpleNamespace, AttentionMetadataView])


def batch(metadata, chunks=None, slots=None):
    return checked_batch(chunks, metadata, slots, 2, 16)


@both_kinds
@pytest.mark.parametrize(
    ("raw", "padded"),
    [
        ("raw_dp_global_token_nums", "dp_global_token_nums"),
        ("raw_dp_execution_token_counts", "dp_execution_token_counts"),
    ],
)
def test_the_raw_counts_go_before_the_padded_ones_by_either_name(kind, raw, padded):
    assert batch(kind(**{raw: (20, 0), padded: (20, 1)}), CHUNKS).dp_tokens == [20, 0]
    assert batch(kind(**{raw: (), padded: (20, 1)}), CHUNKS).dp_tokens == [20, 1]
    with pytest.raises(ValueError, match=raw):
        batch(kind(**{raw: (20, -1)}), CHUNKS)


def test_a_view_has_the_counts_under_the_newer_names():
    view = AttentionMetadataView(raw_dp_global_token_nums=[9, 0], dp_global_token_nums=[9, 1])
    assert (view.raw_dp_execution_token_counts, view.dp_execution_token_counts) == ([9, 0], [9, 1])
    with pytest.raises(ValueError, match="raw_dp_execution_token_counts and raw_dp_global"):
        AttentionMetadataView(raw_dp_global_token_nums=[9], raw_dp_execution_token_counts=[8])


@both_kinds
@pytest.mark.parametrize("step", [{"chunks": CHUNKS}, {"slots": [4]}], ids=["chunks", "slots"])
def test_kv_that_is_split_by_token_is_refused(kind, step):
    assert batch(kind(**ONE, kv_split_size=1), **step).chunks == CHUNKS
    with pytest.raises(ValueError, match="kv_split_size is 2"):
        batch(kind(**ONE, kv_split_size=2), **step)


@both_kinds
def test_several_block_tables_need_chunks(kind):
    for none in (None, [], [None]):
        assert batch(kind(**ONE, multi_block_tables=none), slots=[4]).chunks == CHUNKS
    several = kind(**ONE, multi_block_tables=[None, torch.tensor([[9, -1]])])
    with pytest.raises(ValueError, match=r"multi_block_tables .* pass chunks"):
        batch(several, slots=[4])
    assert batch(several, CHUNKS).chunks == CHUNKS
    assert batch(several, slots=[None]).chunks == []


@both_kinds
def test_a_state_is_where_the_step_writes_it(kind):
    def state(**fields):
        metadata = kind(**ONE, **{name: torch.tensor([slot]) for name, slot in fields.items()})
        return batch(metadata, slots=[4]).tables.take(Reading(), 4, 20, True)().state

    assert state(linear_state_indices=5) == 5
    assert state(linear_state_indices=5, linear_state_write_indices=6) == 6
    with pytest.raises(ValueError, match="linear_state_write_indices"):
        state(linear_state_write_indices=-2)


@pytest.mark.parametrize("flag", ["is_dummy", "prefill_without_cache"])
def test_a_pass_that_writes_no_kv_has_no_slots(flag):
    metadata = SimpleNamespace(**ONE, **{flag: True})
    assert batch(metadata, slots=[None]).chunks == []
    with pytest.raises(ValueError, match=flag):
        batch(metadata, slots=[4])
