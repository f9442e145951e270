"""A prompt's name, for transfers and for the pool, on vLLM's own requests."""

import types

import pytest
import torch
from vllm import PoolingParams, SamplingParams
from vllm.config import LoRAConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal import inputs as mm
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

from kvxferd._core import checks
from kvxferd._core.layout.rank_descriptor import inputs_problem
from kvxferd.engines._vllm.media import Media
from kvxferd.engines._vllm.prompts import pool_keys, prompt_name
from kvxferd.engines._vllm.weight_updates import WeightUpdates
from serving.stepped import save_adapter

BLOCK = 8
TOKENS = list(range(3, 3 + 4 * BLOCK))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    init_none_hash(sha256)


def engine(**lora):
    """As much of the connector's settings as the names read."""
    of = types.SimpleNamespace
    model = of(model="m", model_weights="", revision=None, multimodal_config=MultiModalConfig())
    config = of(
        model_config=model,
        cache_config=of(prefix_caching_hash_algo="sha256"),
        lora_config=LoRAConfig(**lora),
        num_hash_lookahead_tokens=0,
    )
    sizes = {"key_tokens": BLOCK, "caches": of(hash_block_size=BLOCK)}
    return of(config=config, updates=WeightUpdates(config), media=Media(), **sizes)


def request(params=None, tokens=TOKENS, **fields):
    sampling = SamplingParams(extra_args={"kv_transfer_params": params})
    hasher = get_request_block_hasher(BLOCK, sha256)
    return Request("r", tokens, sampling, None, block_hasher=hasher, **fields)


def picture(shade, identifier="uuid:a", offset=BLOCK + 2, key="pixel_values", is_embed=None):
    pixels = mm.MultiModalFieldElem(torch.full([3, 4], shade), mm.MultiModalBatchedField())
    place = mm.PlaceholderRange(offset, 4, is_embed)
    data = mm.MultiModalKwargsItem({key: pixels})
    return {"mm_features": [mm.MultiModalFeatureSpec(data, "image", identifier, place)]}


def adapter(path, id=1, **options):
    return {"lora_request": LoRARequest("mine", id, path, **options)}


def problem(sent, wanted, prefill=None, decode=None, params=()):
    """Why a transfer between requests with these fields fails."""
    tag, inputs = prompt_name(request({"do_remote_decode": True}, **sent), prefill or engine())
    asked = request({"do_remote_prefill": True, **dict(params)}, **wanted)
    theirs = prompt_name(asked, decode or engine())
    assert checks.inputs(inputs) == inputs
    return "tag" if tag != theirs[0] else inputs_problem(inputs, theirs[1])


def keys(fields, on=None, local_hit=False):
    return pool_keys(request(**fields), on or engine(), local_hit)


