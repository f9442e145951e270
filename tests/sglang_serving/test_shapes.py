"""Each kind of cache and of parallelism that runs on a CPU, with servers of its own."""

import json

import pytest
from support.waiting import awaits, eventually

from benchmarks.ports import free_port
from sglang_serving.models import MLA, WINDOWS, Model, prompt
from sglang_serving.pair import Call, Pair
from sglang_serving.processes import INTERPRETED, LINKER, PATCHED

CHUNKS = "--chunked-prefill-size 64"
DECODE_RADIX = "--disaggregation-decode-enable-radix-cache"
POOL = {"pool": {"host_bytes": "16MiB"}}
FEW = 1, 17, 70  # lengths, for Triton's interpreter


def cached_after_a_flush(pair, ids, tokens=6):
    pair.assert_idle()
    return pair.check(ids, tokens)["meta_info"]["cached_tokens"]


def test_pipeline_stages_to_tensor_parallel_ranks(site, llama):
    pair = site.pair(llama, f"{CHUNKS} --pp-size 2", "--tp-size 2 --page-size 1")
    pair.check_lengths()
    pair.assert_idle()


def test_tensor_parallel_ranks_with_the_pool_to_pipeline_stages_without_overlap(site, llama):
    prefill = f"{CHUNKS} --tp-size 2 --disable-overlap-schedule {LINKER}"
    pair = site.pair(llama, prefill, "--pp-size 2", settings=POOL)
    pair.check_lengths()
    pair.decode.can_flush = False  # SGLang's own flush hangs a decode server with stages
    assert cached_after_a_flush(pair, prompt(200)) == 192


def test_a_head_of_padding_is_not_taken_for_a_copy(site):
    model = Model(site.folder, num_key_value_heads=1)
    pair = site.pair(model, f"{CHUNKS} {LINKER}", both="--tp-size 2", settings=POOL)
    pair.check_lengths()
    assert cached_after_a_flush(pair, prompt(200)) == 192


def test_dp_attention_tells_the_daemon_every_ranks_tokens(site):
    """On this CPU, such a server's own tokens are not the model's, also with no transfer."""
    pair = site.pair(Model(site.folder, "qwen2"), "--tp-size 2 --attn-dp-size 2", launcher=PATCHED)
    ranks = set()
    for length in (37, 21):
        sent, received = pair.start(prompt(length, length))
        assert received.reply()["output_ids"][:1] == sent.reply()["output_ids"]
        tokens = [pair.prefill.daemon.metric("dp_tokens", dp=str(dp)) for dp in range(2)]
        assert sorted(tokens) == [0, length]
        ranks.add(tokens.index(length))
    assert ranks == {0, 1}


def test_sliding_windows(site):
    model = Model(site.folder, "gemma3_text", **WINDOWS)
    pair = site.pair(model, f"{CHUNKS} {LINKER}", "--page-size 8", settings=POOL, launcher=PATCHED)
    pair.check_lengths()
    pair.assert_idle()
    moved = pair.decode.daemon.growth("bytes_total", direction="receive")
    pair.check(prompt(200, 51))
    assert moved() == 2 * (200 + 23) * 256
    loaded = pair.prefill.daemon.growth("dp_bytes_total", direction="load")
    assert cached_after_a_flush(pair, prompt(195, 51)) == 192
    assert loaded() == 2 * (192 + 32) * 256
    # The radix cache has the first part of this hit's window, and the pool the rest.
    assert cached_after_a_flush(pair, prompt(177, 51)) == 176
    assert pair.check(prompt(195, 51))["meta_info"]["cached_tokens"] == 192


