"""A prefill server with two DP ranks of a model with experts, which step together."""

import json

import pytest

from benchmarks.ports import free_port
from serving.processes import Server, connector
from serving.stepped import NEW, Stepped, prompt_of, save_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


def test_each_rank_sends_while_the_other_makes_dummy_runs(cluster, started):
    model, port = save_model(cluster.folder, "experts"), free_port()
    near, far = cluster.daemon(transport="tcp"), cluster.daemon(transport="tcp")
    producer = connector("kv_producer", near, bootstrap=f"127.0.0.1:{port}")
    flags = "--skip-tokenizer-init", "--data-parallel-size", 2, "--max-num-batched-tokens", 64
    flags += "--api-server-count", 1
    options = {"model": model, "cache_mib": 8, "environment": {"VLLM_CPU_SIM_MULTI_NUMA": "0"}}
    prefill = started(Server(cluster.folder, producer, *flags, **options))  # on one NUMA node
    decode = started(Stepped(model, connector("kv_consumer", far)))
    plain = started(Stepped(model, None))
    engines = json.loads(prefill.ready().call("GET", "/query", port=port)[1])
    assert list(engines) == ["0", "1"]
    for rank, engine in engines.items():
        id, prompt = f"rank {rank}", prompt_of(100)
        params = {"transfer_id": id, "remote_engine_id": engine["engine_id"]}
        decode.add(id, prompt, params=params | {"do_remote_prefill": True})
        decode.step()
        params = {"transfer_id": id, "do_remote_decode": True}
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "kv_transfer_params": params}
        status, text = prefill.call("POST", "/v1/completions", body, {"X-data-parallel-rank": rank})
        assert status == 200, text
        plain.add(id, prompt, NEW)
        assert decode.finish(id)[:2] == (plain.finish(id)[0], len(prompt) - 1)
        assert near.metric("dp_bytes_total", dp=rank) > 0
    # vLLM deals the prompts of a list to the ranks.
    prompts = [prompt_of(40) for _ in range(4)]
    sent = [near.growth("dp_bytes_total", dp=rank) for rank in engines]
    body |= {"prompt": prompts, "kv_transfer_params": {"do_remote_decode": True}}
    params = json.loads(prefill.call("POST", "/v1/completions", body)[1])["kv_transfer_params"]
    params.pop("remote_prefill_cached_tokens", None)
    named = {f"cmpl-list-{number}": prompt for number, prompt in enumerate(prompts)}
    for id, prompt in named.items():  # together, as a server gives them to its engine
        decode.add(id, prompt, params=params)
    decode.step()
    for id, prompt in named.items():
        plain.add(id, prompt, NEW)
        assert decode.finish(id)[:2] == (plain.finish(id)[0], len(prompt) - 1)
    assert all(growth() for growth in sent)
    near.await_metric("held_blocks", 0)
