"""A request goes elsewhere while its client has seen nothing, and a failing server is avoided."""

import json

import pytest
from support.router import PROMPT, error_of, reply, sse, take
from support.waiting import SETTLE, WAIT_SECONDS, eventually

ALONE = {"do_remote_prefill": False}
ERROR = {"error": {"message": "Internal server error", "code": 500}}
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TOKEN = {"choices": [{"delta": {"content": "a"}}]}
RECOMPUTED = {"choices": [{"text": "half", "finish_reason": "stop", "stop_reason": "recomputed"}]}

FAULTS = {
    "500": ("error", lambda call: call.answer(500, ERROR)),
    "503": ("busy", lambda call: call.answer(503, {})),
    "429": ("busy", lambda call: call.answer(429, {})),
    "aborted": ("error", lambda call: call.answer(200, {"choices": [{"finish_reason": "abort"}]})),
    "recomputed": ("recomputed", lambda call: call.answer(200, RECOMPUTED)),
    "no answer": ("broke_off", lambda call: call.break_off()),
    "half a body": (
        "broke_off",
        lambda call: (call.begin(200, "application/json", "Content-Length", 9), call.break_off()),
    ),
    "an error event": ("error", lambda call: call.stream(ERROR)),
    "a role, then an error": ("error", lambda call: call.stream(ROLE, ERROR)),
    "a role, then nothing": (
        "broke_off",
        lambda call: (call.stream(ROLE, end=False), call.break_off()),
    ),
    "a response that fails": (
        "error",
        lambda call: call.stream({"type": "response.created"}, {"type": "response.failed"}),
    ),
    "a message that fails": (
        "error",
        lambda call: call.stream({"type": "message_start"}, {"type": "error", "error": {}}),
    ),
}


def failures(rig, server, reason):
    return rig.router.metric("kvxferd_router_failures_total", server=server.url, reason=reason)


def served(rig):
    """The two servers that a new request goes to."""
    client = rig.ask()
    (prefill := take(rig.prefills)).prefilled()
    (decode := take(rig.decodes)).answer(200, {})
    assert reply(client) == (200, {})
    return prefill.server, decode.server


@pytest.mark.parametrize("fault", FAULTS)
def test_another_decode_server_answers(new_rig, fault):
    rig, (reason, strike) = new_rig(decodes=2), FAULTS[fault]
    client = rig.ask()
    rig.prefill.take().prefilled()
    strike(failing := take(rig.decodes))
    rig.prefill.take().prefilled()
    (other := take(rig.decodes)).stream(ROLE, TOKEN)
    assert other.server is not failing.server
    assert client.getresponse().read() == sse(ROLE, TOKEN)
    assert failures(rig, failing.server, reason) == 1
    eventually(lambda: f"failed role=decode url={failing.server.url}" in rig.router.log())


@pytest.mark.parametrize("fault", ["503", "429", "aborted", "half a body"])
def test_another_prefill_server_serves(new_rig, fault):
    rig, (reason, strike) = new_rig(prefills=2).acquainted(), FAULTS[fault]
    client = rig.ask()
    stale = rig.decode.take()
    strike(failing := take(rig.prefills))
    (other := take(rig.prefills)).prefilled()
    (decode := rig.decode.take()).answer(200, {})
    assert reply(client) == (200, {})
    assert other.server is not failing.server
    assert decode.params["transfer_id"] == other.params["transfer_id"]
    assert stale.hung_up.wait(WAIT_SECONDS)
    assert failures(rig, failing.server, reason) == 1


def test_a_server_that_fails_is_avoided_until_it_works_again(new_rig):
    rig = new_rig(decodes=2)
    client = rig.ask()
    rig.prefill.take().prefilled()
    (failing := take(rig.decodes)).answer(500, ERROR)
    rig.prefill.take().prefilled()
    busy = take(rig.decodes)  # so the failing one is the less loaded
    assert served(rig)[1] is busy.server
    eventually(lambda: served(rig)[1] is failing.server)
    assert {served(rig)[1] for _ in range(3)} == {failing.server}
    busy.answer(200, {})
    assert reply(client) == (200, {})


@pytest.mark.parametrize("side", [0, 1])
def test_the_partner_of_a_server_whose_transfers_fail_is_soon_used_again(new_rig, side):
    rig = new_rig(prefills=2, decodes=2)
    broken = (rig.prefill, rig.decode)[side]

    def pairs_of_a_request():
        client, pairs = rig.ask(), []
        while not pairs or broken in pairs[-1]:
            (prefill := take(rig.prefills)).prefilled()
            pairs.append((prefill.server, (decode := take(rig.decodes)).server))
            decode.answer(500 if broken in pairs[-1] else 200, {})
        assert reply(client) == (200, {})
        return pairs

    partner = pairs_of_a_request()[0][1 - side]
    eventually(lambda: partner in pairs_of_a_request()[-1])
    eventually(lambda: len(pairs_of_a_request()) == 2)  # the broken one is tested again
    others = {pairs_of_a_request()[-1][1 - side] for _ in range(4)}
    assert len(others) == 2


