"""The connector in real engines, with each event placed between two exact steps."""

import subprocess
import sys

import pytest
from support.waiting import eventually

from serving.pair import Pair
from serving.processes import BLOCK, connector
from serving.stepped import Stepped, prompt_of

pytestmark = pytest.mark.timeout(300)

CHUNK = 2 * BLOCK


@pytest.fixture(scope="module")
def pairs(shared_cluster, shared):
    made = {}

    def pair_of(kind):
        if kind not in made:
            made[kind] = Pair(shared_cluster, shared, kind)
        return made[kind]

    return pair_of


@pytest.fixture
def pair(pairs, request):
    pair = pairs(getattr(request, "param", "plain"))
    yield pair
    pair.drained()


KINDS = "plain", "windows", "state", pytest.param("buffer", marks=pytest.mark.long)
each_cache = pytest.mark.parametrize("pair", KINDS, indirect=True)


@each_cache
def test_prompts_of_each_length_about_an_edge(pair):
    for tokens in (1, 3, 4, 32, 33, 34, 40, 41, 65, 66, 71, 72, 73, 129, 200):
        pair.check(pair.ask_both(prompt := prompt_of(tokens)), prompt)


@each_cache
def test_a_batch_with_a_shared_prefix(pair):
    """The later ones hit blocks that the same step computes."""
    prefix = prompt_of(BLOCK)
    prompts = [prefix + prompt_of(tokens) for tokens in (3, 9, 70, 1, 33)]
    for id, prompt in [(pair.ask_both(prompt), prompt) for prompt in prompts]:
        pair.check(id, prompt)


@each_cache
def test_a_prompt_that_both_sides_have_seen(pair):
    prompt = prompt_of(3 * BLOCK + 1)
    for longer in (prompt, prompt, prompt + prompt_of(50)):
        pair.check(pair.ask_both(longer), longer)


@each_cache
def test_blocks_wait_for_a_late_decode_whatever_prefill_does(pair):
    id = pair.ask_prefill(prompt := prompt_of(104), new=50)
    params = pair.prefill.finish(id)[2]
    params.pop("remote_prefill_cached_tokens", None)  # which decode would report as its own
    pair.prefill.spoil_free_blocks()
    assert pair.prefill.used_blocks() > 0
    pair.decode.add(id, prompt, params=params)
    pair.check(id, prompt)


@each_cache
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_preempted_prefill_sends_no_stale_block(pair, steps):
    id = pair.ask_prefill(prompt := prompt_of(3 * CHUNK + 1))
    pair.prefill.step(steps)
    pair.prefill.preempt()
    pair.prefill.spoil_free_blocks()
    pair.ask_decode(id, prompt)
    pair.check(id, prompt)


@pytest.mark.parametrize("pair", ["state"], indirect=True)
def test_a_state_never_enters_prefill_with_one_token_left(pair):
    """vLLM would pad such a step for a drafter."""
    id = pair.ask_both(prompt := prompt_of(2))
    pair.prefill.finish(id)
    assert pair.decode.finish(id)[:2] == (pair.expected(prompt), 0)
    prompt = prompt_of(2 * CHUNK + 2)
    for _ in range(2):
        pair.check(id := pair.ask_both(prompt), prompt)
        assert pair.prefill.finish(id)[1] < 2 * CHUNK


def test_kv_moves_while_prefill_has_chunks_to_go(pair):
    received = pair.far.growth("bytes_total", direction="receive")
    id = pair.ask_both(prompt := prompt_of(3 * CHUNK))
    pair.prefill.step()
    eventually(lambda: received() == CHUNK * 4 * 2 * 2 * 32 * 4)
    pair.check(id, prompt)


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_after_prefills_abort_decode_recomputes(pair, steps):
    id = pair.ask_prefill(prompt := prompt_of(3 * CHUNK + 1))
    pair.prefill.step(steps)
    pair.prefill.abort(id)
    pair.prefill.spoil_free_blocks()
    assert pair.prefill.drain() == 0
    pair.ask_decode(id, prompt)
    assert pair.decode.finish(id)[0] == pair.expected(prompt)


