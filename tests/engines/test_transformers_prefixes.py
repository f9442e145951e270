"""The adapter with staged pools and the prefix pool gives the tokens of plain transformers."""

import time

import pytest
import torch
from support import models
from support.models import GREEDY, LONG, PROMPT, alone, tiny
from support.stores import Memcache
from support.waiting import SETTLE, WAIT_SECONDS, eventually

import kvxferd
from kvxferd._cli.operator.flush import run_flush
from kvxferd.engines.transformers import PagedModel

SIBLING = [*PROMPT[:40], *PROMPT[:25]]  # two blocks in common

daemon, attach = models.daemon, models.attach


def generated(paged, prompt):
    with paged.request("r", prompt) as request:
        return request.generate(**GREEDY), request.reused_tokens


def disaggregated(daemon, prefill, decode, prompt, **options):
    with decode.request("r", prompt) as request:
        request.receive(daemon.address)
        with prefill.request("r", prompt) as computed:
            computed.prefill(**options)
        return request.generate(**GREEDY), computed.reused_tokens


@pytest.mark.parametrize("staged", [False, True])
def test_a_new_engine_computes_only_what_the_pool_lacks(daemon, attach, staged):
    model = tiny("llama", num_key_value_heads=2)
    decode, computed = attach(model, "decode", staged=not staged), []
    hook = model.model.embed_tokens.register_forward_pre_hook(
        lambda _, inputs: computed.append(inputs[0].numel())
    )
    for number, (prompt, reused) in enumerate(((PROMPT, 0), (SIBLING, 32), (SIBLING, 64))):
        expected = alone(model, prompt)
        computed.clear()
        prefill = attach(model, f"prefill {number}", staged=staged)
        assert disaggregated(daemon, prefill, decode, prompt, chunk_tokens=20) == (expected, reused)
        assert sum(computed) == len(prompt) - reused + len(expected) - 1
        assert prefill.free_blocks == 16
    hook.remove()
    assert daemon.metric("gate_wait_seconds_count", direction="save") > 0


def test_a_request_on_its_own_saves_and_reuses(attach):
    model = tiny("llama")
    paged = attach(model, staged=True)
    assert generated(paged, PROMPT) == (alone(model, PROMPT), 0)
    assert generated(paged, SIBLING) == (alone(model, SIBLING), 32)
    assert generated(attach(model, "other", reuse_prefixes=False), SIBLING)[1] == 0


def test_a_prefix_that_vanishes_after_the_lookup_is_computed(daemon, attach, monkeypatch):
    model = tiny("llama")
    prefill, decode = attach(model), attach(model, "decode")
    generated(prefill, PROMPT)
    lookup, hits = kvxferd.Engine.locate, []

    def lookup_then_flush(engine, keys):
        hits.append(lookup(engine, keys))
        run_flush(daemon.socket, "m")
        return hits[-1]

    monkeypatch.setattr(kvxferd.Engine, "locate", lookup_then_flush)
    assert disaggregated(daemon, prefill, decode, PROMPT) == (alone(model, PROMPT), 0)
    assert generated(prefill, PROMPT) == (alone(model, PROMPT), 0)
    assert hits == [(3, 3), (3, 3)]


@pytest.mark.parametrize("sent", [False, True])
def test_a_prefix_whose_last_layer_is_damaged_in_the_store_is_computed(
    cluster, attach, cleanup, tmp_path, monkeypatch, sent
):
    monkeypatch.setenv("PYTHONPATH", str(Memcache.PATH))
    model, store = tiny("llama"), Memcache(tmp_path)
    patient = {
        "staging_bytes": "1MiB",
        "lookup_timeout_seconds": 0.2,
        "timeout_seconds": WAIT_SECONDS,
    }
    settings = {"pool": {"host_bytes": "8MiB"}, "store": store.settings["store"] | patient}
    first, second = nodes = [cluster.daemon(**settings) for _ in range(2)]
    saver, prefill = (
        PagedModel(model, cleanup.enter_context(kvxferd.connect(node.socket, model="m")), 16)
        for node in nodes
    )
    generated(saver, PROMPT)
    first.await_metric("store_blocks_total", 3, outcome="stored")
    for name in store.names():
        data = store.get(name)
        store.put(name, data[:-1] + bytes([data[-1] ^ 1]))
    lookup = prefill._shared.engine.locate

    def lookup_until_it_hits(keys):
        """A store that answers late counts as a miss."""
        return eventually(lambda: (found := lookup(keys))[0] and found, "a hit")

    monkeypatch.setattr(prefill._shared.engine, "locate", lookup_until_it_hits)
    if sent:
        outcome = disaggregated(second, prefill, attach(model, "decode"), PROMPT)
    else:
        outcome = generated(prefill, PROMPT)
    assert outcome == (alone(model, PROMPT), 0)
    assert second.metric("store_blocks_total", outcome="damaged") > 0


def test_decode_fetches_only_what_it_did_not_load(daemon, attach):
    model = tiny("llama")
    prefill, decode = attach(model), attach(model, "decode")
    generated(decode, PROMPT)
    with decode.request("r", SIBLING) as request, prefill.request("r", SIBLING) as computed:
        request.load_prefix().result(WAIT_SECONDS)
        request.receive(daemon.address)
        computed.prefill()
        assert request.generate(**GREEDY) == alone(model, SIBLING)
    assert daemon.metric("bytes_total", direction="receive") == 32 * 3 * 2 * 32 * 4


def test_kv_that_depends_on_the_prompts_length_is_not_shared(attach):
    model = tiny("llama", max_position_embeddings=128, rope_parameters=LONG)
    paged = attach(model)
    for prompt, reused in ((PROMPT[:20], 0), (PROMPT, 0), (PROMPT[:25], 16)):
        assert generated(paged, prompt) == (alone(model, prompt), reused)


def test_a_mask_that_hides_tokens_never_meets_kv_computed_without_it(daemon, attach):
    model, mask = tiny("llama"), torch.tensor([[0] * 10 + [1] * 40])
    paged, decode = attach(model), attach(model, "decode")
    expected = model.generate(torch.tensor([PROMPT]), attention_mask=mask, **GREEDY)[
        0, 50:
    ].tolist()
    for _ in range(2):
        with paged.request("r", PROMPT) as request:
            request.load_prefix()
            assert request.generate(attention_mask=mask, **GREEDY) == expected
        assert generated(paged, PROMPT)[0] == alone(model, PROMPT) != expected
    with decode.request("r", PROMPT) as request:
        request.receive(daemon.address)
        with pytest.raises(ValueError, match="attention_mask"):
            request.generate(attention_mask=mask, **GREEDY)


def test_a_prefill_that_fails_between_chunks_ends_its_save(daemon, attach):
    model = tiny("llama")
    prefill, decode = attach(model), attach(model, "decode")
    into = decode.request("r", PROMPT).receive(daemon.address)

    def cancel(layer):
        into.cancel()
        daemon.await_metric("open_transfers", 0, direction="send")
        time.sleep(SETTLE)

    request = prefill.request("r", PROMPT)
    with pytest.raises(kvxferd.TransferError, match="cancelled"):
        request.prefill(chunk_tokens=20, on_layer=cancel)
    daemon.await_metric("open_transfers", 0)


def test_without_a_pool_nothing_is_saved(cluster):
    daemon = cluster.daemon()
    with kvxferd.connect(daemon.socket, model="m") as engine:
        generated(PagedModel(tiny("llama"), engine, 16), PROMPT)
    assert daemon.metric("transfers_total") == 0
