"""A real model on two `vllm serve`, two daemons and the router, against one plain server."""

import contextlib
import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.waiting import eventually

from benchmarks.ports import free_port
from serving.processes import (
    BLOCK,
    MODEL,
    AscendProxy,
    ExampleProxy,
    Router,
    Server,
    connector,
)

pytestmark = pytest.mark.timeout(600)

CHUNK = 96
NEW = 6
QUESTIONS = {
    "/v1/responses": lambda content: {"input": content, "max_output_tokens": NEW},
    **dict.fromkeys(
        ("/v1/chat/completions", "/v1/messages"),
        lambda content: {"messages": [{"role": "user", "content": content}], "max_tokens": NEW},
    ),
}
_TEXT = re.compile(r'"(?:content|text|delta)": ?"((?:[^"\\]|\\.)*)"')
_CACHED = re.compile(r'"(?:cached|cache_read_input)_tokens": ?(\d+)')
_TO_NOBODY = {"do_remote_decode": True}
_numbers = random.Random(6)


def prompt_of(tokens):
    """A new one each time, so that no prefix cache has it."""
    return [_numbers.randrange(100, 40000) for _ in range(tokens)]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def complete(server, prompt, new=NEW, **options):
    extra = {"return_token_ids": True, "ignore_eos": True, **options.pop("extra_body", {})}
    options.setdefault("temperature", 0)
    with client_of(server) as client:
        return client.completions.create(
            model=MODEL, prompt=prompt, max_tokens=new, extra_body=extra, **options
        )


def tokens_of(server, prompt, new=NEW):
    return complete(server, prompt, new).choices[0].token_ids


def question(words):
    return " ".join(_numbers.choices(["one", "two", "red", "cat", "dog"], k=words))


def ask(server, path, content, stream, **fields):
    body = {"model": MODEL, "temperature": 0, "stream": stream, **QUESTIONS[path](content)}
    if stream and path == "/v1/chat/completions":
        body["stream_options"] = {"include_usage": True}
    status, answer = server.call("POST", path, body | fields)
    assert status == 200, answer
    return answer


def text_in(answer):
    text = "".join(_TEXT.findall(answer))
    assert text, answer
    return text


class Stack:
    def __init__(self, cluster, shared):
        self.folder, self.bootstrap_port = cluster.folder, free_port()
        self.near = cluster.daemon(transport="tcp", pool={"host_bytes": "128MiB"})
        self.far = cluster.daemon(transport="tcp", allowed_sources=[self.near.address])
        flags = "--max-model-len", 1024, "--max-num-batched-tokens", CHUNK
        flags += "--allowed-origins", '["http://localhost"]'
        producer = connector("kv_producer", self.near, bootstrap=f"127.0.0.1:{self.bootstrap_port}")
        self.plain = shared(Server(self.folder, None, *flags, "--no-enable-prefix-caching"))
        self.prefill = shared(Server(self.folder, producer, *flags))
        self.proxy_port = free_port()
        consumer = connector(
            "kv_consumer",
            self.far,
            layerwise_proxies=[f"127.0.0.1:{self.proxy_port}"],
            layerwise_sources=[self.near.address],
        )
        self.decode = shared(Server(self.folder, consumer, *flags))
        for server in (self.plain, self.prefill, self.decode):
            server.ready()
        self.router = shared(Router(self.folder, [self.prefill], [self.decode])).ready()

    def computed(self, server):
        return server.metric("vllm:prompt_tokens_by_source_total", source="local_compute")

    def check(self, prompt, through=None):
        """The same tokens, and decode has computed only the prompt's last."""
        before = self.computed(self.decode)
        with ThreadPoolExecutor() as threads:
            expected = threads.submit(tokens_of, self.plain, prompt)
            reply = complete(through or self.router, prompt)
        assert reply.choices[0].token_ids == expected.result()
        assert reply.usage.prompt_tokens == len(prompt)
        assert eventually(lambda: self.computed(self.decode) - before) == 1

    def check_list(self, through):
        """Likewise for each sample of each prompt. Later samples find only whole blocks."""
        prompts = [prompt_of(BLOCK + 1), prompt_of(1), prompt_of(BLOCK + 1)]
        before, options = self.computed(self.decode), {"n": 2, "temperature": 1, "seed": 6}
        with ThreadPoolExecutor() as threads:
            servers = through, self.plain
            replies = threads.map(lambda server: complete(server, prompts, 2, **options), servers)
            found, expected = ([c.token_ids for c in reply.choices] for reply in replies)
        assert found == expected
        eventually(lambda: self.computed(self.decode) - before >= len(found))
        assert self.computed(self.decode) - before == len(found)

    @contextlib.contextmanager
    def in_mid_transfer(self, prompt):
        """Some of its KV has come, and prefill has chunks to go. Gives the request's future."""
        received = self.far.growth("bytes_total", direction="receive")
        with ThreadPoolExecutor() as threads:
            answer = threads.submit(tokens_of, self.router, prompt)
            eventually(received)
            yield answer

    def drained(self):
        for server in (self.prefill, self.decode):
            for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"):
                eventually(lambda: server.metric(f"vllm:{name}") == 0, f"no {name}")  # noqa: B023
        for daemon in (self.near, self.far):
            daemon.await_metric("held_blocks", 0)