@pytest.mark.parametrize("scheduled", [False, True])
def test_decodes_abort_frees_prefill(pair, scheduled):
    id = pair.ask_prefill(prompt := prompt_of(3 * CHUNK))
    if scheduled:
        pair.ask_decode(id, prompt)
    else:
        pair.decode.add(id, [0], params=pair.prefill.finish(id)[2])
    pair.decode.abort(id)
    assert pair.decode.drain() == 0
    assert pair.prefill.drain() == 0


def test_another_prompts_kv_is_not_taken(pair):
    id = pair.ask_prefill(prompt_of(50))
    pair.ask_decode(id, other := prompt_of(50))
    pair.prefill.finish(id)
    assert pair.decode.finish(id)[0] == pair.expected(other)


@pytest.mark.long
def test_kv_under_another_rope_is_not_taken(pair, started):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    decode = started(Stepped(pair.model, connector("kv_both", pair.far), hf_overrides=rope))
    prompt = prompt_of(50)
    decode.add("other", prompt, params=pair.prefill.finish(pair.ask_prefill(prompt))[2])
    assert decode.finish("other")[0] is None


def test_an_id_that_is_open_fails_only_the_later_request(pair):
    id = pair.ask_both(prompt := prompt_of(50))
    params = {"do_remote_prefill": True, "transfer_id": id, "remote_engine_id": "kvxferd1@[::1]:1"}
    pair.decode.add("later", other := prompt_of(40), params=params)
    assert pair.decode.finish("later")[0] == pair.expected(other)
    pair.check(id, prompt)


@each_cache
def test_a_request_that_takes_no_kv_releases_prefill(pair):
    id = pair.ask_both(prompt := prompt_of(50), skip_reading_prefix_cache=True)
    assert pair.decode.finish(id)[:2] == (pair.expected(prompt), 0)


def test_of_several_samples_only_the_first_waits_for_kv(pair):
    id = pair.ask_prefill(prompt := prompt_of(20), temperature=1, n=3)
    pair.ask_decode(id, prompt, temperature=1, n=3)
    pair.prefill.finish(id)
    assert pair.decode.finish(id)[0] is not None


@pytest.mark.parametrize(
    "params",
    [
        {"do_remote_prefill": True, "do_remote_decode": True},
        {"mrope_position_delta": 2.0**40},
        {"do_remote_decode": True, "transfer_id": "x" * 513},
        {"do_remote_decode": True, "transfer_id": "x" + "-0" * 300},
        {"do_remote_decode": True, "transfer_id": "\ud800"},
        {"do_remote_prefill": True, "remote_engine_id": "kvxferd1@127.0.0.1:1"},
        {"do_remote_prefill": True, "transfer_id": "a", "remote_engine_id": "kvxferd1@"},
        {"do_remote_prefill": True, "transfer_id": "a", "remote_engine_id": ["kvxferd1@"]},
    ],
)
def test_malformed_params_do_not_touch_a_neighbour(pair, params):
    id = pair.ask_both(prompt := prompt_of(40))
    pair.decode.add("bad", prompt_of(5), params=params)
    assert pair.decode.finish("bad")[0] is None
    pair.check(id, prompt)


def pooled(pair, prompt):
    pair.check(pair.ask_both(prompt), prompt)
    pair.drained()
    pair.prefill.forget_prefixes()
    pair.decode.forget_prefixes()
    return prompt


@pytest.mark.parametrize(
    ("pair", "blocks"), [("plain", 4), ("windows", 4), ("state", 5)], indirect=["pair"]
)
def test_a_prefix_comes_from_the_pool(pair, blocks):
    """vLLM keeps a state only at a prompt's last whole block."""
    prompt = pooled(pair, prompt_of(5 * BLOCK + 3))[: blocks * BLOCK] + prompt_of(9)
    pair.check(id := pair.ask_both(prompt), prompt)
    assert pair.prefill.finish(id)[1] == blocks * BLOCK


