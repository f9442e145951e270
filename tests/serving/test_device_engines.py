"""DCP, drafters and replayed graphs, with vLLM's scheduler and the connector on the test device."""

import contextlib
import types

import pytest
from support.waiting import settles
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.request import RequestStatus

from serving.on_device import Engine, ask, engine_config, group_of, run
from serving.stepped import prompt_of, save_model

pytestmark = pytest.mark.parametrize("late_device", ["cuda"], indirect=True)

LAYERS = [f"model.layers.{number}.self_attn.attn" for number in range(2)]
DRAFT = "mtp.layers.0.self_attn.attn"
LAYER_BYTES = 16  # for one token
_OPTIONS = {
    "async_scheduling": False,
    "max_model_len": 512,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 8,
}


@pytest.fixture(scope="module")
def setting(shared_cluster):
    model = save_model(shared_cluster.folder, "one head")
    eagle = {"method": "eagle", "model": model, "num_speculative_tokens": 3}
    configs = {
        drafts: engine_config(model, speculative_config=method, **_OPTIONS)
        for drafts, method in ((False, None), (True, eagle))
    }
    return configs, shared_cluster.daemon(transport="tcp"), shared_cluster.daemon(transport="tcp")


@pytest.fixture
def rig(setting, late_device, started):
    configs, near, far = setting

    def on(daemon):
        def start(*groups, drafts=False, **options):
            return started(Engine(late_device, configs[drafts], daemon, list(groups), **options))

        return start

    received = far.growth("bytes_total", direction="receive")
    return types.SimpleNamespace(
        prefill=on(near), decode=on(far), received=received, device=late_device
    )


def dcp(tp, size=1, interleave=1):
    return {
        "tensor_parallel_size": tp,
        "decode_context_parallel_size": size,
        "cp_kv_cache_interleave_size": interleave,
    }


def serve(prefill, decode, *prompts):
    """Each step checks the KV that it reads."""
    for prompt in prompts:
        request = ask(prefill, decode, prompt)
        run(prefill, decode)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        assert decode.computed[request.request_id] == 1


def with_hits():
    """Two tokens, several chunks, and prefix hits on both sides."""
    prompt = prompt_of(150)
    return prompt[:2], prompt[:65], prompt[:140], prompt[:70] + prompt_of(31)


@pytest.mark.parametrize(
    ("sending", "receiving", "block_size"),
    [
        (dcp(2), dcp(4, 4), 16),
        (dcp(1), dcp(4, 2, 16), 32),
        (dcp(4, 4, 4), dcp(1), 8),
        (dcp(2, 2), dcp(2, 2), 16),
        (dcp(4, 2, 16), dcp(4, 4, 1), 16),
    ],
)
def test_each_dcp_rank_gets_its_tokens_in_vllms_slots(rig, sending, receiving, block_size):
    prefill = rig.prefill(group_of(LAYERS), **sending)
    serve(prefill, rig.decode(group_of(LAYERS, block_size=block_size), **receiving), *with_hits())


@pytest.mark.parametrize(
    ("sending", "receiving"), [(dcp(1), dcp(4, 4, 16)), (dcp(2, 2, 4), dcp(4, 2, 4))]
)
def test_so_it_does_in_packed_blocks(rig, sending, receiving):
    group = group_of(LAYERS, packed=True)
    serve(rig.prefill(group, **sending), rig.decode(group, **receiving), *with_hits())


def test_packed_blocks_with_other_tokens_in_them_are_a_mismatch(rig):
    group = group_of(LAYERS, packed=True)
    prefill, decode = rig.prefill(group), rig.decode(group, **dcp(2, 2))
    request = ask(prefill, decode, prompt_of(40))
    run(prefill, decode)
    assert (request.status, rig.received()) == (RequestStatus.FINISHED_ERROR, 0)


def test_a_drafters_copied_cache_moves_beside_a_sharded_one(rig):
    groups = group_of(LAYERS), group_of([DRAFT], dcp_sharded=False)
    prefill, decode = (
        rig.prefill(*groups, drafts=True),
        rig.decode(*groups, drafts=True, **dcp(2, 2)),
    )
    serve(prefill, decode, *with_hits())