def test_with_a_hash_that_vllm_seeds_at_random_two_processes_still_agree(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (settings := engine()).config.cache_config.prefix_caching_hash_algo = "xxhash"
    one, other = request(), request()
    other.block_hashes = [digest[::-1] for digest in other.block_hashes]
    assert len(found := pool_keys(one, settings, False)) == 4
    assert found == pool_keys(other, settings, False)
    assert found[:3] == pool_keys(request(tokens=[*TOKENS[:-1], 0]), settings, False)[:3]
    assert found[3] != pool_keys(request(tokens=[*TOKENS[:-1], 0]), settings, False)[3]


def shared_blocks(one, other):
    return len(set(keys(one)) & set(keys(other)))


def test_the_tag_and_a_plain_prompts_keys_are_those_of_the_first_release():
    assert prompt_name(request(), engine())[0].hex()[:32] == "b365529cefe258b8aed943e188d8f679"
    fields = {"cache_salt": "s", "prompt_embeds": torch.ones(len(TOKENS), 2), **adapter("/")}
    assert (
        prompt_name(request(**fields), engine())[0].hex()[:32] == "84dfd810fd7fa61bf7c481f43ad6fde3"
    )
    assert keys({"cache_salt": "s"}) == request(cache_salt="s").block_hashes


def test_media_count_by_their_contents_whatever_their_ids():
    assert problem(picture(1), picture(1, "content:from another path")) is None
    assert shared_blocks(picture(1), picture(1, "content:from another path")) == 4
    mask = torch.tensor([True, False, True, True])
    for other in (picture(2), picture(1, offset=BLOCK + 3), picture(1, is_embed=mask), {}):
        assert problem(picture(1), other).startswith("media differs")
        assert problem(other, picture(1)).startswith("media differs")
        assert shared_blocks(picture(1), other) == 1  # the block before the picture


def test_media_whose_contents_a_side_is_not_given_go_by_their_ids():
    hidden = picture(0, key="address")
    for other, fits in ((picture(1), True), (picture(1, "uuid:b"), False), ({}, False)):
        assert (problem(hidden, other) is None, problem(other, hidden) is None) == (fits, fits)
    assert len(keys(hidden)) == 1
    assert problem(picture(1), {}, params={"mrope_position_delta": -3}) is None


def test_a_prompt_whose_media_only_prefill_may_have_seen_stays_out_of_the_pool():
    params = {"do_remote_prefill": True, "mrope_position_delta": 0}
    assert pool_keys(request(params), engine(), local_hit=True) == []
    assert len(pool_keys(request(params, **picture(1)), engine(), local_hit=True)) == 4


def test_an_id_that_has_meant_two_pictures_stays_out_of_the_pool_and_of_transfers():
    one = engine()
    assert [len(keys(picture(shade), one)) for shade in (1, 1, 2, 2)] == [4, 4, 1, 1]
    assert problem(picture(2), picture(2), prefill=one).startswith("media differs")


def test_salt_embeddings_and_their_mask_count():
    embeds, mask = torch.ones(len(TOKENS), 2), [True] * len(TOKENS)
    mixed = {"prompt_embeds": embeds, "prompt_is_token_ids": mask, "tokens": [0] * len(TOKENS)}
    for change in (
        {"cache_salt": "s"},
        {"prompt_embeds": 2 * embeds},
        {"prompt_is_token_ids": [False, *mask[1:]]},
        {"tokens": TOKENS},
    ):
        assert problem(mixed, mixed | change)
        assert shared_blocks(mixed, mixed | change) == 0
    pooling = Request("r", TOKENS, None, PoolingParams(extra_kwargs={"token types": 3}))
    pooling.block_hashes = request().block_hashes
    assert pool_keys(pooling, engine(), False) == []


def test_an_adapter_counts_by_its_contents_whatever_its_path(tmp_path):
    one, copy, other = (
        save_adapter(tmp_path / n, seed) for n, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert problem(adapter(one), adapter(copy, id=5)) is None
    assert shared_blocks(adapter(one), adapter(copy, id=5)) == 4
    for fields in (adapter(other), adapter(one, is_3d_lora_weight=True)):
        assert problem(adapter(one), fields).startswith("LoRA adapter differs")
        assert shared_blocks(adapter(one), fields) == 0
    for setting in (
        {"target_modules": ["q_proj"]},
        {"lora_dtype": "float16"},
        {"enable_embedding_modules": not LoRAConfig().enable_embedding_modules},
        {"enable_tower_connector_lora": True},
        {"enable_mixed_moe_lora_format": True},
        {"enable_moe_shared_loras": True},
    ):
        assert problem(adapter(one), adapter(one), engine(**setting))


def test_an_adapter_is_what_the_workers_have_loaded(tmp_path):
    path, one = save_adapter(tmp_path / "a", 1), engine(max_cpu_loras=2)
    first = keys(adapter(path), one)
    save_adapter(tmp_path / "a", 2)
    assert keys(adapter(path), one) == first != keys(adapter(path))
    with one.updates.loras.loading(adapter(path, load_inplace=True)["lora_request"]):
        pass
    assert keys(adapter(path), one) == keys(adapter(path))
    assert keys(adapter(path), one, local_hit=True) == []  # vLLM's own cache may be stale

    for id in (2, 3):  # more than the workers keep
        keys(adapter(save_adapter(tmp_path / str(id), id), id), one)
    save_adapter(tmp_path / "a", 3)
    assert keys(adapter(path), one) == []
    assert problem(adapter(path), adapter(path), one)
