"""Small random models, their tokens under plain transformers, and a daemon to attach them to."""

import pytest
import torch
import transformers

import kvxferd
from kvxferd.engines.transformers import PagedModel

GREEDY = {"max_new_tokens": 12, "do_sample": False}
TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.5,  # so that the tokens depend on the whole prompt
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONG = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "short_factor": [1.0] * 4,
    "long_factor": [5.0] * 4,
}
PROMPT = [(7 * i * i + 3) % 97 for i in range(50)]


def tiny(kind, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**TINY, **options})
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()


def alone(model, prompt):
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **GREEDY)[
        0, len(prompt) :
    ].tolist()


@pytest.fixture
def daemon(cluster):
    return cluster.daemon(pool={"host_bytes": "8MiB"}, staging={"ring_bytes": "64KiB"})


@pytest.fixture
def attach(daemon, cleanup):
    def attach(model, name="prefill", **options):
        engine = cleanup.enter_context(kvxferd.connect(daemon.socket, model="m", name=name))
        return PagedModel(model, engine, 16, **options)

    return attach
