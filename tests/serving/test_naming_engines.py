"""Real engines never take KV that other weights, settings or adapters have made."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from serving.processes import BLOCK, connector
from serving.stepped import Stepped, prompt_of, save_model

pytestmark = pytest.mark.timeout(600)

_ids = itertools.count()
PROMPT = prompt_of(3 * BLOCK + 1)
POOLED = 3 * BLOCK


@pytest.fixture
def daemons(cluster):
    return [cluster.daemon(transport="tcp", pool={"host_bytes": "16MiB"}), cluster.daemon()]


def fine_tune(folder):
    """One row of one matrix, in place."""
    path = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.layers.0.self_attn.v_proj.weight"][17] += 9
    save_file(weights, path, {"format": "pt"})


def save_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(64, 8)}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def from_pool(engine):
    """How many tokens of the prompt the pool gives it."""
    engine.forget_prefixes()
    engine.add(id := f"n{next(_ids)}", PROMPT)
    cached = engine.finish(id)[1]
    engine.drain()
    return cached


def transfer(prefill, decode, source):
    """Whether it succeeds."""
    id, prompt = f"n{next(_ids)}", prompt_of(40)
    prefill.add(id, prompt, new=1, params={"do_remote_decode": True, "transfer_id": id})
    params = {"do_remote_prefill": True, "transfer_id": id}
    decode.add(id, prompt, params=params | {"remote_engine_id": f"kvxferd1@{source.address}"})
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
