"""Valid attention metadata, mutated. It may give a ValueError, but never spoils a send."""

import contextlib
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.cluster import new_cluster
from support.mutations import change_a_field, fuzzing
from support.waiting import WAIT_SECONDS, succeed

from kvxferd import AttentionMetadataView, ExpandedDecodeMetadataView, Rank

LENGTHS = {"kv_seq_lens_host_values": [33, 20], "q_seq_lens": [1, 20], "q_cu_seq_lens": [0, 1, 21]}
PAGED = {
    "paged_kv_indptr": [0, 3, 5],
    "paged_kv_indices": [5, 1, 2, 7, 3],
    "paged_kv_last_page_len": [1, 4],
}
TABLE = {"block_table": [[5, 1, 2], [7, 3, 0]], "linear_state_indices": [-1, 0]}
EXPANDED = {"enabled": True, "kv_seq_lens": [33, *range(1, 21)]}
REST = {"dp_is_decode": [0, 1], "is_prefill": False, "qo_indptr": [0, 1, 21]}
VALID = [
    {**LENGTHS, **REST, **TABLE},
    {**LENGTHS, **REST, **PAGED},
    {**LENGTHS, "expanded_decode_metadata": {**EXPANDED, "block_table": [[7, 3, 0]] * 21}},
]
FORMS = [
    lambda values: torch.tensor(values, dtype=torch.int32),
    lambda values: np.array(values, np.int64)[::-1].copy()[::-1],
    lambda values: torch.tensor(values).repeat_interleave(2, -1)[..., ::2],
]
ODD_FORMS = [
    lambda values: values,
    lambda values: np.array(values, object),
    lambda values: np.array(values, ">i4"),
    lambda values: np.broadcast_to(np.int32(1), np.shape(values)),
    lambda values: torch.tensor(values, dtype=torch.float32),
    lambda values: torch.tensor(values, device="meta"),
    lambda values: torch.tensor(values).to_sparse(),
    lambda values: torch.tensor(values)[None],
    lambda values: torch.tensor(values).sum(),
]
ODDITIES = st.sampled_from(
    [None, True, -1, 0.5, "1", b"1", [], [[]], [None], [0, 1], {}, {0: 1}, range(3), range(2**70)]
)


def build(draw, fields, kind):
    built = {}
    for name, value in fields.items():
        built[name] = value
        if name == "expanded_decode_metadata" and isinstance(value, dict) and 0 not in value:
            inner = ExpandedDecodeMetadataView if kind is AttentionMetadataView else kind
            built[name] = build(draw, value, inner)
        elif isinstance(value, list):
            forms = ODD_FORMS if draw(st.integers(0, 15)) == 15 else FORMS
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                built[name] = draw(st.sampled_from(forms))(value)
    return kind(**built)


@pytest.fixture(scope="module")
def ranks():
    with new_cluster() as cluster:
        daemon, options = cluster.daemon(), {"blocks": 8, "shape": {"head_dim": 1, "layers": 1}}
        prefill = cluster.worker(daemon, rank=Rank(dp_size=2), **options)
        yield prefill, cluster.worker(daemon, name="decode", **options)


@fuzzing(200)
@given(data=st.data(), kind=st.sampled_from([SimpleNamespace, AttentionMetadataView]))
def test_metadata_in_a_view_or_a_plain_object(ranks, data, kind):
    prefill, decode = ranks
    call = {"slots": [None, 4], "fields": copy.deepcopy(data.draw(st.sampled_from(VALID)))}
    for _ in range(data.draw(st.integers(0, 3))):
        change_a_field(
            data.draw, call["slots" if data.draw(st.integers(0, 7)) == 7 else "fields"], ODDITIES
        )
    out, into = prefill.offer("r", [7, 3], 20, slot=4), decode.fetch("r", prefill, [1, 0], 20)
    try:
        with contextlib.suppress(ValueError):
            metadata = build(data.draw, call["fields"], kind)
            with prefill.step(metadata=metadata, slots=call["slots"]):
                pass
    except BaseException:
        out.cancel()
        assert out.wait(WAIT_SECONDS) and into.wait(WAIT_SECONDS)  # noqa: PT018
        raise
    with prefill.step([(4, 0, 20)]):
        pass
    succeed(out, into)
    decode.assert_holds(("r", [1, 0], 0, 20))
    decode.reset()
