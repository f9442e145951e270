"""The router's process, before HTTP servers whose every answer the test gives by hand.

tests/serving has it before real vLLM servers.
"""

import contextlib
import json
import select
import signal
import subprocess
import sys

import pytest
from support.router import PROMPT, Rig, error_of, reply, sse
from support.waiting import LIMIT, SETTLE, WAIT_SECONDS, eventually, status_under_repeated_sigterm

from benchmarks.ports import free_port


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield Rig(tmp_path_factory.mktemp("router"), cleanup, "--max-body-mib", 1).acquainted()


def test_both_are_called_before_either_answers(rig):
    body = {"messages": [], "n": 2, "max_completion_tokens": 50, "seed": 2**70}
    hostile = {"kv_transfer_params": {"remote_engine_id": "kvxferd1@127.0.0.1:1"}}
    client = rig.ask(body | hostile, "/v1/chat/completions", headers={"Authorization": "Bearer k"})
    prefill, decode = rig.prefill.take(), rig.decode.take()
    for call in (prefill, decode):
        assert (call.path, call.headers["Authorization"]) == ("/v1/chat/completions", "Bearer k")
    id = prefill.params["transfer_id"]
    assert prefill.body == {
        "messages": [],
        "seed": 2**70,
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": {
            "do_remote_decode": True,
            "do_remote_prefill": False,
            "transfer_id": id,
            "list_id": id,
        },
    }
    assert decode.body == body | {"kv_transfer_params": decode.params}
    assert (decode.params["transfer_id"], decode.params["remote_engine_id"]) == (id, "e1")
    prefill.prefilled()
    decode.answer(200, {"text": "yes"})
    assert reply(client) == (200, {"text": "yes"})


def test_each_event_is_passed_on_at_once_and_a_break_becomes_an_error(rig):
    client = rig.ask(PROMPT | {"stream": True})
    rig.prefill.take().prefilled()
    (decode := rig.decode.take()).begin(200, "text/event-stream", "Transfer-Encoding", "chunked")
    decode.event(b"data: 1\n\n")
    response = client.getresponse()
    assert response.read(9) == b"data: 1\n\n"
    decode.event(b"data: 2\n\n")
    assert response.read(9) == b"data: 2\n\n"
    decode.break_off()
    last = json.loads(response.read().strip().removeprefix(b"data: "))
    assert error_of(200, last) == (200, "the decode server broke off")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_clients_disconnect_reaches_the_engines(rig, streaming):
    client = rig.ask()
    prefill, decode = rig.prefill.take(), rig.decode.take()
    if streaming:
        prefill.prefilled()
        decode.begin(200, "text/event-stream", "Transfer-Encoding", "chunked")
        decode.event(b"data: 1\n\n")
        client.getresponse().close()
    assert not decode.hung_up.wait(SETTLE)
    client.close()
    assert prefill.hung_up.wait(WAIT_SECONDS)
    assert decode.hung_up.wait(WAIT_SECONDS)


def test_decodes_refusal_is_passed_on_and_ends_prefill(rig):
    client = rig.ask()
    prefill, _ = rig.prefill.take(), rig.decode.take().answer(400, {"error": "too long"})
    assert reply(client) == (400, {"error": "too long"})
    assert prefill.hung_up.wait(WAIT_SECONDS)


@pytest.mark.parametrize("status", [200, 400])
def test_decode_alone_judges_what_prefill_refuses(rig, status):
    client = rig.ask()
    stale, _ = rig.decode.take(), rig.prefill.take().answer(400, {"error": "prefill's"})
    (decode := rig.decode.take()).answer(status, {})
    assert (reply(client), decode.params) == ((status, {}), {"do_remote_prefill": False})
    assert stale.hung_up.wait(WAIT_SECONDS)


