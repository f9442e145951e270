"""The metadata views: their properties, their memory and what they refuse."""

import gc
import weakref

import numpy
import pytest
import torch

from kvxferd import AttentionMetadataView as Attention
from kvxferd import ExpandedDecodeMetadataView as Expanded

PAGED = [
    "kv_seq_lens",
    "block_table",
    "paged_kv_indptr",
    "paged_kv_indices",
    "paged_kv_last_page_len",
]
QUERIES = ["slot_mapping", "qo_indptr", "q_cu_seq_lens", "kv_cu_seq_lens", "q_seq_lens"]
STATES = ["linear_state_indices", "linear_state_write_indices", "has_initial_state"]
TENSORS = {
    Attention: [*PAGED, *QUERIES, *STATES],
    Expanded: [*PAGED, "paged_attention_tiling_data"],
}
HOST = {"kv_seq_lens_host": None, "kv_seq_lens_host_values": []}
DEFAULTS = {
    Attention: HOST
    | {"q_seq_lens_host": None, "dp_token_counts": [], "dp_is_decode": []}
    | {"raw_dp_execution_token_counts": [], "dp_execution_token_counts": []}
    | {"kv_split_size": None, "multi_block_tables": None}
    | {"is_prefill": False, "is_chunked_prefill": False},
    Expanded: HOST | {"enabled": False},
}
each_view = pytest.mark.parametrize("kind", [Attention, Expanded])
each_host_tensor = pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Attention, "kv_seq_lens_host"),
        (Attention, "q_seq_lens_host"),
        (Expanded, "kv_seq_lens_host"),
    ],
)


@each_view
def test_an_empty_view_has_just_these_properties_and_none_can_be_set(kind):
    view = kind()
    found = {name: getattr(view, name) for name in dir(view) if not name.startswith("_")}
    for name in [*found, "other"]:
        with pytest.raises(AttributeError):
            setattr(view, name, None)
    if kind is Attention:
        assert found.pop("expanded_decode_metadata").enabled is False
    assert found == dict.fromkeys(TENSORS[kind]) | DEFAULTS[kind]


@each_view
def test_tensors_are_held_and_never_read(kind):
    tensors = {
        name: torch.empty((2,) * (1 + (name == "block_table")), dtype=torch.int32, device="meta")
        for name in TENSORS[kind]
    }
    view = kind(**tensors)
    assert [name for name in tensors if getattr(view, name) is not tensors[name]] == []


def test_the_other_fields_read_back():
    expanded, table = Expanded(enabled=True), numpy.zeros((1, 2), dtype="int64")
    view = Attention(expanded_decode_metadata=expanded, is_prefill=True, block_table=table)
    assert view.expanded_decode_metadata is expanded
    assert view.block_table is table
    assert (expanded.enabled, view.is_prefill, view.is_chunked_prefill) == (True, True, False)
    view = Attention(is_chunked_prefill=True, dp_is_decode=(True, 0), slot_mapping=None)
    assert (view.is_prefill, view.is_chunked_prefill) == (False, True)
    assert repr(view.dp_is_decode) == "[1, 0]"


@pytest.mark.parametrize(
    ("raw", "counts"), [([7, 0], [7, 0]), ([0, 0], [0, 0]), ([], [7, 1]), (None, [7, 1])]
)
def test_raw_counts_come_before_global_ones(raw, counts):
    view = Attention(raw_dp_global_token_nums=raw, dp_global_token_nums=[7, 1])
    assert view.dp_token_counts == counts


@pytest.mark.parametrize("form", [list, tuple, numpy.array, torch.tensor])
def test_host_lengths_come_in_any_form(form):
    view = Attention(kv_seq_lens_host_values=form([0, 2**31 - 1]))
    assert view.kv_seq_lens_host_values == [0, 2**31 - 1]


@each_host_tensor
def test_a_host_tensor_is_the_views_own_memory(kind, name):
    view = kind(**{f"{name}_values": [5, 9]})
    with torch.device("meta"):
        tensor = getattr(view, name)
    assert (tensor.dtype, tensor.device.type, tensor.tolist()) == (torch.int32, "cpu", [5, 9])
    tensor[1] = 4
    assert getattr(view, name).tolist() == [5, 4]
    if name == "kv_seq_lens_host":
        assert view.kv_seq_lens_host_values == [5, 4]


