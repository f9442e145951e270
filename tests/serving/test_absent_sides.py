"""Requests whose other side comes late, twice or never, on engines with few blocks."""

import socket
import threading

import pytest
from support.router import Upstream
from support.waiting import eventually
from vllm.sampling_params import RequestOutputKind

from kvxferd.engines._vllm.bootstrap import Bootstrap
from serving.pair import Pair
from serving.processes import BLOCK
from serving.stepped import prompt_of

pytestmark = pytest.mark.timeout(300)

BLOCKS = 17
THIRD = 5 * BLOCK  # three such prompts fit


@pytest.fixture(scope="module")
def proxy(shared):
    """Stands for vllm-ascend's layerwise proxy."""
    return shared(Upstream())


@pytest.fixture(scope="module")
def engines(shared_cluster, shared, proxy):
    daemons = [shared_cluster.daemon(transport="tcp") for _ in range(2)]

    class DefaultPair(Pair):
        decode_options = (
            ("layerwise_proxies", [proxy.url.removeprefix("http://")]),
            ("layerwise_sources", [daemon.address for daemon in daemons]),
        )

    few = {"num_gpu_blocks_override": BLOCKS + 1}
    return DefaultPair(shared_cluster, shared, "plain", "fail", few, few)


@pytest.fixture
def pair(engines):
    engines.prefill.outcomes(), engines.decode.outcomes()
    yield engines
    engines.drained()


def prefilled(engine, prompt, id, **options):
    """As a router that calls one side after the other. Returns the params for decode."""
    engine.add(id, prompt, 1, {"do_remote_decode": True}, **options)
    params = engine.finish(id)[2]
    params.pop("remote_prefill_cached_tokens", None)  # which decode would report as its own
    return params


def params_for_decode(pair, id):
    engine_id = f"kvxferd1@{pair.near.address}"
    return {"do_remote_prefill": True, "transfer_id": id, "remote_engine_id": engine_id}


def test_the_reply_to_several_samples_has_the_params_and_all_use_the_kv(pair):
    samples = {"n": 3, "temperature": 1, "top_k": 1, "output_kind": RequestOutputKind.FINAL_ONLY}
    prompt = prompt_of(2 * BLOCK + 1)
    pair.decode.add("n", prompt, params=prefilled(pair.prefill, prompt, "n", **samples), **samples)
    assert pair.decode.finish("n")[:2] == (pair.expected(prompt), 2 * BLOCK)


def prefilled_list(pair, name, prompts, **params):
    for number, prompt in enumerate(prompts):
        pair.prefill.add(f"cmpl-{name}-{number}", prompt, 1, {"do_remote_decode": True, **params})
    replies = [pair.prefill.finish(f"cmpl-{name}-{n}")[2] for n in range(len(prompts))]
    return {key: value for key, value in replies[0].items() if "cached" not in key}


def decoded_list(pair, prompts, params):
    """How many tokens of each prompt have moved."""
    ids = [f"cmpl-decoded-{number}" for number in range(len(prompts))]
    for id, prompt in zip(ids, prompts, strict=True):
        pair.decode.add(id, prompt, params=params)
    found = [pair.decode.finish(id) for id in ids]
    assert [tokens for tokens, _, _ in found] == [pair.expected(prompt) for prompt in prompts]
    return [moved for _, moved, _ in found]


def test_two_lists_under_one_request_id_keep_their_own_kv(pair):
    lists = [[prompt_of(9), prompt_of(20)] for _ in range(2)]
    replies = [prefilled_list(pair, "same", prompts) for prompts in lists]
    for prompts, params in zip(lists, replies, strict=True):
        assert decoded_list(pair, prompts, params) == [8, 19]


def test_a_list_moves_under_the_transfer_id_of_a_nixl_router(pair):
    prompts = [prompt_of(9), prompt_of(20)]
    params = prefilled_list(pair, "nixl", prompts, transfer_id="nixl", remote_engine_id=None)
    assert decoded_list(pair, prompts, params) == [8, 19]


def test_decode_does_not_wait_for_the_prompts_that_an_old_router_keeps_from_prefill(pair):
    prompts = [prompt_of(9), prompt_of(20)]
    params = prefilled_list(pair, "old", prompts[:1], transfer_id="old router")
    assert decoded_list(pair, prompts, params) == [8, 0]
    assert pair.decode.outcomes() == {"receive ok": 1}


