"""Chunked prefill uses ops.prefill_attention wherever that computes what the model would."""

import pytest
import torch
from support import models
from support.models import GREEDY, PROMPT, alone, tiny

from kvxferd import ops
from kvxferd.engines._transformers import attention as _transformers_attention

GQA = {"num_key_value_heads": 2}
WINDOW = {**GQA, "head_dim": 8, "sliding_window": 40}
SECOND, THIRD = (20, 40), (9, 49)  # new and total tokens, for PROMPT in chunks of 20

daemon, attach = models.daemon, models.attach


@pytest.fixture
def calls(monkeypatch):
    """The new and total tokens of each call that the operator answered."""
    seen, operator = [], ops.prefill_attention

    def noting(query, key, value, lengths, **options):
        output = operator(query, key, value, lengths, **options)
        seen.append((*lengths, *options["kv_lengths"]))
        return output

    monkeypatch.setattr(ops, "prefill_attention", noting)
    return seen


@pytest.fixture
def chunked(daemon, attach):
    def run(model, **options):
        with attach(model, "decode").request("r", PROMPT) as request:
            request.receive(daemon.address)
            with attach(model, **options).request("r", PROMPT) as computed:
                computed.prefill(chunk_tokens=20)
            return request.generate(**GREEDY)

    return run


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("llama", GQA, [SECOND] * 3 + [THIRD] * 3),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, [SECOND] * 3 + [THIRD] * 3),
        ("mistral", WINDOW, [SECOND] * 3),
        ("gemma3_text", {**WINDOW, "sliding_window_pattern": 2}, [SECOND] * 3 + [THIRD]),
        ("llama", {**GQA, "attn_implementation": "eager"}, []),
        ("diffllama", GQA, []),  # rearranges V after caching it
        ("bloom", {}, []),
        ("falcon", {"alibi": True, "multi_query": False}, []),
    ],
)
def test_which_layers_use_the_operator(chunked, calls, kind, options, expected):
    model = tiny(kind, **options)
    assert chunked(model) == alone(model, PROMPT)
    assert calls == expected


@pytest.mark.parametrize("staged", [False, True])
def test_a_loaded_prefix_is_read_by_the_operator_alone(attach, calls, monkeypatch, staged):
    model = tiny("llama", **GQA)
    paged = attach(model, staged=staged)
    with paged.request("first", PROMPT[:33]) as request:
        request.generate(**GREEDY)
    copied, read = [], _transformers_attention._read
    monkeypatch.setattr(
        _transformers_attention, "_read", lambda *args: copied.append(len(args[1])) or read(*args)
    )
    with paged.request("second", PROMPT) as request:
        assert request.generate(**GREEDY) == alone(model, PROMPT)
    assert calls == [(17, 49)] * 3
    assert min(copied) == len(PROMPT)  # by the first decode step


def test_a_mask_with_holes_is_kept(attach, calls):
    model = tiny("llama", **GQA)
    mask = torch.ones(1, len(PROMPT), dtype=torch.long)
    mask[0, 25:35] = 0
    options = {"attention_mask": mask, "prefill_chunk_size": 10, **GREEDY}
    expected = model.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()
    with attach(model).request("r", PROMPT) as request:
        assert request.generate(**options) == expected
    assert calls == [(10, 20)] * 3


def test_dropout_is_kept(chunked, calls):
    chunked(tiny("llama", attention_dropout=0.5).train())
    assert calls == []


def test_a_step_that_the_operator_refuses_is_computed(chunked, monkeypatch):
    def refuse(*args, **options):
        raise ValueError("attention on an NPU takes at most 256 query heads")

    monkeypatch.setattr(ops, "prefill_attention", refuse)
    model = tiny("llama", **GQA)
    assert chunked(model) == alone(model, PROMPT)
