"""Updates of the weights on one side or on both. Each loads the same files again."""

import itertools

import pytest
from support.waiting import awaits

from sglang_serving.models import prompt
from sglang_serving.pair import Call
from sglang_serving.processes import LINKER
from sglang_serving.stops import Stop

DIFFERS = "version of the weights differs"
VERSIONS = map(str, itertools.count())


@pytest.fixture(scope="module")
def stop(shared_site):
    return Stop(shared_site.folder)


@pytest.fixture(scope="module")
def servers(shared_site, llama, stop):
    prefill = f"{LINKER} --chunked-prefill-size 64 {stop.flags}"
    return shared_site.pair(llama, prefill, settings={"pool": {"host_bytes": "16MiB"}})


@pytest.fixture
def pair(servers):
    """A version that both get makes them pair again."""
    yield servers
    servers.assert_idle()
    version = next(VERSIONS)
    for server in servers.prefill, servers.decode:
        update(server, servers.model, weight_version=version)
    servers.check(prompt(5))
    servers.assert_idle()


def post(server, path, **body):
    status, text = server.call("POST", path, body)
    assert status == 200, text


def update(server, model, **fields):
    post(server, "/update_weights_from_disk", model_path=str(model), **fields)


def update_while_requests_wait(server, model):
    post(server, "/pause_generation", mode="in_place")
    update(server, model, flush_cache=False)
    post(server, "/continue_generation")


def assert_apart(pair):
    for call in pair.start(prompt(5)):
        assert DIFFERS in call.problem()


def test_older_kv_is_neither_received_nor_loaded(pair):
    pair.check(ids := prompt(100, 1))
    pair.assert_idle()
    update(pair.prefill, pair.model)
    assert_apart(pair)
    pair.assert_idle()
    update(pair.decode, pair.model)
    assert pair.check(ids)["meta_info"]["cached_tokens"] == 0


def test_after_one_that_fails_a_server_pairs_with_none(pair, tmp_path):
    body = {"model_path": str(tmp_path)}
    for server in pair.prefill, pair.decode:
        assert server.call("POST", "/update_weights_from_disk", body)[0] == 400
        assert "repeat the update with a weight_version" in server.log()
        assert_apart(pair)


def test_a_session_counts_even_with_no_load(pair):
    for server in pair.prefill, pair.decode:
        post(server, "/begin_weight_update")
        post(server, "/end_weight_update")
        if server is pair.prefill:
            assert_apart(pair)
    pair.check(prompt(5))


def test_a_request_that_waits_on_prefill_has_the_version_that_computes_it(pair):
    sent = Call(pair.prefill, body := pair.body(prompt(30, 2)))
    awaits(pair.prefill.daemon, *[("send", "receiver", None)] * 2)
    update_while_requests_wait(pair.prefill, pair.model)
    assert DIFFERS in Call(pair.decode, body).problem()
    sent.result()


def test_a_prompt_that_two_versions_have_computed_fails(pair, stop):
    with stop.armed() as reached:
        sent, received = pair.start(prompt(200, 5))
        reached()
        post(pair.prefill, "/pause_generation", mode="in_place")  # heard after the first chunk
    for server in pair.decode, pair.prefill:
        update_while_requests_wait(server, pair.model)
    assert "has changed during this prefill" in sent.problem()
    assert received.problem()


def test_a_request_that_waits_on_decode_needs_the_new_version(pair):
    received = Call(pair.decode, body := pair.body(prompt(30, 3)))
    awaits(pair.decode.daemon, ("receive", "sender", 0))
    update_while_requests_wait(pair.decode, pair.model)
    sent = Call(pair.prefill, body)
    assert DIFFERS in received.problem()
    sent.result()


def test_a_request_that_waits_on_both_sides_outlasts_an_update_of_both(pair):
    sent = Call(pair.prefill, body := pair.body(ids := prompt(30, 4)))
    awaits(pair.prefill.daemon, *[("send", "receiver", None)] * 2)
    post(pair.prefill, "/pause_generation", mode="in_place")
    received = Call(pair.decode, body)
    awaits(pair.decode.daemon, ("receive", "sender", 0))
    for server in pair.decode, pair.prefill:
        update_while_requests_wait(server, pair.model)
    pair.model.check(ids, received.reply())
    sent.reply()