@pytest.fixture(scope="module")
def servers(shared_cluster, shared):
    stack = Stack(shared_cluster, shared)
    stack.check(prompt_of(5))  # the router's first request, which it sends to each in turn
    return stack


@pytest.fixture
def stack(servers):
    yield servers
    servers.drained()


@pytest.mark.parametrize("tokens", [1, 2, BLOCK, BLOCK + 1, BLOCK + 2, CHUNK + 1, 2 * CHUNK + 30])
def test_the_tokens_are_those_of_one_plain_server(stack, tokens):
    stack.check(prompt_of(tokens))


def test_eight_at_once(stack):
    prompts = [prompt_of(tokens) for tokens in (1, 7, 31, 32, 33, 64, 65, 130)]
    before = stack.computed(stack.decode)
    with ThreadPoolExecutor(16) as threads:
        expected = threads.map(lambda prompt: tokens_of(stack.plain, prompt), prompts)
        found = threads.map(lambda prompt: tokens_of(stack.router, prompt), prompts)
        assert list(found) == list(expected)
    eventually(lambda: stack.computed(stack.decode) - before == len(prompts))


def test_a_chat_streams(stack):
    def stream(server):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        with client_of(server) as client:
            assert [model.id for model in client.models.list()] == [MODEL]
            events = client.chat.completions.create(
                model=MODEL, messages=messages, temperature=0, max_completion_tokens=9, stream=True
            )
            return [event.choices[0].delta.content for event in events]

    pieces = stream(stack.router)
    assert len(pieces) > 3
    assert "".join(pieces) == "".join(stream(stack.plain))
    assert "Paris" in "".join(pieces)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", QUESTIONS)
def test_each_api_moves_its_kv_and_counts_only_prefills_hits_as_cached(stack, path, stream):
    content, before = question(3 * BLOCK), stack.computed(stack.decode)
    salt = {"cache_salt": f"{path} {stream}".replace("/", "")}  # the template's start is cached too
    first, again = (ask(stack.router, path, content, stream=stream, **salt) for _ in range(2))
    assert text_in(first) == text_in(again) == text_in(ask(stack.plain, path, content, stream))
    assert eventually(lambda: stack.computed(stack.decode) - before) <= 2
    cached = [int(_CACHED.findall(answer)[-1]) for answer in (first, again)]
    assert cached[0] == 0
    assert cached[1] >= 3 * BLOCK
    assert cached[1] % BLOCK == 0


def test_the_other_routes_answer_as_the_engine_does(stack):
    preflight = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    for call in (
        ("POST", "/tokenize", {"prompt": "Paris"}),
        ("POST", "/detokenize", {"tokens": [1000]}),
        ("GET", "/version"),
        ("OPTIONS", "/v1/chat/completions", None, preflight),
    ):
        assert stack.router.call(*call) == (200, stack.plain.call(*call)[1])