def test_later_prompts_are_freed_if_decode_asks_only_for_the_first_but_not_if_they_queue(pair):
    """Decode asks only for the first if it is old, or if it rejects the list."""
    pair.decode.reject(prefilled_list(pair, "rejected", [prompt_of(9), prompt_of(20)]))
    params = prefilled_list(pair, "queued", prompts := [prompt_of(9), prompt_of(20)])
    assert decoded_list(pair, prompts[:1], params) == [8]
    pair.decode.pause(True)
    pair.decode.add("cmpl-decoded-1", prompts[1], params=params)
    pair.decode.run(0.4)
    pair.prefill.run(3)
    pair.decode.pause(False)
    assert pair.decode.finish("cmpl-decoded-1")[:2] == (pair.expected(prompts[1]), 19)
    pair.drained()
    assert pair.prefill.outcomes() == {"send ok": 3, "send evicted": 1}


def called_back(pair, proxy, id, prompt):
    params = {"do_remote_prefill": True, "metaserver": f"{proxy.url}/v1/metaserver"}
    pair.decode.add(id, prompt, params=params)
    pair.decode.step()
    return proxy.take()


def test_decode_finds_the_prefill_that_a_layerwise_proxy_has_chosen(pair, proxy):
    call = called_back(pair, proxy, "chatcmpl-1", prompt := prompt_of(50))
    assert (call.path, call.body["request_id"]) == ("/v1/metaserver", "chatcmpl-1")
    pair.prefill.add("chatcmpl-1", prompt, 1, call.body)
    pair.check("chatcmpl-1", prompt)
    call.answer(200, {})


@pytest.mark.parametrize("fault", ["an error", "a redirect", "no answer"])
def test_decode_computes_the_prompt_at_once_if_its_call_back_fails(pair, proxy, fault):
    call = called_back(pair, proxy, fault, prompt := prompt_of(50))
    if fault == "no answer":
        call.break_off()
    else:
        call.begin(502 if fault == "an error" else 307, "text/plain", "Location", "/elsewhere")
    assert pair.decode.finish(fault)[:2] == (pair.expected(prompt), 0)
    assert (pair.decode.outcomes(), proxy.calls.empty()) == ({"receive unreachable": 1}, True)


def test_the_prompts_of_a_list_are_all_computed_if_one_call_back_fails(pair, proxy):
    ids, prompt = [f"cmpl-halved-{number}" for number in range(3)], prompt_of(20)
    called_back(pair, proxy, ids[0], prompt)
    called_back(pair, proxy, ids[1], prompt).answer(502, {})
    found = [pair.decode.finish(id)[0] for id in ids[:2]]
    params = {"do_remote_prefill": True, "metaserver": f"{proxy.url}/v1/metaserver"}
    pair.decode.add(ids[2], prompt, params=params)
    assert [*found, pair.decode.finish(ids[2])[0]] == [pair.expected(prompt)] * 3
    assert proxy.calls.empty()


def test_a_decode_that_cannot_compute_a_prompt_fails_it_if_its_call_back_does(pair, proxy):
    pair.decode.set_can_prefill(False)
    called_back(pair, proxy, "failed", prompt_of(50)).answer(404, {})
    assert pair.decode.finish("failed")[0] is None
    pair.decode.set_can_prefill(True)


@pytest.mark.parametrize("ending", ["/v1/other", "/v1/metaserver?", "/v1/metaserver/"])
def test_only_a_listed_proxy_is_called_back(pair, proxy, ending):
    params = {"do_remote_prefill": True, "metaserver": proxy.url + ending}
    pair.decode.add("unlisted", prompt_of(9), params=params)
    assert pair.decode.finish("unlisted")[0] is None
    assert proxy.calls.empty()


@pytest.mark.parametrize("hit", [0, BLOCK])
def test_unclaimed_sends_give_way_oldest_first_and_decode_computes_those(pair, hit):
    prompts = [prompt_of(THIRD) for _ in range(3)]
    params = [prefilled(pair.prefill, prompt, f"u{n}") for n, prompt in enumerate(prompts)]
    pair.prefill.add("ordinary", prompt := prompts[2][:hit] + prompt_of(4 * BLOCK))
    assert pair.prefill.finish("ordinary")[0] == pair.expected(prompt)
    for prompt, given, moved in zip(prompts, params, [0, THIRD - 1, THIRD - 1], strict=True):
        pair.decode.add("late", prompt, params=given)
        assert pair.decode.finish("late")[:2] == (pair.expected(prompt), moved)
    pair.drained()
    assert pair.prefill.outcomes() == {"send evicted": 1, "send ok": 2}
    assert pair.decode.outcomes() == {"receive evicted": 1, "receive ok": 2}


