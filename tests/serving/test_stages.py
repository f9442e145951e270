"""Pipeline parallelism in real engines."""

from pathlib import Path

import pytest

from serving.pair import Pair
from serving.processes import BLOCK, connector
from serving.stepped import Stepped, prompt_of, save_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]


def stages(*layers):
    partition = {"VLLM_PP_LAYER_PARTITION": ",".join(map(str, layers))}
    return {"pipeline_parallel_size": len(layers), "environment": partition}


def check_a_batch(pair):
    prompts = [prompt_of(tokens) for tokens in (1, 33, 150, 70)]
    ids = [pair.ask_both(prompt) for prompt in prompts]
    pair.prefill.drain()  # it has steps in flight when a request ends
    for id, prompt in zip(ids, prompts, strict=True):
        pair.check(id, prompt)


@pytest.mark.parametrize(
    ("kind", "prefill", "decode"),
    [
        ("one head", stages(3, 1), {"tensor_parallel_size": 2}),
        ("windows", {}, stages(1, 3)),
    ],
    ids=["PP2 to TP2", "PP1 to a stage without full attention"],
)
def test_unequal_sides(cluster, started, kind, prefill, decode):
    pair = Pair(cluster, started, kind, "fail", prefill, decode)
    check_a_batch(pair)
    pair.drained()


def test_stages_on_one_node_fill_the_prefix_pool_and_survive_a_preemption(cluster, started):
    pair = Pair(cluster, started, "plain", "fail", stages(2, 2))
    id = pair.ask_both(prompt := prompt_of(6 * BLOCK + 3))
    pair.prefill.step(2)
    pair.prefill.preempt()
    pair.prefill.drain()
    pair.check(id, prompt)
    pair.drained()
    pair.prefill.forget_prefixes()
    pair.decode.forget_prefixes()
    id = pair.ask_both(prompt)
    pair.prefill.drain()
    assert pair.prefill.finish(id)[1] == 6 * BLOCK
    pair.check(id, prompt)


def on_two_nodes(ours):
    return ours | {"kv_connector": "OnTwoNodes", "kv_connector_module_path": "serving.connectors"}


def test_a_later_stage_without_a_daemon_ends_the_start(cluster, started):
    ours = on_two_nodes(connector("kv_both", cluster.daemon(), daemon_wait_seconds=0.1))
    with pytest.raises(RuntimeError, match=r"stage 1 cannot start: .*\.second"):
        started(Stepped(save_model(cluster.folder, "plain"), ours, **stages(2, 2))).ready()


def test_engines_that_span_two_nodes_each(cluster, started):
    near, far, *second = [cluster.daemon(transport="tcp") for _ in range(4)]
    for first, other in zip((near, far), second, strict=True):
        Path(f"{first.socket}.second").symlink_to(other.socket)

    pair = Pair(cluster, started, "plain", "fail", stages(1, 3), stages(3, 1), on_two_nodes)
    id = pair.ask_prefill(prompt := prompt_of(100))
    params = pair.prefill.finish(id)[2]
    pair.decode.add(id, prompt, params=params)
    assert pair.decode.finish(id)[0] == pair.expected(prompt)
    pair.engine_id = params["remote_engine_id"]
    check_a_batch(pair)
    pair.drained()
    assert [daemon.metric("ranks") for daemon in cluster.daemons] == [1] * 4
    assert all(daemon.metric("bytes_total") for daemon in cluster.daemons)