def test_a_shared_prefix_is_neither_computed_nor_moved_again(stack):
    prefix = prompt_of(2 * BLOCK)
    stack.check(prefix + prompt_of(5))
    moved, computed = (
        stack.far.growth("bytes_total", direction="receive"),
        stack.computed(stack.prefill),
    )
    stack.check(prefix + prompt_of(9))
    assert moved() == BLOCK * 46080
    eventually(lambda: stack.computed(stack.prefill) - computed == 9)


def test_the_pool_has_what_prefill_has_dropped(stack):
    prefix = prompt_of(3 * BLOCK)
    stack.check(prefix + prompt_of(5))
    stack.drained()
    for server in (stack.prefill, stack.decode):
        assert json.loads(server.call("POST", "/reset_prefix_cache")[1])["success"]
    computed = stack.computed(stack.prefill)
    stack.check(prefix + prompt_of(9))
    eventually(lambda: stack.computed(stack.prefill) - computed == 9)


def test_several_prompts_in_one_request(stack):
    stack.check_list(stack.router)


def test_a_prompts_logprobs_are_computed_once(stack):
    prompt, before = prompt_of(9), stack.computed(stack.prefill)
    options = {"echo": True, "logprobs": 1, "extra_body": {"return_token_ids": False}}
    found, expected = (
        complete(server, prompt, 1, **options).choices[0].logprobs.token_logprobs
        for server in (stack.router, stack.plain)
    )
    assert (len(found), found[1:]) == (10, pytest.approx(expected[1:], abs=1e-3))
    assert stack.computed(stack.prefill) == before


def test_the_cpu_trial_takes_a_grammar_and_bad_words_and_refuses_what_would_kill_it(stack):
    def text(**fields):
        asked = "The capital of France is"
        return complete(stack.router, asked, 2, extra_body=fields).choices[0].text

    assert "Paris" in text()
    assert "Paris" not in text(bad_words=["Paris"])
    assert text(structured_outputs={"choice": ["x"]}, min_tokens=2, ignore_eos=False) == "x"
    many = list(range(1025))
    for fields in (
        {"logit_bias": dict.fromkeys(many, 1)},
        {"allowed_token_ids": many},
        {"stop_token_ids": many, "min_tokens": 1},
    ):
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            text(**fields)


@pytest.mark.parametrize("kind", ["together", "in turn"])
def test_vllms_own_proxy_works_unchanged(stack, started, kind):
    proxy = ExampleProxy(stack.folder, kind, stack.prefill, stack.decode, stack.bootstrap_port)
    stack.check(prompt_of(BLOCK + 9), through=started(proxy).ready())
    stack.check_list(proxy)


@pytest.mark.parametrize("kind", ["ascend", "layerwise"])
def test_vllm_ascends_own_proxy_works_unchanged(stack, started, kind):
    proxy = started(AscendProxy(stack.folder, kind, stack.prefill, stack.decode, stack.proxy_port))
    stack.check_list(proxy.ready())
    path, content, before = "/v1/chat/completions", question(3), stack.computed(stack.decode)
    answers = [text_in(ask(server, path, content, stream=True)) for server in (proxy, stack.plain)]
    assert answers[0] == answers[1]
    assert eventually(lambda: stack.computed(stack.decode) - before) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_both_engines(stack, stream):
    received = stack.far.growth("bytes_total", direction="receive")
    body = {"prompt": prompt_of(900), "max_tokens": 100, "ignore_eos": True, "stream": stream}
    connection = stack.router.open("POST", "/v1/completions", body)
    eventually(received)
    connection.close()
    stack.drained()
    assert received() < 800 * 46080
    stack.check(prompt_of(9))


def test_prefill_is_preempted_in_mid_transfer(stack):
    prompt, before = prompt_of(4 * CHUNK), stack.prefill.metric("vllm:num_preemptions_total")
    with stack.in_mid_transfer(prompt) as answer:
        stack.prefill.call("POST", "/reset_prefix_cache?reset_running_requests=true")
        assert tokens_of(stack.plain, prompt) == answer.result()
    eventually(lambda: stack.prefill.metric("vllm:num_preemptions_total") > before)


