"""Real engines never take KV that other weights, settings or adapters have made."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers
from PIL import Image
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from serving.processes import BLOCK, Server, connector
from serving.stepped import Stepped, fine_tune, prompt_of, save_adapter, save_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

_ids = itertools.count()
PROMPT = prompt_of(3 * BLOCK + 1)
POOLED = 3 * BLOCK
_TEXT = "model.language_model"  # of a vision model


@pytest.fixture
def daemons(cluster):
    return [cluster.daemon(transport="tcp", pool={"host_bytes": "16MiB"}), cluster.daemon()]


def from_pool(engine):
    """How many tokens of the prompt the pool gives it."""
    engine.forget_prefixes()
    engine.add(id := f"n{next(_ids)}", PROMPT)
    cached = engine.finish(id)[1]
    engine.drain()
    return cached


def answer_blocks_saved(engine, daemon, update_after_steps=None):
    """Of a request whose prompt comes from the pool, so that vLLM admits it twice."""
    from_pool(engine)
    engine.forget_prefixes()
    before = daemon.metric("pool_blocks")
    engine.add(id := f"n{next(_ids)}", PROMPT, 2 * BLOCK)
    if update_after_steps is not None:
        engine.step(update_after_steps)
        engine.call_engine("set_weight_version", id)
    assert engine.finish(id)[1] == POOLED
    engine.drain()
    return daemon.metric("pool_blocks") - before


def add(engine, id, prompt, params, lora=None, **media):
    sampling = SamplingParams(
        temperature=0, max_tokens=1, extra_args={"kv_transfer_params": params}
    )
    prompt = {"prompt_token_ids": prompt, **media}
    engine.call_engine("add_request", id, prompt, sampling, lora_request=lora)


def transfer(prefill, decode, source, prompt=None, sent=(), wanted=()):
    """Whether it succeeds."""
    id, prompt = f"n{next(_ids)}", prompt or prompt_of(40)
    params = {"do_remote_decode": True, "transfer_id": id}
    add(prefill, id, prompt, params, **dict(sent))
    params = {"do_remote_prefill": True, "transfer_id": id}
    params["remote_engine_id"] = f"kvxferd1@{source.address}"
    add(decode, id, prompt, params, **dict(wanted))
    prefill.finish(id)
    tokens = decode.finish(id)[0]
    prefill.drain()
    return tokens is not None


def test_weights_are_known_by_their_contents_at_start_and_after_updates(cluster, daemons, started):
    near, far = daemons
    folder = save_model(cluster.folder, "plain")
    copy = str(shutil.copytree(folder, cluster.folder / "copy"))
    prefill = started(Stepped(folder, connector("kv_both", near)))
    decode = started(Stepped(copy, connector("kv_both", far), served_model_name="other"))
    assert [from_pool(prefill), from_pool(prefill)] == [0, POOLED]
    assert transfer(prefill, decode, near)

    fine_tune(folder)
    prefill.call_engine("collective_rpc", "reload_weights")
    assert [from_pool(prefill), from_pool(prefill)] == [0, POOLED]
    assert not transfer(prefill, decode, near)
    decode.call_engine("collective_rpc", "reload_weights", kwargs={"weights_path": folder})
    assert transfer(prefill, decode, near)

    prefill.call_engine("set_weight_version", "7")
    assert not transfer(prefill, decode, near)
    decode.call_engine("set_weight_version", "7")
    assert transfer(prefill, decode, near)

    prefill.close()
    restarted = started(Stepped(folder, connector("kv_both", near)))
    assert from_pool(restarted) == 0

    # An update while its KV is loaded, one while it answers, and none.
    assert [answer_blocks_saved(restarted, near, steps) for steps in (1, BLOCK, None)] == [0, 0, 2]


def test_a_refusal_names_the_settings_that_differ(cluster, daemons, started):
    near, far = daemons
    folder = save_model(cluster.folder, "plain")
    path = Path(folder, "config.json")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 256}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_parameters": rope}))
    prefill = started(Stepped(folder, connector("kv_both", near), max_model_len=256))
    longer = started(Stepped(folder, connector("kv_both", far), max_model_len=1024))
    wider = started(Stepped(folder, connector("kv_both", far), max_model_len=256, block_size=128))

    assert not transfer(prefill, longer, near)
    assert not transfer(prefill, wider, near)
    said = str(near.log() + far.log())
    assert re.search("--max-model-len is at most LongRoPE's .* 256 on the sender and above", said)
    assert "--block-size is 32 on the sender and 128 on the receiver" in said


def test_a_server_sends_no_kv_of_an_adapter_that_it_has_replaced(cluster, daemons, started):
    near, _ = daemons
    folder, adapter = save_model(cluster.folder, "plain"), save_adapter(cluster.folder / "a", 1)
    flags = "--skip-tokenizer-init", "--enable-lora", "--lora-modules", f"mine={adapter}"
    flags += "--max-model-len", 512
    transfer = connector("kv_producer", near)
    prefill = started(Server(cluster.folder, transfer, *flags, model=folder, cache_mib=8)).ready()

    def reused():
        body = {"model": "mine", "prompt": PROMPT, "max_tokens": 1}
        body["kv_transfer_params"] = {"do_remote_decode": True}
        status, text = prefill.call("POST", "/v1/completions", body)
        assert status == 200, text
        return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [reused(), reused()] == [0, POOLED]
    save_adapter(cluster.folder / "a", 2)
    body = {"lora_name": "mine", "lora_path": adapter, "load_inplace": True}
    assert prefill.call("POST", "/v1/load_lora_adapter", body)[0] == 200
    assert reused() == 0


def save_vision_model(folder):
    words = {"<unk>": 0, "<s>": 1, "<image>": 2} | {f"w{n}": n for n in range(3, 256)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>")),
        extra_special_tokens={"image_token": "<image>"},
    )
    size = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**size), tokenizer, 8, "default", None, "<image>", 1
    ).save_pretrained(path := folder / "llava")
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=transformers.AutoConfig.from_pretrained(save_model(folder, "plain")),
        image_token_index=2,
        image_seq_length=16,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(path)
    return str(path)


def test_pictures_and_adapters_are_known_by_their_contents(cluster, daemons, started):
    near, far = daemons
    folder = save_vision_model(cluster.folder)
    copy = str(shutil.copytree(folder, cluster.folder / "copy"))
    options = {"skip_tokenizer_init": False, "skip_mm_profiling": True, "enable_lora": True}
    options["model_impl"] = "transformers"  # vLLM's own Llava needs torchvision
    prefill = started(Stepped(folder, connector("kv_both", near), **options))
    decode = started(Stepped(copy, connector("kv_both", far), **options))

    def picture(colour, uuid=None):
        image = Image.new("RGB", (40, 40), colour)
        return {"multi_modal_data": {"image": image}, "multi_modal_uuids": {"image": [uuid]}}

    def moves(sent, wanted, tokens=()):
        return transfer(prefill, decode, near, [*tokens, *prompt_of(40)], sent, wanted)

    assert moves(picture("red"), picture("red"), [2])
    assert not moves(picture("red"), picture("blue"), [2])
    assert not moves(picture("red", "mine"), picture("blue", "mine"), [2])

    one, other = (
        LoRARequest("mine", 1, save_adapter(cluster.folder / name, 1, _TEXT)) for name in "ab"
    )
    prefill.call_engine("add_lora", one)
    assert moves({"lora": one}, {"lora": other})
    save_adapter(cluster.folder / "a", 2, _TEXT)
    prefill.call_engine("add_lora", LoRARequest("mine", 1, one.lora_path, load_inplace=True))
    assert not moves({"lora": one}, {"lora": other})