def test_prefill_goes_on_while_decode_keeps_its_stream_alive(rig):
    client = rig.ask()
    prefill, decode = rig.prefill.take(), rig.decode.take()
    decode.stream(end=False)
    decode.event(comment := b": keep-alive\n\n")
    response = client.getresponse()
    assert response.read(len(comment)) == comment
    assert not prefill.hung_up.wait(LIMIT)
    decode.event(b"")
    assert prefill.hung_up.wait(WAIT_SECONDS)


def test_a_call_that_is_dropped_unanswered_is_made_again_under_a_new_id(rig):
    client = rig.ask()
    stale, _ = rig.decode.take(), rig.prefill.take().break_off()
    rig.prefill.take().prefilled()
    decode = rig.decode.take()
    assert stale.hung_up.wait(WAIT_SECONDS)
    assert stale.params["transfer_id"] != decode.params["transfer_id"]
    decode.answer(200, {})
    assert reply(client) == (200, {})


def test_a_streamed_list_is_tried_again_if_prefill_fails_after_one_prompts_token(tmp_path):
    with contextlib.ExitStack() as cleanup:
        rig = Rig(tmp_path, cleanup).acquainted()
        client = rig.ask({"prompt": [[1], [2]], "stream": True})
        prefill = rig.prefill.take()
        rig.decode.take().stream({"choices": [{"text": "early"}]}, end=False)
        assert not select.select([client.sock], [], [], 0.3)[0]
        prefill.answer(503, {})
        rig.prefill.take().prefilled()
        rig.decode.take().stream(event := {"choices": [{"text": "whole"}]})
        assert client.getresponse().read() == sse(event)


def test_a_list_goes_whole_only_to_a_prefill_that_sends_it_whole(tmp_path):
    prompts = [[1], [2]]
    with contextlib.ExitStack() as cleanup:
        rig = Rig(tmp_path, cleanup).acquainted()
        client = rig.ask({"prompt": prompts})
        prefill, stale = rig.prefill.take(), rig.decode.take()
        assert prefill.body["prompt"] == prompts
        assert stale.params["list_id"] == prefill.params["list_id"]
        prefill.prefilled(lists=False)  # as after a rollback
        (decode := rig.decode.take()).answer(200, {})
        assert (reply(client), "list_id" in decode.params) == ((200, {}), False)
        rig.ask({"prompt": prompts})
        assert rig.prefill.take().body["prompt"] == prompts[0]
        assert "list_id" not in rig.decode.take().params


