"""Requests that end early, while others take their pages at once.

Prefill computes without waiting for decode here, so its sends stay unread for as long as a test
wants. The pools are small, so that a few requests write every free page.
"""

import contextlib
import random
import time

import pytest
from support.proxy import Proxy
from support.waiting import awaits, eventually

from sglang_serving.models import WINDOWS, Model, prompt
from sglang_serving.pair import Call
from sglang_serving.processes import PATCHED
from sglang_serving.stops import Stop

PREFILL = "--chunked-prefill-size 64 --optimistic-prefill-attempts 1 --max-total-tokens 768"
DECODE = "--max-total-tokens 512 --num-reserved-decode-tokens 8"
PATIENT = {"heartbeat_timeout_seconds": 20}


@pytest.fixture(scope="module")
def stop(shared_site):
    return Stop(shared_site.folder)


@pytest.fixture(scope="module")
def servers(shared_site, llama, stop):
    return shared_site.pair(llama, f"{PREFILL} {stop.flags}", DECODE, settings=PATIENT)


@pytest.fixture
def pair(servers):
    yield servers
    servers.check_together([prompt(n, seed=n) for n in (5, 70, 150)])
    servers.assert_idle()


@pytest.fixture(scope="module")
def windows(shared_site):
    model = Model(shared_site.folder, "gemma3_text", **WINDOWS)
    return shared_site.pair(model, PREFILL, DECODE, launcher=PATCHED)


def overwrite_free_pages(server):
    """With requests such as SGLang's health checks, which move no KV."""
    for seed in range(100, 112):
        assert (
            server.generate(prompt(90, seed), 1, bootstrap_host="2.2.2.2", bootstrap_room=0)[0]
            == 200
        )


def await_computed(pair, blocks):
    """Until prefill's open sends have so many blocks in all."""
    pair.prefill.daemon.await_metric("held_blocks", blocks)


@pytest.mark.parametrize(
    ("lengths", "blocks"), [((32, 32), 4), ((64, 200), 17)], ids=["last", "earlier"]
)
def test_pages_that_the_radix_cache_frees_as_duplicates_after_a_chunk(pair, lengths, blocks):
    """A list's prompts are scheduled before either is in the cache."""
    prompts = [prompt(n, 20) for n in lengths]
    body = pair.body(prompts)
    pair.body([])  # the second prompt's room
    sent = Call(pair.prefill, body)
    await_computed(pair, blocks)
    overwrite_free_pages(pair.prefill)
    for ids, reply in zip(prompts, Call(pair.decode, body).reply(), strict=True):
        pair.model.check(ids, reply)
        assert reply["meta_info"]["cached_tokens"] == 0
    sent.reply()


