"""Small random models, and their tokens under plain transformers."""

import functools
import random

import pytest
import tokenizers
import torch

import sglang_serving.serve  # noqa: F401 - or transformers' models would not load

VOCABULARY = 256
_TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.3,  # so that the tokens depend on the whole prompt
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


WINDOWS = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "head_dim": 16,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,
}
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
    "rope_parameters": {
        "rope_type": "yarn",  # on a CPU, SGLang has no other for this model
        "rope_theta": 10000.0,
        "factor": 2.0,
        "original_max_position_embeddings": 512,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


class Model:
    def __init__(self, folder, kind="llama", seed=0, **options):
        import transformers

        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **_TINY | options)
        self._model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
        self.path = folder / f"{kind}-{seed}"
        self._model.save_pretrained(self.path)
        vocabulary = {words([number]): number for number in range(VOCABULARY)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w003"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            eos_token="w002",
            chat_template="{% for m in messages %}{{ m.content }} {% endfor %}",
        ).save_pretrained(self.path)
        self._greedy = functools.cache(self._greedy)

    def __str__(self):
        return str(self.path)

    def tokens(self, prompt, count=6):
        return self._greedy(tuple(prompt), count)[0]

    def _greedy(self, prompt, count):
        ids, tokens, logprobs, cache = list(prompt), [], [], None
        with torch.inference_mode():
            for _ in range(count):
                output = self._model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
                logprob, token = output.logits[0, -1].log_softmax(0).max(0)
                ids, cache = [int(token)], output.past_key_values
                tokens += ids
                logprobs.append(float(logprob))
        return tokens, logprobs

    def check(self, prompt, reply):
        """`reply` is that of /generate, with `return_logprob`.

        The logprobs show a wrong byte of KV that changes no token.
        """
        tokens, logprobs = self._greedy(tuple(prompt), len(reply["output_ids"]))
        assert reply["output_ids"] == tokens, (len(prompt), reply["output_ids"], tokens)
        found = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert found == pytest.approx(logprobs, abs=1e-3), (len(prompt), found, logprobs)


def prompt(length, seed=0):
    """Those of one seed are prefixes of each other."""
    numbers = random.Random(seed)
    return [numbers.randrange(4, VOCABULARY) for _ in range(length)]


def words(tokens):
    return " ".join(f"w{token:03}" for token in tokens)
