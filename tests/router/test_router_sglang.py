"""`kvxferd route --engine sglang`. tests/sglang_serving has it before real servers."""

import pytest
from support.router import error_of, reply, sse, take
from support.waiting import WAIT_SECONDS, eventually

BODY = {"text": "hi", "stream": True, "stream_options": {}, "bootstrap_host": "theirs"}
REFUSED = {"meta_info": {"finish_reason": {"type": "abort", "message": "x", "status_code": 400}}}
FAILED = {"meta_info": {"finish_reason": {"type": "abort", "message": "x", "status_code": 500}}}


@pytest.fixture
def rig(new_rig):
    return new_rig("--engine", "sglang")


def introduce(servers, daemon="[::1]:7440", mode="prefill"):
    call = take(servers)
    assert (call.command, call.path) == ("GET", "/server_info")
    call.answer(200, {"disaggregation_mode": mode, "internal_states": [{"kvxferd_source": daemon}]})
    return call


def test_both_get_the_daemon_and_a_new_room_and_only_decode_streams(rig):
    rooms = set()
    for first in (True, False):
        client = rig.ask(BODY, "/generate", headers={"Authorization": "Bearer key"})
        if first:
            assert introduce(rig.prefills).headers["Authorization"] == "Bearer key"
        prefill, decode = rig.prefill.take(), rig.decode.take()
        rooms.add(room := decode.body["bootstrap_room"])
        bootstrap = {"bootstrap_host": "::1", "bootstrap_port": 7440, "bootstrap_room": room}
        assert decode.body == BODY | bootstrap
        assert prefill.body == {"text": "hi", "stream": False, **bootstrap}
        decode.stream({"text": "there"})
        assert client.getresponse().read() == sse({"text": "there"})
        prefill.answer(200, {})
    assert len(rooms) == 2


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_refusal_by_either_reaches_the_client_and_ends_the_other_call(rig, role):
    client = rig.ask()
    introduce(rig.prefills)
    calls = {"prefill": rig.prefill.take(), "decode": rig.decode.take()}
    calls.pop(role).answer(400, {"message": "too long"})
    assert reply(client) == (400, {"message": "too long"})
    assert calls.popitem()[1].hung_up.wait(WAIT_SECONDS)


def test_a_refusal_in_a_stream_is_not_tried_again(rig):
    client = rig.ask(BODY, "/generate")
    introduce(rig.prefills)
    rig.decode.take().stream(REFUSED)
    assert client.getresponse().read() == sse(REFUSED)


def test_each_failure_gets_another_try_with_a_new_room_and_the_daemon_read_again(rig):
    client, rooms = rig.ask(BODY, "/generate"), set()
    for port in (1, 2, 3):
        introduce(rig.prefills, f"host:{port}")
        prefill, decode = rig.prefill.take(), rig.decode.take()
        assert decode.body["bootstrap_port"] == port
        rooms.add(decode.body["bootstrap_room"])
        if port == 1:
            prefill.break_off()
            assert decode.hung_up.wait(WAIT_SECONDS)
        elif port == 2:
            decode.stream(FAILED)
            assert prefill.hung_up.wait(WAIT_SECONDS)
        else:
            decode.answer(500, {"message": "the last"})
    assert reply(client) == (500, {"message": "the last"})
    assert len(rooms) == 3


def test_a_prefill_server_without_the_back_end_is_named_and_passed_over(new_rig):
    rig = new_rig("--engine", "sglang", prefills=2)
    client = rig.ask()
    bad = introduce(rig.prefills, None).server
    (good,) = (server for server in rig.prefills if server is not bad)
    introduce([good])
    good.take().answer(200, {})
    rig.decode.take().answer(200, {"text": "there"})
    assert reply(client) == (200, {"text": "there"})
    eventually(lambda: "--disaggregation-transfer-backend kvxferd" in rig.router.log())


def test_a_wrong_key_gets_prefills_own_answer(rig):
    client = rig.ask()
    rig.prefill.take().answer(401, {"error": "Unauthorized"})
    assert reply(client) == (401, {"error": "Unauthorized"})


def test_nothing_is_served_without_a_prefill_server(rig):
    rig.prefill.health = 503
    eventually(lambda: rig.router.call("GET", "/health")[0] == 503)
    assert error_of(*reply(rig.ask())) == (503, "no prefill server is healthy")


def test_only_sglangs_inference_routes_are_served(rig):
    status, message = error_of(*reply(rig.ask({}, "/flush_cache")))
    assert (status, "only SGLang's inference routes" in message) == (404, True)
    client = rig.ask({"prompt": "hi"}, "/tokenize")
    rig.decode.take().answer(200, {"count": 1})
    assert reply(client) == (200, {"count": 1})
