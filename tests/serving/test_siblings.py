"""The connector in a MultiConnector, beside a cache that loads inside the forward pass."""

import pytest
from support.cluster import new_cluster
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from kvxferd.engines.vllm import KvxferdConnector
from serving.pair import Pair
from serving.processes import BLOCK, multi
from serving.stepped import prompt_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

_IN_ONE_STEP = {"max_num_batched_tokens": 512}  # the cache stores only a prompt's first chunk


@pytest.fixture(scope="module", params=["kvxferd first", "the cache first"])
def both(request, shared):
    with new_cluster() as cluster:
        folders = iter([stored := cluster.folder / "prefill", cluster.folder / "decode"])

        def wrap(ours):
            cache = {"kv_connector": "LateCache", "kv_connector_module_path": "serving.connectors"}
            cache["kv_connector_extra_config"] = {"shared_storage_path": str(next(folders))}
            cache["kv_role"] = "kv_both"
            if request.param == "the cache first":
                return multi(cache, ours)
            ours["kv_connector_extra_config"]["prefix_pool"] = False  # or the cache has no hit
            return multi(ours, cache)

        pair = Pair(cluster, shared, "plain", prefill=_IN_ONE_STEP, decode=_IN_ONE_STEP, wrap=wrap)
        pair.stored = stored
        yield pair


@pytest.fixture
def pair(both):
    yield both
    both.drained()


def cached_on_prefill(pair, tokens):
    """A prompt whose whole blocks are in the sibling's files, and nowhere else."""
    pair.prefill.add("store", prompt := prompt_of(tokens), new=1)
    pair.prefill.finish("store")
    pair.prefill.drain()
    pair.prefill.forget_prefixes()
    pair.near.flush(pair.prefill.model_name())
    pair.prefill.spoil_free_blocks()
    return prompt


def test_a_prompt_that_the_sibling_lacks_moves_in_its_own_step(pair):
    id = pair.ask_both(prompt := prompt_of(100))
    pair.prefill.step()
    assert pair.decode.finish(id)[:2] == (pair.expected(prompt), 99)
    assert pair.decode.outcomes()["receive ok"] == 1


def test_nothing_is_sent_before_the_siblings_load_has_landed(pair):
    prompt = cached_on_prefill(pair, 3 * BLOCK + 9)
    id = pair.ask_both(prompt)
    assert pair.prefill.finish(id)[1] == 3 * BLOCK
    pair.prefill.spoil_free_blocks()
    pair.prefill.drain()
    pair.check(id, prompt)


@pytest.mark.parametrize("fails", [False, True])
def test_nor_by_a_request_that_has_a_prefix_hit_on_that_load(pair, fails):
    prompt = cached_on_prefill(pair, 3 * BLOCK + 5)
    if fails:
        (pair.stored / "broken").touch()
    pair.prefill.add("loads", prompt, new=1)
    id = pair.ask_both(other := prompt[: 2 * BLOCK] + prompt_of(BLOCK + 5))
    pair.prefill.drain()
    if fails:  # vLLM 0.35 leaves the recomputing to the first request, so this send is cancelled
        assert pair.decode.finish(id)[0] == pair.expected(other)
    else:
        pair.check(id, other)


def test_a_failed_load_is_no_prefix_hit_once_its_request_is_gone(pair):
    prompt = cached_on_prefill(pair, 3 * BLOCK + 5)
    (pair.stored / "broken").touch()
    pair.prefill.add("loads", prompt, new=1)
    while (pair.stored / "broken").exists():
        pair.prefill.step()
    pair.prefill.abort("loads")
    pair.check(pair.ask_both(prompt), prompt)


def test_after_a_failed_load_the_recomputed_kv_is_sent_and_saved(pair):
    prompt = cached_on_prefill(pair, 3 * BLOCK + 5)
    (pair.stored / "broken").touch()
    id = pair.ask_both(prompt)
    pair.prefill.drain()
    assert not (pair.stored / "broken").exists()
    pair.check(id, prompt)
    pair.prefill.forget_prefixes()
    pair.prefill.spoil_free_blocks()
    pair.prefill.add("again", longer := prompt + prompt_of(BLOCK))
    assert pair.prefill.finish("again")[0] == pair.expected(longer)


def test_the_server_can_read_a_childs_statistics():
    name = KvxferdConnector.__name__
    stats = MultiConnector.build_kv_connector_stats({name: {"send ok": [0.5]}})
    assert stats[name].reduce()["send ok"] == 1