def queue_on_decode(pair):
    """Prefill is full of sends whose requests wait in decode's queue, and has one more request."""
    pair.decode.pause(True)
    prompts = {f"q{n}": prompt_of(THIRD) for n in range(3)}
    for id, prompt in prompts.items():
        pair.decode.add(id, prompt, params=prefilled(pair.prefill, prompt, id))
    pair.decode.run(0.4)
    pair.prefill.add("next", prompt_of(THIRD))
    return prompts


def test_a_decode_that_only_queues_holds_prefill_back_and_loses_no_kv(pair):
    prompts = queue_on_decode(pair)
    assert "next" not in pair.prefill.run(3)
    pair.decode.pause(False)
    for id, prompt in prompts.items():
        assert pair.decode.finish(id)[:2] == (pair.expected(prompt), THIRD - 1)
    assert pair.prefill.finish("next")[0]


def test_a_decode_that_queues_for_ever_does_not_starve_prefill(pair):
    prompts = queue_on_decode(pair)
    pair.prefill.run(8)
    assert pair.prefill.finish("next")[0]
    pair.decode.pause(False)
    for id, prompt in prompts.items():
        assert pair.decode.finish(id)[0] == pair.expected(prompt)


def test_two_full_engines_do_not_wait_for_each_other(pair):
    engines, prompts = (pair.prefill, pair.decode), (prompt_of(400), prompt_of(400))
    params = [prefilled(e, prompt, "out") for e, prompt in zip(engines, prompts, strict=True)]
    for engine, prompt, given in zip(engines, prompts[::-1], params[::-1], strict=True):
        engine.add("in", prompt, params=given)
    eventually(lambda: all(["in" in engine.run(0.05) for engine in engines]))  # noqa: C419
    for engine, prompt in zip(engines, prompts[::-1], strict=True):
        assert engine.finish("in")[0] == pair.expected(prompt)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("order", ["prefill first", "decode first", "in turn"])
def test_one_engine_is_both_prefill_and_decode(pair, order, steps):
    engine, prompt, id = pair.prefill, prompt_of(3 * BLOCK + 5), f"{order} {steps}"
    calls = [
        lambda: engine.add("p", prompt, 1, {"do_remote_decode": True, "transfer_id": id}),
        lambda: engine.add("d", prompt, params=params_for_decode(pair, id)),
    ]
    first, second = calls[::-1] if order == "decode first" else calls
    first()
    if order == "in turn":
        engine.finish("p")
    engine.step(steps)
    second()
    assert engine.finish("d")[0] == pair.expected(prompt)
    assert engine.finish("p")[2]["transfer_id"] == id
    engine.drain()
    assert set(engine.outcomes()) <= {"send local", "receive local"}


def test_decode_computes_a_prompt_that_prefill_never_got_but_waits_for_a_queued_one(pair):
    queued = pair.ask_prefill(long := prompt_of(70))
    assert not pair.prefill.pause(True)
    pair.ask_decode(queued, long)
    pair.ask_decode("never", prompt := prompt_of(50))
    assert pair.decode.finish("never")[:2] == (pair.expected(prompt), 0)
    assert queued not in pair.decode.run(0.3)
    pair.prefill.pause(False)
    pair.check(queued, long)
    assert pair.decode.outcomes() == {"receive timeout": 1, "receive ok": 1}
    pair.prefill.finish(pair.ask_prefill(prompt, "never"))  # as after a long step: it holds nothing


def test_a_send_that_nobody_claims_does_not_hold_up_a_pause(pair):
    params = prefilled(pair.prefill, prompt := prompt_of(50), "held")
    assert pair.prefill.pause(True)
    assert pair.prefill.drain() == 0
    pair.prefill.pause(False)
    pair.decode.add("held", prompt, params=params)
    assert pair.decode.finish("held")[:2] == (pair.expected(prompt), 0)


@pytest.mark.parametrize("sleeps", [False, True])
def test_nor_does_a_send_that_is_half_computed(pair, sleeps):
    id = pair.ask_both(prompt := prompt_of(150))
    pair.prefill.step()
    assert not pair.prefill.pause(True)
    if sleeps:
        pair.prefill.call_engine("sleep", 1, "keep")
        pair.prefill.spoil_free_blocks()
        pair.prefill.call_engine("wake_up")
    pair.prefill.pause(False)
    pair.check(id, prompt)