@each_host_tensor
def test_a_host_tensor_outlives_the_view_and_its_other_tensors(kind, name):
    view = kind(**{f"{name}_values": range(100)}, kv_seq_lens=torch.tensor([1]))
    tail, other = getattr(view, name)[1:], weakref.ref(view.kv_seq_lens)
    del view
    assert other() is None
    successors = [kind(**{f"{name}_values": [7] * 100}) for _ in range(50)]  # reuse freed memory
    assert tail.tolist() == list(range(1, 100))
    del successors


@pytest.mark.parametrize("nested", [False, True])
def test_a_cycle_through_a_view_is_collected(nested):
    tensor = torch.tensor([1])
    fields = {"kv_seq_lens": tensor}
    tensor.view_of_it = Attention(
        **{"expanded_decode_metadata": Expanded(**fields)} if nested else fields
    )
    gone = weakref.ref(tensor)
    del tensor, fields
    gc.collect()
    assert gone() is None


def test_the_collector_may_run_while_a_view_is_built():
    class Collecting:
        def __index__(self):
            gc.collect()
            return 3

    assert Attention(dp_global_token_nums=[Collecting()]).dp_token_counts == [3]


@pytest.mark.parametrize(
    ("kind", "name", "hint"),
    [
        (Attention, "block_tables", ""),
        (Attention, "dp_token_counts", "raw_dp_global_token_nums"),
        (Attention, "q_seq_lens_host", "_host_values"),
        (Expanded, "slot_mapping", ""),
    ],
)
def test_an_unknown_keyword_is_named(kind, name, hint):
    with pytest.raises(TypeError, match=f"'{name}'.*{hint}"):
        kind(**{name: None})


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Attention, {"slot_mapping": [1, 2]}),
        (Attention, {"slot_mapping": torch.zeros(2)}),
        (Attention, {"block_table": torch.tensor([1])}),
        (Attention, {"has_initial_state": True}),
        (Attention, {"is_prefill": "yes"}),
        (Attention, {"expanded_decode_metadata": Attention()}),
        (Attention, {"kv_seq_lens_host_values": 3}),
        (Attention, {"kv_seq_lens_host_values": b"12"}),
        (Attention, {"kv_seq_lens_host_values": [1.0]}),
        (Attention, {"kv_seq_lens_host_values": [torch.tensor(1.5)]}),
        (Attention, {"kv_seq_lens_host_values": [True]}),
        (Attention, {"kv_seq_lens_host_values": range(1 << 40)}),
        (Attention, {"kv_seq_lens_host_values": range(1 << 80)}),
        (Attention, {"q_seq_lens_host_values": [2**31]}),
        (Attention, {"q_seq_lens_host_values": [2**80]}),
        (Attention, {"raw_dp_global_token_nums": [4, -1]}),
        (Attention, {"dp_global_token_nums": [0] * 4097}),
        (Attention, {"dp_is_decode": [2]}),
        (Attention, {"dp_is_decode": [0], "dp_global_token_nums": [1, 1]}),
        (Attention, {"dp_is_decode": [0], "raw_dp_global_token_nums": [1, 1]}),
        (Attention, {"dp_global_token_nums": [1], "raw_dp_global_token_nums": [1, 1]}),
        (Attention, {"q_seq_lens_host_values": [1], "kv_seq_lens_host_values": [1, 1]}),
        (Expanded, {"enabled": 1}),
        (Expanded, {"kv_seq_lens": "3"}),
        (Expanded, {"kv_seq_lens_host_values": [-1]}),
    ],
)
def test_a_wrong_field_is_named(kind, fields):
    with pytest.raises(ValueError, match="^" + ".*".join(fields)):
        kind(**fields)


@pytest.mark.parametrize("spoil", [lambda t: t.to("meta"), lambda t: t.to_sparse()])
def test_a_tensor_without_values_to_list_is_named(spoil):
    with pytest.raises(ValueError, match=r"^dp_is_decode must be a list of integers"):
        Attention(dp_is_decode=spoil(torch.tensor([0, 1])))
