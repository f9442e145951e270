"""Conversations through real engines, their disks and a store. These run only when named."""

from pathlib import Path

import pytest
from support.pooled import await_written, restart, with_disk
from support.stores import Memcache
from support.waiting import WAIT_SECONDS

from serving.pair import Pair
from serving.processes import BLOCK, connector
from serving.stepped import Stepped, prompt_of, save_model
from serving.test_stages import on_two_nodes, stages

pytestmark = pytest.mark.timeout(600)

ANSWER = 2 * BLOCK + 9
UNSEEDED = {"prefix_caching_hash_algo": "xxhash"}  # vLLM seeds it at random in each process


@pytest.fixture
def nodes(cluster, tmp_path, monkeypatch):
    """Two daemons with a disk each, and one store."""
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    patient = {"timeout_seconds": WAIT_SECONDS, "lookup_timeout_seconds": 0.2}
    store = Memcache(tmp_path).settings["store"] | patient | {"staging_bytes": "4MiB"}
    monkeypatch.setenv("PYTHONPATH", str(Memcache.PATH), prepend=":")
    disks = (with_disk(tmp_path / name, 256, 1024) for name in ("near", "far"))
    return [cluster.daemon(transport="tcp", store=store, **disk) for disk in disks]


def turn(pair, prompt):
    """Returns the conversation so far, and how many of its tokens prefill did not compute."""
    id = pair.ask_prefill(prompt)
    pair.ask_decode(id, prompt, new=ANSWER)
    cached, (answer, received, _) = pair.prefill.finish(id)[1], pair.decode.finish(id)
    assert (answer, received) == (pair.expected(prompt, ANSWER), len(prompt) - 1)
    pair.drained()
    for daemon in (pair.near, pair.far):
        await_written(daemon)
        daemon.await_metric("store_waiting_blocks", 0)
    return prompt + answer, cached


def whole_blocks(history):
    """An answer's last token has no KV."""
    return (len(history) - 1) // BLOCK * BLOCK


@pytest.mark.parametrize(("kind", "options"), [("plain", UNSEEDED), ("windows", {}), ("state", {})])
def test_each_turn_finds_the_answers_before_it_also_after_a_restart(
    cluster, nodes, started, kind, options
):
    if options:
        pytest.importorskip("xxhash")
    pair = Pair(cluster, started, kind, "fail", options, options)
    history, _ = turn(pair, prompt_of(BLOCK + 1))
    for question in (23, 1):  # the first makes a prompt of whole blocks, and one token more
        expected = whole_blocks(history)
        history, cached = turn(pair, history + prompt_of(question))
        assert cached == expected
    assert pair.near.metric("pool_hit_blocks_total", tier="store") > 0

    for engine in (pair.prefill, pair.decode, pair.plain):
        engine.close()
    for daemon in nodes:
        restart(daemon)
    pair = Pair(cluster, started, kind, "fail", options, options)
    assert turn(pair, history + prompt_of(12))[1] == whole_blocks(history)
    assert pair.near.metric("pool_hit_blocks_total", tier="disk") > 0


def test_with_save_answers_off_only_prompts_are_saved(cluster, started):
    daemon = cluster.daemon(pool={"host_bytes": "16MiB"})
    ours = connector("kv_both", daemon, save_answers=False)
    engine = started(Stepped(save_model(cluster.folder, "plain"), ours))
    engine.add("r", prompt_of(BLOCK + 1), ANSWER)
    engine.finish("r")
    assert (engine.drain(), daemon.metric("pool_blocks")) == (0, 1)


@pytest.mark.parametrize(
    ("kind", "split"), [("windows", stages(1, 3)), ("state", {"tensor_parallel_size": 2})], ids=str
)
def test_an_engine_that_spans_nodes_has_hits_and_outlives_one_nodes_loss(
    cluster, started, kind, split
):
    first, second = (cluster.daemon(pool={"host_bytes": "16MiB"}) for _ in "ab")
    Path(f"{first.socket}.second").symlink_to(second.socket)
    model = save_model(cluster.folder, kind)
    engine = started(Stepped(model, on_two_nodes(connector("kv_both", first)), **split))
    prompt, runs = prompt_of(4 * BLOCK + 5), []
    for run in range(4):
        engine.add("r", prompt)
        runs.append(engine.finish("r")[:2])
        assert engine.drain() == 0
        engine.forget_prefixes()
        if run == 1:
            second.flush(engine.model_name())
    assert [tokens for tokens, _ in runs] == [runs[0][0]] * 4
    assert [runs[run][1] for run in (0, 1, 3)] == [0, 4 * BLOCK, 4 * BLOCK]
    assert second.metric("transfers_total", direction="load", reason="evicted") == 1
    assert [daemon.metric("ranks") for daemon in (first, second)] == [1, 1]