def test_sliding_windows_with_a_radix_cache_on_decode(site):
    model = Model(site.folder, "gemma3_text", **WINDOWS)
    refused = site.server(model, "decode", f"--page-size 1 {DECODE_RADIX}", launcher=PATCHED)
    with pytest.raises(RuntimeError, match="did not start"):
        refused.ready()
    assert "sliding windows only for a --page-size above 1" in refused.log()
    room = "--max-total-tokens 512 --num-reserved-decode-tokens 1"
    pair = site.pair(model, CHUNKS, f"--page-size 8 {DECODE_RADIX} {room}", launcher=PATCHED)
    for length in range(72, 55, -1):  # each window begins before the last one, often in its page
        pair.check(prompt(length, 50))
    moved = pair.decode.daemon.growth("bytes_total", direction="receive")
    pair.check(prompt(100, 50))
    assert moved() == 2 * (100 - 72 + 23) * 256
    pair.check_lengths()
    replies = pair.check_together([prompt(60 - n, n % 2) for n in range(8)], 90)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    pair.assert_idle()


def test_mla(site):
    model = Model(site.folder, "deepseek_v3", **MLA)
    both = "--prefill-attention-backend triton --decode-attention-backend torch_native"
    pair = site.pair(model, CHUNKS, "--page-size 8", both, environment=INTERPRETED)
    pair.check_lengths(FEW, 3)
    pair.assert_idle()


def test_recurrent_state(site):
    model = Model(site.folder, "lfm2", layer_types=["conv", "full_attention"] * 2)
    pair = site.pair(
        model,
        f"{CHUNKS} {LINKER}",
        DECODE_RADIX,
        both="--page-size 1 --disable-overlap-schedule --max-mamba-cache-size 32",
        settings=POOL,
        environment=INTERPRETED
        | {"SGLANG_MAMBA_CONV_DTYPE": "float32", "SGLANG_DECODE_STATE_FREE_RADIX": "1"},
    )
    pair.check_lengths(FEW, 3)
    assert cached_after_a_flush(pair, prompt(71), 3) == 70
    for seed in (60, 61, 60):  # decode has all of the last one's pages, and still needs its state
        pair.check(prompt(9, seed), 3)
    pair.assert_idle()


def test_a_draft_models_layers(site, llama):
    """SGLang cannot verify a draft on this CPU, so each answer ends with its first token."""
    both = (
        f"--attention-backend triton --speculative-algorithm STANDALONE --speculative-num-steps 2 "
        f"--speculative-draft-model-path {llama} --speculative-eagle-topk 1 "
        f"--speculative-num-draft-tokens 3 --skip-server-warmup"
    )
    pair = site.pair(llama, CHUNKS, both=both, environment=INTERPRETED, launcher=PATCHED)
    moved = pair.decode.daemon.growth("bytes_total", direction="receive")
    pair.check(prompt(70), 1)
    assert moved() == 70 * 2 * 1024
    pair.assert_idle()


def test_servers_that_span_two_nodes_and_one_failing_rank_on_each_side(site, llama):
    daemons = {mode: [site.daemon(), site.daemon()] for mode in ("prefill", "decode")}
    sources = [daemon.address for daemon in daemons["prefill"]]
    options = {"KVXFERD_SGLANG": json.dumps({"sources": {sources[0]: sources}})}
    nodes = {}
    for mode, own in daemons.items():
        flags = f"--tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()} --node-rank"
        nodes[mode] = [
            site.server(llama, mode, f"{flags} {n}", daemon, environment=options)
            for n, daemon in enumerate(own)
        ]
    pair = Pair(llama, nodes["prefill"][0].ready(), nodes["decode"][0].ready())
    pair.check_lengths()
    sent, received = pair.start(prompt(9), source=daemons["prefill"][1])
    assert "number of prefill daemons" in received.problem()
    assert "another rank has failed" in sent.problem()
    for mode, server in (("decode", pair.decode), ("prefill", pair.prefill)):
        body, (first, second) = pair.body(prompt(100, 52)), daemons[mode]
        call = Call(server, body)
        eventually(lambda daemon=second: daemon.metric("open_transfers") > 0)
        second.kill()
        assert "failed" in call.problem()
        awaits(first)
        second.start()
        second.await_metric("ranks", 1)
        assert Call(pair.prefill if mode == "decode" else pair.decode, body).problem()
        pair.check_together([prompt(n, seed=n) for n in (5, 70, 150)])
    pair.assert_idle()