def test_a_retry_under_the_same_id_is_served_after_a_lost_reply(pair):
    pair.prefill.finish(id := pair.ask_prefill(prompt := prompt_of(50)))
    assert pair.prefill.finish(pair.ask_prefill(prompt, id))[2]["transfer_id"] == id
    pair.ask_decode(id, prompt)
    pair.check(id, prompt)


def test_a_retry_under_the_same_id_is_served_after_decode_gave_no_answer(pair):
    pair.check(id := pair.ask_both(prompt := prompt_of(20)), prompt)
    pair.prefill.finish(pair.ask_prefill(prompt, id))
    pair.ask_decode(id, prompt, new=400)
    pair.prefill.drain()
    pair.decode.abort(id)
    pair.decode.reject(params_for_decode(pair, id))
    pair.drained()
    pair.check(pair.ask_both(prompt, id), prompt)


def test_each_request_has_one_outcome(pair):
    rejected, aborted, failed = (prefilled(pair.prefill, prompt_of(9), id) for id in "abc")
    pair.decode.reject(rejected)
    pair.decode.add("aborted", prompt_of(9), params=aborted)
    pair.decode.abort("aborted")
    pair.decode.step()
    pair.decode.reject(aborted)
    pair.decode.add("failed", prompt_of(9), params=failed)
    assert pair.decode.finish("failed")[0] is None
    pair.decode.reject(failed)
    pair.drained()
    counted = {f"receive {outcome}": 1 for outcome in ("rejected", "cancelled", "mismatch")}
    assert pair.decode.outcomes() == counted


def test_a_request_that_a_paused_decode_turns_away_has_one_outcome(pair):
    params = prefilled(pair.prefill, prompt := prompt_of(9), "p")
    for sample in ("0_p", "1_p"):
        pair.decode.reject(params, sample, prompt)
    pair.decode.reject(params)
    pair.drained()
    assert pair.decode.outcomes() == {"receive rejected": 1}


def test_sends_stay_while_a_request_waits_for_anything_but_blocks(pair):
    params = prefilled(pair.prefill, prompt := prompt_of(THIRD), "kept")
    pair.prefill.set_chunked_prefill(False)  # so that a long prompt never fits into a step
    pair.prefill.add("long", prompt_of(3 * BLOCK))
    assert "long" not in pair.prefill.run(3)
    pair.prefill.set_chunked_prefill(True)
    pair.prefill.finish("long")
    pair.decode.add("kept", prompt, params=params)
    assert pair.decode.finish("kept")[:2] == (pair.expected(prompt), THIRD - 1)


def test_a_decode_that_cannot_compute_a_prompt_refuses_one_and_frees_prefill(pair):
    pair.decode.set_can_prefill(False)
    id = pair.ask_both(prompt_of(50), skip_reading_prefix_cache=True)
    assert pair.decode.finish(id)[0] is None
    pair.decode.add("alone", prompt_of(50), params={"do_remote_prefill": False})
    assert pair.decode.finish("alone")[0] is None
    pair.check(pair.ask_both(prompt := prompt_of(50)), prompt)
    pair.decode.set_can_prefill(True)


@pytest.mark.parametrize("fault", ["a long wait", "a restart"])
def test_a_queued_requests_send_outlives(pair, fault):
    def restart(**config):
        pair.near.kill()
        pair.near._config |= config
        pair.near.start()
        pair.near.await_metric("ranks", 1)

    if fault == "a long wait":
        restart(wait_timeout_seconds=0.5)
    id = pair.ask_prefill(prompt := prompt_of(50))
    pair.prefill.pause(True)
    if fault == "a long wait":
        eventually(lambda: pair.near.metric("transfers_total", reason="timeout"))
    restart(wait_timeout_seconds=300)
    pair.prefill.pause(True)
    pair.prefill.pause(False)
    pair.ask_decode(id, prompt)
    pair.check(id, prompt)
    pair.drained()
    assert pair.prefill.outcomes() == {"send ok": 1}


def test_a_bootstrap_server_leaves_no_thread_or_port_behind():
    threads = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = taken.getsockname()
        with pytest.raises(ValueError, match='cannot listen on "bootstrap"'):
            Bootstrap(f"127.0.0.1:{address[1]}", range(1), "engine")
    Bootstrap(f"127.0.0.1:{address[1]}", range(1), "engine").close()
    socket.create_server(address).close()
    eventually(lambda: set(threading.enumerate()) <= threads)
