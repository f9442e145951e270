"""Two `vllm serve` that move their KV on the direct path."""

import json

import pytest
from support.private_network import DIRECT_IN_LONG_SUITES, network_for

from serving.processes import Router, Server, connector
from serving.stepped import NEW, Stepped, prompt_of, save_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


@pytest.fixture(params=DIRECT_IN_LONG_SUITES)
def transport(request):
    with network_for(request.param):
        yield request.param


def test_the_tokens_are_right_and_no_kv_is_staged(transport, cluster, started):
    model = save_model(cluster.folder, "plain")
    near, far = (cluster.daemon(transport=transport) for _ in range(2))
    flags = "--skip-tokenizer-init", "--max-num-batched-tokens", 64
    prefill, decode = (
        started(Server(cluster.folder, connector(role, daemon), *flags, model=model, cache_mib=8))
        for role, daemon in (("kv_producer", near), ("kv_consumer", far))
    )
    plain = started(Stepped(model, None))
    router = started(Router(cluster.folder, [prefill.ready()], [decode.ready()])).ready()
    lengths = 2, 33, 100, 200
    for length in lengths:
        prompt = prompt_of(length)
        body = {"prompt": prompt, "max_tokens": NEW, "temperature": 0}
        body |= {"return_token_ids": True, "ignore_eos": True}
        status, text = router.call("POST", "/v1/completions", body)
        assert status == 200, text
        plain.add("plain", prompt, NEW)
        assert json.loads(text)["choices"][0]["token_ids"] == plain.finish("plain")[0]
    assert decode.metric("vllm:prompt_tokens_by_source_total", source="local_compute") == len(
        lengths
    )
    assert far.metric("bytes_total", transport="direct") == far.metric("bytes_total") > 0