@pytest.mark.parametrize("hooks", [True, False], ids=["eager", "graphs"])
def test_a_drafters_layer_leaves_only_after_it_has_run(rig, hooks):
    group = group_of([*LAYERS, DRAFT])
    last = {"options": {"draft_layers_last": True}, "drafts": True}
    prefill, decode = rig.prefill(group, **last), rig.decode(group, **last)
    prefill.hooks = decode.hooks = hooks
    request = ask(prefill, decode, prompt_of(41))
    decode.step()
    prefill.before_drafts = lambda: settles(rig.received, hooks * len(LAYERS) * 40 * LAYER_BYTES)
    prefill.step()
    del prefill.before_drafts
    run(prefill, decode)
    assert decode.computed[request.request_id] == 1
    serve(prefill, decode, *with_hits())


def test_engines_that_order_the_drafters_layers_differently_move_nothing(rig):
    group, last = group_of([*LAYERS, DRAFT]), {"draft_layers_last": True}
    prefill, decode = rig.prefill(group, drafts=True, options=last), rig.decode(group, drafts=True)
    request = ask(prefill, decode, prompt_of(40))
    run(prefill, decode)
    assert (request.status, rig.received()) == (RequestStatus.FINISHED_ERROR, 0)


def test_a_replayed_graphs_kv_leaves_when_the_device_has_run_it(rig):
    prefill, decode = rig.prefill(group_of(LAYERS)), rig.decode(group_of(LAYERS))
    prefill.hooks = decode.hooks = False
    request = ask(prefill, decode, prompt_of(41))
    decode.step()

    @contextlib.contextmanager
    def late():
        with rig.device.stalled():
            yield
            settles(rig.received, 0)

    prefill.step(late)
    settles(rig.received, len(LAYERS) * 40 * LAYER_BYTES)
    with rig.device.capturing():  # as for a new batch size, with a send open
        prefill.workers[0].forward([], hooks=True)
    run(prefill, decode)
    assert decode.computed[request.request_id] == 1


@pytest.mark.parametrize("tokens", [71, 103, 104, 150])
def test_a_dflash_drafter_gets_the_window_that_it_reads(rig, tokens):
    tail = {"sliding_window": 40, "num_speculative_tokens": 3, "num_lookahead_tokens": 3}
    groups = (
        group_of(LAYERS),
        group_of([f"dflash.{DRAFT}"], managers.DFlashSlidingWindowManager, **tail),
    )
    prefill, decode = rig.prefill(*groups, drafts=True), rig.decode(*groups, drafts=True)
    serve(prefill, decode, prompt := prompt_of(tokens))
    decode.scheduler.reset_prefix_cache()
    serve(prefill, decode, prompt, prompt[:-9], prompt + prompt_of(20))


def test_no_prefix_hit_reads_the_tokens_before_a_window_that_has_moved(rig):
    window = group_of(LAYERS[1:], managers.SlidingWindowManager, sliding_window=40)
    prefill, decode = (make(group_of(LAYERS[:1]), window) for make in (rig.prefill, rig.decode))
    for tokens in range(97, 113, 3):
        serve(prefill, decode, prompt := prompt_of(tokens))
        for own in (prompt, prompt[:96] + prompt_of(3)):
            decode.add(own, 2)
            run(decode)


@pytest.mark.parametrize("packed", [False, True])
def test_chunked_local_attention_gets_its_last_chunk(rig, packed):
    manager, options = managers.ChunkedLocalAttentionManager, {"attention_chunk_size": 32}
    groups = (
        group_of(LAYERS[:1], packed=packed),
        group_of(LAYERS[1:], manager, packed=packed, **options),
    )
    prompt = prompt_of(97)
    serve(rig.prefill(*groups), rig.decode(*groups), prompt[:64], prompt, prompt[:70], *with_hits())