def test_decode_is_preempted(stack):
    prompt, before = prompt_of(50), stack.decode.metric("vllm:num_preemptions_total")
    generated = stack.decode.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(tokens_of, stack.router, prompt, 24)
        eventually(lambda: stack.decode.metric("vllm:generation_tokens_total") > generated)
        stack.decode.call("POST", "/reset_prefix_cache?reset_running_requests=true")
        assert tokens_of(stack.plain, prompt, 24) == answer.result()
    eventually(lambda: stack.decode.metric("vllm:num_preemptions_total") > before)


@pytest.mark.parametrize("side", ["near", pytest.param("far", marks=pytest.mark.long)])
def test_a_killed_daemon_loses_no_request_and_serves_again(stack, side):
    """Under the policy `fail`, so it is the router that saves them."""
    daemon, prompt = getattr(stack, side), prompt_of(4 * CHUNK)
    errors = stack.router.metric("kvxferd_router_failures_total", reason="error")
    with stack.in_mid_transfer(prompt) as answer:
        daemon.kill()
        assert tokens_of(stack.plain, prompt) == answer.result()
    assert stack.router.metric("kvxferd_router_failures_total", reason="error") > errors
    for path in QUESTIONS:
        content = question(10)
        streamed = ask(stack.router, path, content, stream=True)
        assert text_in(streamed) == text_in(ask(stack.plain, path, content, stream=True))
        assert '"error":{' not in streamed
    daemon.start()
    daemon.await_metric("ranks", 1)
    if side == "far":  # decode had no way to release prefill's sends
        assert stack.near.metric("held_blocks") > 0
        command = "-m", "kvxferd", "cancel", "--unclaimed", "--socket", stack.near.socket
        subprocess.run([sys.executable, *command], check=True)
    stack.drained()
    stack.check(prompt_of(BLOCK + 9))


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"do_remote_prefill": "yes"}, "do_remote_prefill must be true or false"),
        ({"do_remote_prefill": True, "transfer_id": "a"}, "remote_engine_id must be"),
        ({"do_remote_prefill": True, "metaserver": "http://127.0.0.1:1"}, "layerwise_proxies"),
        ({"do_remote_decode": True}, "kv_role is kv_producer"),
    ],
)
def test_malformed_params_fail_their_request_alone(stack, params, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(stack.decode, prompt_of(9), extra_body={"kv_transfer_params": params})
    stack.check(prompt_of(3))


def test_both_servers_sleep_although_a_send_is_unclaimed_and_then_move_kv_again(stack):
    complete(stack.prefill, prompt_of(40), 1, extra_body={"kv_transfer_params": _TO_NOBODY})
    assert stack.near.metric("held_blocks") > 0
    for path in ("/sleep?level=1", "/wake_up"):
        for server in (stack.prefill, stack.decode):
            assert server.call("POST", path)[0] == 200
    stack.check(prompt_of(40))


def test_an_engines_error_reaches_the_client(stack):
    with pytest.raises(openai.BadRequestError, match="1024"):
        complete(stack.router, prompt_of(1030))
    with pytest.raises(openai.BadRequestError, match="min_tokens"):  # only decode is given that
        complete(stack.router, prompt_of(40), extra_body={"min_tokens": NEW + 1})


def test_vllms_metrics_count_the_transfers(stack):
    def count(server, kind):
        return server.metric("kvxferd_vllm_transfer_seconds_count", kind=kind, outcome="ok")

    stack.check(prompt_of(9))  # after it, no earlier request is still on its way to prefill
    stack.drained()
    sends, receives = count(stack.prefill, "send"), count(stack.decode, "receive")
    stack.check(prompt_of(9))
    eventually(lambda: count(stack.prefill, "send") == sends + 1)
    eventually(lambda: count(stack.decode, "receive") == receives + 1)
