"""Models prefilled on one daemon and decoded on another give the tokens of plain transformers."""

import pytest
import torch
import transformers
from support.fixtures import fixed
from support.models import DYNAMIC, GREEDY, LONG, PROMPT, alone, tiny
from support.waiting import WAIT_SECONDS, succeed

import kvxferd
from kvxferd._cli.main import DEMO_MODEL
from kvxferd.engines.transformers import PagedModel

transport = fixed("tcp")


@pytest.fixture
def sides(nodes, cleanup):
    def attach(model, blocks=16):
        engines = (kvxferd.connect(d.socket, model="test/model") for d in (nodes.near, nodes.far))
        return [PagedModel(model, cleanup.enter_context(engine), blocks) for engine in engines]

    return attach


def disaggregated(nodes, prefill, decode, prompt, damage=None, **options):
    with decode.request("r", prompt) as request:
        into = request.receive(nodes.near.address)
        with prefill.request("r", prompt) as computed:
            computed.prefill(**options)
        into.result(WAIT_SECONDS)
        if damage is not None:
            damage(request.blocks)
        return request.generate(**GREEDY)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("llama", {"num_key_value_heads": 1, "dtype": torch.float64}),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 16}),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": 20}),
        ("gemma2", {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 20}),
        ("gpt2", {}),
        ("llama", {"max_position_embeddings": 32, "rope_parameters": DYNAMIC}),
        ("llama", {"max_position_embeddings": 128, "rope_parameters": LONG}),
    ],
)
def test_model_families_at_block_edges_and_in_chunks(nodes, sides, kind, options):
    model = tiny(kind, **options)
    prefill, decode = sides(model)
    for length, chunk_tokens in ((1, 64), (2, 64), (17, 64), (33, 16), (50, 7)):
        found = disaggregated(nodes, prefill, decode, PROMPT[:length], chunk_tokens=chunk_tokens)
        assert found == alone(tiny(kind, **options), PROMPT[:length])
        model(torch.tensor([[1]]))  # dynamic RoPE remembers its longest pass until a short one
    assert prefill.free_blocks == decode.free_blocks == 16


def test_each_layer_is_on_the_other_side_before_the_next_is_computed(nodes, sides):
    prefill, decode = sides(tiny("llama"))
    seen = []

    def on_layer(layer):
        seen.append(
            (layer == 0 or into.wait_layer(layer - 1, WAIT_SECONDS), into.wait_layer(layer, 0))
        )

    with decode.request("r", PROMPT) as request, prefill.request("r", PROMPT) as computed:
        into = request.receive(nodes.near.address)
        computed.prefill(on_layer=on_layer)
        into.result(WAIT_SECONDS)
    assert seen == [(True, False)] * 3


def test_another_prompt_under_the_same_id_fails_and_leaks_no_block(nodes, sides):
    prefill, decode = sides(tiny("llama"))
    with decode.request("r", PROMPT[::-1]) as request:
        request.receive(nodes.near.address)
        with (
            pytest.raises(kvxferd.TransferError, match="tag"),
            prefill.request("r", PROMPT) as other,
        ):
            other.prefill()
        with pytest.raises(kvxferd.TransferError, match="tag"):
            request.generate(**GREEDY)
    assert prefill.free_blocks == decode.free_blocks == 16


def test_a_request_that_receives_nothing_computes_its_prompt(sides):
    model = tiny("llama")
    expected = alone(model, PROMPT)
    model.generation_config.cache_implementation = "static"
    with sides(model)[0].request("r", PROMPT) as request:
        assert request.generate(use_cache=True, **GREEDY) == expected


def test_a_model_without_k_and_v_is_refused(sides):
    with pytest.raises(ValueError, match="mamba is not one"):
        sides(
            transformers.MambaForCausalLM(
                transformers.MambaConfig(vocab_size=97, hidden_size=8, num_hidden_layers=1)
            )
        )


def test_bad_requests(sides):
    paged = sides(tiny("llama"), blocks=2)[0]
    for prompt, named in (([], "non-empty"), ("text", "token ids"), ([97], "from 0 to 96")):
        with pytest.raises(ValueError, match=named):
            paged.request("r", prompt)
    with (
        pytest.raises(MemoryError, match="needs 4 more blocks"),
        paged.request("r", PROMPT) as request,
    ):
        request.prefill()
    with pytest.raises(ValueError, match="one sequence"), paged.request("r", [1, 2]) as request:
        request.generate(num_beams=2, max_new_tokens=2)
    assert paged.free_blocks == 2


@pytest.mark.model
@pytest.mark.timeout(900)
def test_a_real_model_gives_the_same_tokens_and_damaged_kv_changes_them(nodes, sides):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    text = "My cat is called Pemberton. She sleeps on the stairs all day. The name of my cat is"
    prompt = tokenizer(text)["input_ids"]
    prefill, decode = sides(model)
    expected = alone(model, prompt)
    assert "Pemberton" in tokenizer.decode(expected)
    assert disaggregated(nodes, prefill, decode, prompt, chunk_tokens=10) == expected

    def lose_the_first_block(blocks):
        for layer in decode.cache:
            layer["v"][blocks[0]] = 0

    assert disaggregated(nodes, prefill, decode, prompt, lose_the_first_block) != expected


@pytest.mark.model
@pytest.mark.timeout(900)
def test_a_real_models_kv_survives_a_change_of_tp_size_block_size_and_order(nodes, sides):
    """It goes to three HND ranks with a head each, and on from there to decode."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    prompt = tokenizer("My cat is called Pemberton. " * 5 + "The name of my cat is")["input_ids"]
    prefill, decode = sides(model)
    shape = {"layers": 30, "kv_heads": 3, "head_dim": 64, "dtype": "float32"}
    relay = [
        nodes.decode(
            model="test/model",
            name="relay",
            rank=kvxferd.Rank(tp=tp, tp_size=3),
            shape={**shape, "block_size": 24, "order": "HND"},
        )
        for tp in range(3)
    ]
    where = {"blocks": [9, 2, 5], "tokens": len(prompt) - 1}
    with prefill.request("in", prompt) as computed:
        arrivals = [rank.receive("in", source=nodes.near.address, **where) for rank in relay]
        computed.prefill(chunk_tokens=20)
        succeed(*arrivals)
    with decode.request("out", prompt) as request:
        request.receive(nodes.far.address)
        succeed(*[rank.send("out", **where) for rank in relay])
        assert request.generate(**GREEDY) == alone(model, prompt)
