"""One pair of servers, with unequal pages and a radix cache on each side. CI runs this file."""

import json

import pytest
from support.waiting import awaits, eventually, settles

from sglang_serving.models import prompt, words
from sglang_serving.pair import Call
from sglang_serving.processes import LINKER, Router, SglangRouter
from sglang_serving.stops import Stop

TOKEN_BYTES = 4 * 2 * 2 * 16 * 4  # layers, K and V, heads, dim, float32
SETTINGS = {"pool": {"host_bytes": "16MiB"}, "allowed_sources": ["127.0.0.1"]}


@pytest.fixture(scope="module")
def stop(shared_site):
    return Stop(shared_site.folder)


@pytest.fixture(scope="module")
def servers(shared_site, llama, stop):
    prefill = f"--chunked-prefill-size 64 {stop.flags} {LINKER}"
    decode = "--page-size 8 --disaggregation-decode-enable-radix-cache"
    return shared_site.pair(llama, prefill, decode, settings=SETTINGS | {"gate": {"sends": True}})


@pytest.fixture
def pair(servers):
    yield servers
    servers.assert_idle()


def test_every_length_in_chunks_and_with_hits(pair):
    pair.check_lengths()


def test_only_what_decode_lacks_moves_also_after_a_hit_on_prefill(pair):
    moved = pair.decode.daemon.growth("bytes_total", direction="receive")
    pair.check(prompt(100, 1))
    assert moved() == 100 * TOKEN_BYTES
    assert pair.check(prompt(150, 1))["meta_info"]["cached_tokens"] >= 96
    assert moved() == (100 + 150 - 96) * TOKEN_BYTES
    eventually(pair.decode.is_idle)  # which empties its cache
    assert pair.check(prompt(150, 1))["meta_info"]["cached_tokens"] == 144
    assert moved() == (100 + 54 + 150) * TOKEN_BYTES


def test_a_layer_leaves_in_the_next_attention_while_the_pass_goes_on(pair, stop):
    daemon, ids = pair.prefill.daemon, prompt(40, 2)
    moved = pair.decode.daemon.growth("bytes_total", direction="receive")
    with stop.armed() as stopped:
        sent, received = pair.start(ids)
        stopped()
        eventually(lambda: moved() == 2 * 40 * TOKEN_BYTES // 4, "the arrival of two layers")
        awaits(pair.decode.daemon, ("receive", "sender", 2))
    pair.model.check(ids, received.reply())
    sent.reply()
    assert daemon.metric("gate_wait_seconds_count", direction="send") > 0
    assert daemon.metric("signals_total", outcome="ignored") == 0


def test_prefill_computes_only_once_decode_has_its_pages(pair):
    body = pair.body(ids := prompt(30, 3))
    signals = pair.prefill.daemon.growth("signals_total")
    sent = Call(pair.prefill, body)
    awaits(pair.prefill.daemon, *[("send", "receiver", None)] * 2)
    settles(signals, 0)
    pair.model.check(ids, Call(pair.decode, body).reply())
    sent.reply()


def test_the_first_tokens_top_logprobs_come_with_it(pair):
    sent, received = pair.start(prompt(20, 4), top_logprobs_num=5)
    top = (call.reply()["meta_info"]["output_top_logprobs"][0] for call in (sent, received))
    assert len(first := next(top)) == 5
    assert next(top) == first


def test_a_prefix_comes_back_from_the_pool_after_the_radix_cache_has_lost_it(pair):
    daemon = pair.prefill.daemon
    loaded = daemon.growth("dp_bytes_total", direction="load")
    assert pair.check(prompt(130, 5))["meta_info"]["cached_tokens"] == 0
    pair.assert_idle()
    assert pair.check(prompt(170, 5))["meta_info"]["cached_tokens"] == 128
    assert loaded() == 128 * TOKEN_BYTES
    pair.assert_idle()
    assert pair.check(prompt(170, 5), cache_salt="other")["meta_info"]["cached_tokens"] == 0


def test_another_prompt_in_the_same_room_fails_both(pair):
    body = pair.body(prompt(20, 6))
    calls = Call(pair.prefill, body), Call(pair.decode, body | {"input_ids": prompt(20, 7)})
    for call in calls:
        assert "tag differs" in call.problem()


def test_a_room_that_is_taken_fails_only_the_later_request(pair):
    body = pair.body(ids := prompt(20, 8))
    sent = Call(pair.prefill, body)
    awaits(pair.prefill.daemon, *[("send", "receiver", None)] * 2)
    assert "already open" in Call(pair.prefill, body | {"rid": "twin"}).problem()
    pair.model.check(ids, Call(pair.decode, body).reply())
    sent.reply()


@pytest.mark.parametrize(
    "fields",
    [
        {"bootstrap_room": 0},
        {"bootstrap_room": -1},
        {"bootstrap_room": 1 << 63},
        {"bootstrap_room": None},
        {"bootstrap_room": "one"},
        {"bootstrap_host": None},
        {"bootstrap_host": ""},
        {"bootstrap_host": "0.0.0.0"},
        {"bootstrap_host": "a b\n"},
        {"bootstrap_host": "x" * 10000},
        {"bootstrap_port": 0},
        {"bootstrap_port": -1},
        {"bootstrap_port": 1 << 16},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_malformed_bootstrap_field_fails_its_request_alone(pair, fields):
    body = pair.body(prompt(5)) | fields
    for server in [pair.decode, pair.prefill][: 1 + ("bootstrap_room" in fields)]:
        status, reply = Call(server, body).result()
        assert (status, "bootstrap" in json.dumps(reply)) == (400, True), reply
    pair.check(prompt(5))


def test_a_source_that_is_not_allowed_is_not_dialled(pair):
    body = pair.body(prompt(5), bootstrap_host="127.0.0.2")
    assert "allowed_sources does not list" in Call(pair.decode, body).problem()


@pytest.mark.parametrize("kind", ["sglang-router", "kvxferd route"])
def test_behind_a_router(pair, site, kind):
    if kind == "sglang-router":
        port = pair.prefill.daemon.address.rpartition(":")[2]
        router = SglangRouter(site.folder, pair.prefill, pair.decode, port)
    else:
        router = Router(site.folder, [pair.prefill], [pair.decode])
    site.started(router).ready()
    router.check(pair.model, ids := prompt(70, 9))
    common = {"model": str(pair.model), "max_tokens": 6, "temperature": 0, "ignore_eos": True}

    def post(path, **fields):
        status, text = router.call("POST", path, common | fields)
        assert status == 200, text
        return text

    prompts = [ids, prompt(3, 10), prompt(33, 11)]
    choices = json.loads(post("/v1/completions", prompt=list(map(words, prompts))))["choices"]
    assert [c["text"].split() for c in choices] == [
        words(pair.model.tokens(each)).split() for each in prompts
    ]
    chat = {"messages": [{"role": "user", "content": words(ids)}], "stream": True}
    lines = post("/v1/chat/completions", **chat).splitlines()
    deltas = (json.loads(x[6:])["choices"][0]["delta"] for x in lines if x.startswith("data: {"))
    assert (
        "".join(d.get("content") or "" for d in deltas).split()
        == words(pair.model.tokens(ids)).split()
    )
    assert router.generate(prompt(2000))[0] == 400