def test_after_two_failed_transfers_decode_serves_alone(new_rig):
    rig = new_rig().acquainted()
    client = rig.ask()
    rig.prefill.take()
    rig.decode.take().answer(500, ERROR)
    prefill = rig.prefill.take()
    assert not prefill.hung_up.wait(SETTLE)
    assert rig.decode.calls.empty()  # prefill's engine id is forgotten
    prefill.prefilled("e2")
    (second := rig.decode.take()).answer(500, ERROR)
    (third := rig.decode.take()).answer(200, {})
    assert (second.params["remote_engine_id"], third.params) == ("e2", ALONE)
    assert reply(client) == (200, {})
    flows = {"together": 1, "in_turn": 2, "decode_alone": 1}
    assert {f: rig.router.metric("kvxferd_router_tries_total", flow=f) for f in flows} == flows


def test_the_last_servers_error_reaches_the_client(new_rig):
    rig = new_rig(decodes=5)
    client = rig.ask()
    for number in range(4):
        if number < 2:
            rig.prefill.take().prefilled()
        take(rig.decodes).answer(500, {"error": number})
    assert reply(client) == (500, {"error": 3})
    assert rig.router.metric("kvxferd_router_requests_total", status="500") == 1


def test_the_only_decode_server_is_not_asked_again_when_it_is_busy(new_rig):
    rig = new_rig()
    client = rig.ask()
    rig.prefill.take().prefilled()
    rig.decode.take().answer(429, {})
    assert reply(client) == (429, {})


@pytest.mark.parametrize("fields", [{"code": 400}, {"type": "invalid_request_error"}])
def test_a_requests_own_error_in_a_stream_is_passed_on(new_rig, fields):
    rig, error = new_rig(), {"error": {"message": "too long", **fields}}
    client = rig.ask()
    rig.prefill.take().prefilled()
    rig.decode.take().stream(error)
    assert client.getresponse().read() == sse(error)
    assert rig.router.metric("kvxferd_router_failures_total") == 0


def test_without_prefill_decode_serves_alone(new_rig):
    rig = new_rig()
    rig.prefill.close()
    client = rig.ask()
    (decode := rig.decode.take()).answer(200, {})
    assert (reply(client), decode.params) == ((200, {}), ALONE)
    assert rig.router.call("GET", "/health")[0] == 200
    up = {r: rig.router.metric("kvxferd_router_server_up", role=r) for r in ("prefill", "decode")}
    assert up == {"prefill": 0, "decode": 1}


def test_a_stream_that_is_ended_early_ends_with_an_error(new_rig):
    rig = new_rig()
    client = rig.ask()
    rig.prefill.take().prefilled()
    (decode := rig.decode.take()).stream(TOKEN, end=False)
    response = client.getresponse()
    assert response.read(len(sse(TOKEN))) == sse(TOKEN)
    for byte in sse(RECOMPUTED):
        decode.event(bytes([byte]))
    last = json.loads(response.read().removeprefix(b"data: "))
    assert "ran out of blocks" in error_of(200, last)[1]


@pytest.mark.parametrize(
    ("stop", "answer"),
    [(["recomputed"], RECOMPUTED), (None, {"choices": [{"text": json.dumps(RECOMPUTED)}]})],
)
def test_the_word_recomputed_is_no_failure_elsewhere(new_rig, stop, answer):
    rig = new_rig()
    client = rig.ask(PROMPT | {"stop": stop})
    rig.prefill.take().prefilled()
    rig.decode.take().answer(200, answer)
    assert reply(client) == (200, answer)


def test_a_frozen_server_loses_its_requests_only_if_another_can_have_them(new_rig):
    rig = new_rig(prefills=2)
    client = rig.ask()
    frozen = take(rig.prefills)
    probes, frozen.server.health, rig.decode.health = frozen.server.probes, None, None
    eventually(lambda: frozen.server.probes >= probes + 2)
    assert not frozen.hung_up.is_set()  # one slow probe is no verdict
    assert frozen.hung_up.wait(WAIT_SECONDS)
    eventually(lambda: "a server is silent role=decode" in rig.router.log())
    (other := take(rig.prefills)).prefilled()
    assert other.server is not frozen.server
    decode, probes = rig.decode.take(), rig.decode.probes
    eventually(lambda: rig.decode.probes > probes)
    decode.answer(200, {})
    assert reply(client) == (200, {})


def test_a_decode_server_that_goes_down_loses_only_its_unanswered_requests(new_rig):
    rig = new_rig(decodes=2)
    failing, other = rig.decodes
    other.health = 503
    eventually(lambda: "a server is down" in rig.router.log())
    clients, calls = [], []
    for _ in range(2):
        clients.append(rig.ask())
        rig.prefill.take().prefilled()
        calls.append(failing.take())
    calls[0].stream(TOKEN, end=False)
    stream = clients[0].getresponse()
    failing.health, other.health = 503, 200
    rig.prefill.take().prefilled()
    other.take().answer(200, {})
    assert reply(clients[1]) == (200, {})
    calls[0].event(b"")
    assert stream.read() == sse(TOKEN)