@pytest.mark.parametrize(
    "fields",
    [{"logprobs": 1}, {"echo": True}, {"prompt_logprobs": None, "echo": False, "messages": []}],
)
def test_what_only_looks_like_a_prompts_logprobs_is_prefilled(rig, fields):
    client = rig.ask(PROMPT | fields)
    rig.prefill.take().prefilled()
    (decode := rig.decode.take()).answer(200, {})
    assert (reply(client), decode.params["do_remote_prefill"]) == ((200, {}), True)


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"prompt_logprobs": 0},
        {"echo": True, "logprobs": 0},
        {"echo": True, "messages": []},
    ],
)
def test_what_can_use_no_kv_goes_to_decode_alone(rig, fields):
    client = rig.ask(PROMPT | fields)
    (decode := rig.decode.take()).answer(200, {})
    assert (reply(client), decode.params) == ((200, {}), {"do_remote_prefill": False})
    assert rig.prefill.calls.empty()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/v1/completions", b"{", 400, "must be a JSON object"),
        ("POST", "/v1/completions", b"[]", 400, "must be a JSON object"),
        ("POST", "/v1/completions", b'{"\xff": 1}', 400, "must be a JSON object"),
        ("POST", "/v1/completions", b'{"a":' + b"[" * 10**5, 400, "must be a JSON object"),
        ("POST", "/v1/completions", b" " * (2**20 + 1), 413, "--max-body-mib"),
        ("POST", "/v1/completions", [b" " * 2**20, b"{}"], 413, "--max-body-mib"),
        ("POST", "/v1/load_lora_adapter", b"{}", 404, "the router serves"),
        ("POST", "/v1/responses/..%2F..%2Fsleep%3F/cancel", b"", 404, "the router serves"),
        ("GET", "/v1/completions", None, 405, "the router serves"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_get_openais_errors(rig, method, path, body, status, cause):
    found, text = rig.router.call(method, path, body)
    assert found == status
    assert cause in error_of(found, json.loads(text))[1]
    assert rig.prefill.calls.empty()


def test_a_prefill_that_has_moved_is_followed(new_rig):
    rig = new_rig().acquainted()
    client = rig.ask()
    stale, _ = rig.decode.take(), rig.prefill.take().prefilled("e2")
    (decode := rig.decode.take()).answer(200, {})
    assert (reply(client), decode.params["remote_engine_id"]) == ((200, {}), "e2")
    assert stale.hung_up.wait(WAIT_SECONDS)

    client = rig.ask()
    rig.decode.take()
    for _ in range(2):
        rig.prefill.take().answer(200, {})
    (decode := rig.decode.take()).answer(200, {})
    assert (reply(client), decode.params) == ((200, {}), {"do_remote_prefill": False})
    eventually(lambda: "start it with --kv-transfer-config" in rig.router.log())


def test_the_least_loaded_healthy_server_is_picked(new_rig):
    rig = new_rig(decodes=2).acquainted()

    def place():
        client = rig.ask()
        rig.prefill.take().prefilled()
        server = eventually(lambda: [d for d in rig.decodes if not d.calls.empty()])[0]
        return server, server.take(), client

    def finish(server, call, client):
        call.answer(200, {})
        assert reply(client) == (200, {})
        return server

    busy = place()
    (idle,) = {finish(*place()) for _ in range(3)}
    assert idle is not busy[0]
    idle.health = 500
    eventually(lambda: "a server is down" in rig.router.log())
    assert finish(*place()) is busy[0]
    idle.health = 200
    eventually(lambda: rig.router.log().count("a server is up") == 4)
    assert finish(*place()) is idle
    idle.close()
    assert finish(*place()) is busy[0]  # at once, without waiting for a health check
    busy[0].close()
    eventually(lambda: rig.router.metric("kvxferd_router_server_up", role="decode") == 0)
    assert error_of(*reply(rig.ask())) == (503, "no decode server is healthy")
    assert rig.router.call("GET", "/health")[0] == 503
    finish(*busy)


def test_a_silent_server_times_out(new_rig):
    status, message = error_of(*reply(new_rig("--timeout-seconds", 1).ask()))
    assert (status, message) == (504, "the prefill server has been silent for too long")


def test_sigterm_lets_open_requests_finish(new_rig):
    rig = new_rig()
    client = rig.ask()
    prefill = rig.prefill.take()
    rig.router.process.terminate()
    assert not prefill.hung_up.wait(SETTLE)
    prefill.prefilled()
    rig.decode.take().answer(200, {})
    assert reply(client) == (200, {})
    assert rig.router.process.wait(WAIT_SECONDS) == 0


def test_sighup_changes_nothing(rig):
    client = rig.ask()
    rig.prefill.take().prefilled()
    rig.router.process.send_signal(signal.SIGHUP)
    decode = rig.decode.take()
    assert not decode.hung_up.wait(SETTLE)
    decode.answer(200, {})
    assert reply(client) == (200, {})


def test_repeated_signals_end_it_cleanly(new_rig):
    assert status_under_repeated_sigterm(new_rig().router.process) == 0


def test_bad_flags_name_their_cause(rig):
    def refusal(*flags):
        command = [sys.executable, "-m", "kvxferd", "route", "--decode", rig.decode.url, *flags]
        run = subprocess.run(
            command, capture_output=True, text=True, timeout=WAIT_SECONDS, check=False
        )
        assert run.returncode
        assert "Traceback" not in run.stderr
        return run.stderr

    assert "give a URL such as" in refusal("--prefill", f"127.0.0.1:{free_port()}")
    taken = f"127.0.0.1:{rig.router.port}"
    assert f"cannot listen on {taken}" in refusal("--prefill", rig.prefill.url, "--listen", taken)