@pytest.mark.parametrize("more", [0, 80], ids=["last", "earlier"])
def test_pages_that_the_radix_cache_frees_when_it_takes_only_their_windows(windows, more):
    """The first prompt's send keeps its pages in the cache, but tokens 64 to 79 lose their window.
    So the second computes that page again."""
    calls = []
    for ids in prompt(200, more), prompt(90, more) + prompt(more, 1):
        body = windows.body(ids)
        calls.append((ids, body, Call(windows.prefill, body)))
        await_computed(windows, sum(2 * -(-len(ids) // 16) for ids, _, _ in calls))
    overwrite_free_pages(windows.prefill)
    for ids, body, sent in calls:
        windows.model.check(ids, Call(windows.decode, body).reply())
        sent.reply()
    windows.assert_idle()


@pytest.mark.parametrize("kind", ["servers", "windows"])
def test_random_prompts_that_share_prefixes_while_their_sends_are_unread(request, kind):
    pair = request.getfixturevalue(kind)
    for seed in range(20):
        draw, calls = random.Random(seed), []
        for _ in range(3):
            ids = prompt(draw.randrange(1, 160), seed // 2) + prompt(draw.choice([0, 10, 40]), 50)
            body = pair.body(ids, 3)
            calls.append((ids, body, Call(pair.prefill, body)))
        overwrite_free_pages(pair.prefill)
        received = [Call(pair.decode, body) for _, body, _ in calls]
        for (ids, _, sent), call in zip(calls, received, strict=True):
            pair.model.check(ids, call.reply())
            sent.reply()
    pair.assert_idle()


# By a word of the error. Only the scheduler knows that it cannot serve these.
REFUSED = {
    "Grammar": {"sampling_params": {"regex": "a"}},  # at its queue
    "top_logprobs_num": {"top_logprobs_num": 200},  # before it
}


@pytest.mark.parametrize("word", REFUSED)
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.timeout(200)  # less than the daemons wait for a call
def test_a_request_that_one_scheduler_turns_away_ends_on_the_other(pair, side, first, word):
    refusing, other = (pair.prefill, pair.decode)[:: 1 if side == "prefill" else -1]
    body = pair.body(prompt(20, 23))
    if not first:
        call = Call(other, body)
        eventually(lambda: other.daemon.metric("open_transfers") > 0)
    assert word in Call(refusing, body | REFUSED[word]).problem()
    if first:
        call = Call(other, body)
    assert "timeout" not in call.problem()


def test_a_request_that_prefill_retracts_for_another_is_sent_anew(pair):
    body = pair.body(ids := prompt(400, 21))
    sent = Call(pair.prefill, body)
    await_computed(pair, 25)
    pair.check(prompt(450, 22))
    assert "optimistic prefill attempts" in pair.prefill.log()
    overwrite_free_pages(pair.prefill)
    pair.model.check(ids, Call(pair.decode, body).reply())
    sent.reply()


def test_an_abort_on_prefill_before_decode_has_come(pair):
    body = pair.body(prompt(100, 23))
    sent = Call(pair.prefill, body)
    await_computed(pair, 7)
    sent.abort()
    assert "Abort" in sent.problem()
    overwrite_free_pages(pair.prefill)
    assert "cancelled" in Call(pair.decode, body).problem()


def test_an_abort_on_decode_in_the_middle_of_a_pass(pair, stop):
    with stop.armed() as stopped:
        sent, received = pair.start(prompt(200, 24))
        stopped()
        awaits(pair.decode.daemon, ("receive", "sender", 0))
        received.abort()
        assert "Abort" in received.problem()
    assert sent.problem()


def test_frames_of_an_aborted_request_that_come_when_its_pages_are_anothers(pair, site):
    proxy = site.started(Proxy(pair.prefill.daemon.address))
    pair.check(prompt(5), source=proxy)
    proxy.data_connections_open.clear()
    stale = pair.decode.daemon.growth("stale_frames_total")
    moved = pair.prefill.daemon.growth("bytes_total", direction="send")
    sent, received = pair.start(prompt(300, 25), source=proxy)
    eventually(lambda: moved() >= 64 << 10, "KV on its way")
    received.abort()
    assert "Abort" in received.problem()
    assert "decode-side abort" in sent.problem()
    # This one needs nearly all of decode's pages, and the frames come while it runs.
    arrived = pair.decode.daemon.growth("transfers_total", direction="receive", outcome="success")
    sent, received = pair.start(ids := prompt(400, 26), 80)
    eventually(arrived)
    proxy.data_connections_open.set()
    eventually(stale, "the old frames")
    pair.model.check(ids, received.reply())
    sent.reply()


def test_an_abort_of_a_request_that_waits_for_decodes_pages_frees_prefills(pair):
    blocker = Call(pair.decode, pair.body(prompt(400, 27)))
    awaits(pair.decode.daemon, ("receive", "sender", 0))
    sent, received = pair.start(prompt(300, 28))
    await_computed(pair, 19)
    time.sleep(0.5)  # for decode to queue it, which nothing shows
    received.abort()
    assert received.problem()
    assert "decode-side abort" in sent.problem()
    blocker.abort()
    blocker.problem()


def test_decode_retracts_requests_while_others_arrive(pair):
    replies = pair.check_together([prompt(60 + n, seed=30 + n) for n in range(12)], 100)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0


def test_a_pause_that_retracts_fails_only_the_running_request(pair):
    arrived = pair.decode.daemon.growth("transfers_total", direction="receive", outcome="success")
    sent, received = pair.start(prompt(20, 29), 480)
    eventually(arrived)
    sent.reply()
    for path, body in (("/pause_generation", {"mode": "retract"}), ("/continue_generation", {})):
        assert pair.decode.call("POST", path, body)[0] == 200
    assert "send it anew" in received.problem()


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_killed_daemon(pair, stop, side):
    daemon = getattr(pair, side).daemon
    with stop.armed() as stopped:
        sent, received = pair.start(prompt(60, 40))
        stopped()
        awaits(pair.decode.daemon, ("receive", "sender", 2))
        daemon.kill()
        assert "kvxferd: " in received.problem()
    assert "kvxferd: " in sent.problem()
    daemon.start()
    daemon.await_metric("ranks", 1)


def test_a_killed_prefill(pair, stop, shared_site):
    with stop.armed() as stopped:
        sent, received = pair.start(prompt(60, 41))
        stopped()
        awaits(pair.decode.daemon, ("receive", "sender", 2))
        pair.prefill.close()
        assert "engine_lost" in received.problem()
    with contextlib.suppress(ConnectionError):
        sent.result()
    pair.prefill = shared_site.server(pair.model, "prefill", PREFILL, pair.prefill.daemon).ready()