@pytest.mark.parametrize("pair", ["plain", "windows", "state"], indirect=True)
@pytest.mark.parametrize("answer", [2 * BLOCK - 3, 2 * BLOCK - 2, 3 * BLOCK + 20])
def test_an_answer_comes_from_the_pool_and_so_does_a_prompt_of_whole_blocks(pair, answer):
    engine, history = pair.prefill, prompt_of(BLOCK + 3)
    engine.add("first", history, answer)
    history += engine.finish("first")[0]
    held = (len(history) - 1) // BLOCK * BLOCK
    for prompt, hits in ((history + prompt_of(5), [held]), (history[:held], range(BLOCK, held))):
        assert engine.drain() == 0
        engine.spoil_free_blocks()
        engine.add("next", prompt)
        tokens, cached, _ = engine.finish("next")
        assert tokens == pair.expected(prompt)
        assert cached in hits


def test_no_prefix_outlives_a_weight_update(pair):
    prompt = pooled(pair, prompt_of(3 * BLOCK))
    pair.prefill.forget_prefixes(pool_too=True)
    pair.check(id := pair.ask_both(prompt), prompt)
    assert pair.prefill.finish(id)[1] == 0


@pytest.mark.long
def test_a_prefix_that_is_evicted_after_its_lookup_is_computed_even_under_fail(cluster, started):
    pair = Pair(cluster, started, "plain", "fail", prefill={"num_gpu_blocks_override": 18})
    prompt = pooled(pair, prompt_of(8 * BLOCK))
    pair.prefill.finish(holder := pair.ask_prefill(other := prompt_of(14 * BLOCK)))
    id = pair.ask_prefill(prompt)
    pair.prefill.step()  # it is looked up, and finds no room
    flush = [sys.executable, "-m", "kvxferd", "flush", "--socket", pair.near.socket]
    subprocess.run([*flush, "--model", pair.prefill.model_name()], cwd=cluster.folder, check=True)
    pair.prefill.spoil_free_blocks()
    pair.ask_decode(holder, other)
    pair.check(holder, other)
    pair.ask_decode(id, prompt)
    pair.check(id, prompt)
    assert pair.near.metric("transfers_total", direction="load", reason="evicted") == 1

    pair.ask_decode(id := pair.ask_prefill(prompt_of(9)), prompt_of(9))
    pair.prefill.finish(id)
    assert pair.decode.finish(id)[0] is None  # while a failed transfer does fail its request

    pair.prefill.skip_layer_hooks()
    pair.check(pair.ask_both(prompt := prompt_of(150)), prompt)
    pair.drained()


@pytest.mark.parametrize(
    ("kind", "prefill", "decode"),
    [
        ("plain", 2, 1),
        pytest.param("one head", 1, 2, marks=pytest.mark.long),
        pytest.param("state", 2, 1, marks=pytest.mark.long),
    ],
)
def test_tensor_parallel_ranks(cluster, started, kind, prefill, decode):
    def resharding(transfer):
        transfer["kv_connector_extra_config"]["reshard_state"] = kind == "state"
        return transfer

    sizes = ({"tensor_parallel_size": size} for size in (prefill, decode))
    pair = Pair(cluster, started, kind, "fail", *sizes, wrap=resharding)
    for tokens in (1, 33, 150):
        pair.check(pair.ask_both(prompt := prompt_of(tokens)), prompt)
    pair.drained()
    assert (pair.near.metric("ranks"), pair.far.metric("ranks")) == (prefill, decode)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"sokcet": "a"}, "unknown field `sokcet`. Its keys are socket,"),
        ({"socket": "/nowhere", "daemon_wait_seconds": 0.1}, "/nowhere"),
        ({"sources": ["0.0.0.0:1"]}, "cannot be dialled"),
    ],
)
@pytest.mark.long
def test_what_cannot_work_is_refused_at_start(pair, started, options, advice):
    with pytest.raises(RuntimeError, match=advice):
        started(Stepped(pair.model, connector("kv_both", pair.near, **options))).ready()
