"""The plugin's sampling and logprobs, against transformers."""

import collections

import pytest
import torch
import transformers

from serving.stepped import NEW, Stepped, prompt_of, save_model

pytestmark = pytest.mark.timeout(300)

PROMPT = prompt_of(70)  # two chunks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("sampling"), "plain")


@pytest.fixture(scope="module")
def engine(model, shared):
    return shared(Stepped(model, None))


@pytest.fixture(scope="module")
def logits_of(model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    return lambda tokens: reference(torch.tensor([tokens])).logits[0].detach()


def answer(engine, prompt=PROMPT, **options):
    engine.add("a", prompt, **options)
    return engine.finish("a")[0]


def test_logprobs_are_those_of_transformers(engine, logits_of):
    tokens = PROMPT + answer(engine, logprobs=2, prompt_logprobs=2)
    expected = logits_of(tokens).log_softmax(-1)[:-1]
    for found, row, token in zip(engine.logprobs("a")[1:], expected, tokens[1:], strict=True):
        wanted = {token, *row.topk(2).indices.tolist()}
        assert found == pytest.approx({each: float(row[each]) for each in wanted}, abs=1e-3)


@pytest.mark.parametrize("limit", [{}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.3}])
def test_samples_follow_the_models_distribution(engine, logits_of, limit):
    prompt, count = PROMPT[:4], 200
    chances = (logits_of(prompt)[-1] / 0.6).softmax(-1)
    likelier = chances[None] > chances[:, None]
    kept = likelier.sum(-1) < limit.get("top_k", len(chances))
    kept &= (likelier * chances).sum(-1) < limit.get("top_p", 2)
    kept &= chances >= limit.get("min_p", 0) * chances.max()
    chances = chances * kept / chances[kept].sum()
    for seed in range(count):
        engine.add(f"s{seed}", prompt, 1, temperature=0.6, seed=seed, **limit)
    found = collections.Counter(engine.finish(f"s{seed}")[0][0] for seed in range(count))
    assert all(kept[token] for token in found)
    assert all(abs(found[token] / count - chance) < 0.1 for token, chance in enumerate(chances))


def test_a_seed_gives_the_same_tokens_in_any_batch(engine):
    alone = answer(engine, temperature=1, seed=-5)
    engine.add("other", PROMPT, temperature=1, seed=6)
    assert answer(engine, temperature=1, seed=-5) == alone != engine.finish("other")[0]


def test_biases_and_allowed_tokens(engine):
    assert answer(engine, logit_bias={7: 100}) == [7] * NEW
    assert answer(engine, allowed_token_ids=[8, 9], logit_bias={7: 100, 8: -100}) == [9] * NEW


def test_min_tokens_holds_back_a_stop(engine):
    tokens = answer(engine, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=3)
    assert tokens.index(7) == 3 == len(tokens) - 1


def test_a_penalty_counts_the_tokens_so_far(engine, logits_of):
    tokens = answer(engine, new=40, frequency_penalty=2)
    rows = logits_of(PROMPT + tokens)[len(PROMPT) - 1 : -1]
    for place, token in enumerate(tokens):
        rows[place + 1 :, token] -= 2
    assert rows.argmax(-1).tolist() == tokens != answer(engine, new=40)
