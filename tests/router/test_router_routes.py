"""The routes beyond completions, and the usage in their answers."""

import contextlib
import json

import pytest
from support.router import Rig, reply, sse, take


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield Rig(tmp_path_factory.mktemp("router"), cleanup, decodes=2).acquainted()


def usages(cached):
    """By route, of a prompt of 100 tokens: a whole answer, and a stream's event."""
    chat = {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}}}
    response = {"usage": {"input_tokens": 100, "input_tokens_details": {"cached_tokens": cached}}}
    message = {"usage": {"input_tokens": 100 - cached, "cache_read_input_tokens": cached}}
    return {
        "/v1/chat/completions": (chat, chat),
        "/v1/responses": (response, {"type": "response.completed", "response": response}),
        "/v1/messages": (message, {"type": "message_start", "message": message}),
    }


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", usages(0))
def test_cached_tokens_are_those_that_prefill_had(rig, path, streams):
    client = rig.ask({"text": "x"}, path)
    prefill, decode = rig.prefill.take(), take(rig.decodes)
    assert decode.params["remote_prefill_cached_tokens"] == 0
    given, expected = (usages(cached)[path][streams] for cached in (0, 64))
    decode.stream(given) if streams else decode.answer(200, given)
    prefill.prefilled(cached=64)
    assert json.loads(client.getresponse().read().removeprefix(b"data: ")) == expected


def test_an_answer_does_not_wait_for_a_prefill_that_never_replies(rig):
    client, answer = rig.ask(), usages(0)["/v1/chat/completions"][0]
    rig.prefill.take()
    take(rig.decodes).answer(200, answer)
    assert reply(client) == (200, answer)


def test_prefill_stops_a_response_after_one_token_and_does_not_store_it(rig):
    body = {"input": "hi", "max_output_tokens": 9, "tools": [{"type": "function"}], "stream": True}
    client = rig.ask(body, "/v1/responses")
    (prefill := rig.prefill.take()).prefilled()
    (decode := take(rig.decodes)).stream(*(events := [{"type": "response.created"}, {"a": 1}]))
    assert client.getresponse().read() == sse(*events)
    only = {"max_output_tokens": 1, "store": False, "stream": False}
    assert prefill.body == body | only | {"kv_transfer_params": prefill.params}
    assert decode.body == body | {"kv_transfer_params": decode.params}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"background": True}),
        ("/v1/responses", {"truncation": "auto"}),
        ("/v1/responses", {"input": "hi", "tools": [{"type": "web_search"}]}),
        ("/v1/responses", {"previous_response_id": "resp_1"}),
        ("/inference/v1/generate", {}),
        ("/invocations", {}),
    ],
)
def test_decode_serves_these_alone_and_never_gets_a_clients_params(rig, path, body):
    client = rig.ask(body | {"kv_transfer_params": {"do_remote_prefill": True}}, path)
    (decode := take(rig.decodes)).answer(200, {})
    assert (reply(client), decode.params) == ((200, {}), {"do_remote_prefill": False})
    assert rig.prefill.calls.empty()


@pytest.mark.parametrize(
    ("method", "path", "kind", "data"),
    [
        ("POST", "/tokenize", "application/json", b'{"prompt":  "hi"}'),
        ("POST", "/v1/audio/transcriptions", "multipart/form-data; boundary=x", b"--x\xff"),
        ("GET", "/v1/models?a=b", None, b""),
        ("OPTIONS", "/v1/chat/completions", None, b""),
    ],
)
def test_other_routes_pass_on_as_they_came(rig, method, path, kind, data):
    headers = {"Content-Type": kind or "text/plain", "Origin": "http://page"}
    with contextlib.closing(rig.router.open(method, path, data, headers)) as client:
        (call := take(rig.decodes)).answer(200, {"a": 1})
        assert reply(client) == (200, {"a": 1})
    assert (call.command, call.path, call.data) == (method, path, data)
    assert (call.headers["Content-Type"], call.headers["Origin"]) == (kind, "http://page")


def test_a_background_streams_id_comes_at_once(rig):
    client, created = rig.ask({"background": True}, "/v1/responses"), {"type": "response.created"}
    take(rig.decodes).stream(created, end=False)
    assert client.getresponse().read(len(sse(created))) == sse(created)
    client.close()


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [([200], 200), ([404, 200], 200), ([404, 404], 404), ([503, 404], 503)],
)
def test_a_stored_response_is_looked_for_on_each_decode_server(rig, statuses, expected):
    with contextlib.closing(rig.router.open("GET", "/v1/responses/resp_1")) as client:
        for server, status in zip(rig.decodes, statuses, strict=False):
            server.take().answer(status, {})
        assert reply(client) == (expected, {})


def test_a_clients_path_is_never_a_label(rig):
    assert rig.router.call("GET", "/anything")[0] == 404
    assert rig.router.metric("kvxferd_router_requests_total", route="other", status="404") == 1
    assert "anything" not in rig.router.call("GET", "/metrics")[1]
