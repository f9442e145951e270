"""KV goes from one rank to another, exactly, over each transport."""

import random
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import SETTLE, WAIT_SECONDS, eventually, fail, succeed

WHOLE = ("r", TARGET, 0, TOKENS)


def test_each_layer_arrives_while_the_step_runs_and_none_before_its_signal(prefill, decode):
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, 0, TOKENS)]) as step:
        for layer in (2, 0, 3, 1):
            assert not into.wait_layer(layer, 0.05)
            prefill.write("r", SOURCE, layers=[layer])
            step.layer_written(layer)
            assert into.wait_layer(layer, WAIT_SECONDS)
        succeed(into, out)
    decode.assert_holds(WHOLE)


def test_the_end_of_the_step_sends_the_layers_that_gave_no_signal(prefill, decode):
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, 0, TOKENS)]) as step:
        prefill.write("r", SOURCE, layers=[3])
        step.layer_written(3)
        assert into.wait_layer(3, WAIT_SECONDS)
        assert not into.wait_layer(0, SETTLE)
        prefill.write("r", SOURCE, layers=[0, 1, 2])
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_a_prefix_hit_on_prefill_goes_before_any_step(prefill, decode):
    prefill.write("r", SOURCE, 0, 64)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0, written=64)
    into = decode.fetch("r", prefill)
    eventually(lambda: (decode.view(3, "v")[TARGET[3]] == prefill.view(3, "v")[SOURCE[3]]).all())
    prefill.compute("r", SOURCE, 64, 36)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_a_step_with_no_new_tokens_sends_a_prompt_that_was_all_cached(prefill, decode):
    into = decode.fetch("r", prefill)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, TOKENS, 0)]):
        assert not into.wait_layer(0, SETTLE)
        prefill.write("r", SOURCE)
    succeed(into, out)
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize("tokens", [0, TOKENS])
def test_a_receiver_that_needs_nothing_still_releases_the_sender(prefill, decode, tokens):
    succeed(decode.fetch("r", prefill, tokens=tokens, have=tokens))
    succeed(prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0))
    prefill.send("other", blocks=SOURCE, tokens=TOKENS, slot=0)  # the slot is free again
    decode.assert_holds()


def test_a_step_entered_before_the_send_does_not_count(prefill, decode):
    into = decode.fetch("r", prefill)
    with prefill.step([(0, 0, TOKENS)]) as step:
        out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
        for layer in range(4):
            step.layer_written(layer)
    assert not into.wait_layer(0, SETTLE)
    prefill.compute("r", SOURCE)
    succeed(into, out)
    decode.assert_holds(WHOLE)


def test_a_slot_is_reused_while_its_last_request_waits_for_a_receiver(prefill, decode):
    other_source, other_target = list(range(40, 47)), list(range(20, 27))
    first = prefill.send("a", blocks=SOURCE, tokens=TOKENS, slot=0)
    prefill.compute("a", SOURCE)
    second = prefill.send("b", blocks=other_source, tokens=TOKENS, slot=0)
    into_second = decode.fetch("b", prefill, other_target)
    succeed(decode.fetch("a", prefill), first)
    assert not into_second.wait_layer(0, SETTLE)
    prefill.compute("b", other_source)
    succeed(into_second, second)
    decode.assert_holds(("a", TARGET, 0, TOKENS), ("b", other_target, 0, TOKENS))


def test_an_id_may_be_used_again_as_soon_as_it_is_done(prefill, decode):
    into = decode.fetch("r", prefill)
    for round in range(100):
        prefill.write(round, SOURCE)
        out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, tag=round % 2 * "odd" or None)
        succeed(into)
        decode.assert_holds((round, TARGET, 0, TOKENS))
        into = decode.fetch("r", prefill)
        succeed(out)


def test_ids_are_scoped_by_model(nodes):
    senders = [nodes.prefill(model=model) for model in "ab"]
    receivers = [nodes.decode(model=model) for model in "ab"]
    into = receivers[1].fetch("r", nodes.near)
    for model, sender in zip("ab", senders, strict=True):
        sender.write(model, SOURCE)
    outs = [sender.send("r", blocks=SOURCE, tokens=TOKENS) for sender in senders]
    succeed(into, receivers[0].fetch("r", nodes.near), *outs)
    for model, receiver in zip("ab", receivers, strict=True):
        receiver.assert_holds((model, TARGET, 0, TOKENS))


def test_one_daemon_can_be_both_sides(nodes, prefill):
    decode = nodes.prefill(name="decode")
    succeed(decode.fetch("r", prefill), prefill.offer("r"))
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_request_of_many_frames(nodes, shuffled):
    options = {"blocks": 600, "shape": {"kv_heads": 8, "head_dim": 128, "layers": 2}}
    prefill, decode = nodes.prefill(**options), nodes.decode(**options)
    source, target, tokens = list(range(3, 503)), list(range(90, 590)), 500 * 16 - 5
    if shuffled:
        random.Random(1).shuffle(source)
        random.Random(2).shuffle(target)
    succeed(decode.fetch("r", prefill, target, tokens), prefill.offer("r", source, tokens))
    decode.assert_holds(("r", target, 0, tokens))


@pytest.mark.parametrize(
    "shape",
    [
        {"layers": 512, "kv_heads": 1, "head_dim": 1, "block_size": 1},  # more pieces than a frame
        {"layers": 1, "kv_heads": 4096, "head_dim": 1, "order": "HND"},  # more runs than a frame
        {"layers": 1, "kv_heads": 64, "head_dim": 512, "block_size": 64},  # a block over frames
    ],
)
def test_extreme_shapes(nodes, shape):
    prefill, decode = nodes.prefill(shape=shape, blocks=3), nodes.decode(shape=shape, blocks=3)
    tokens = 2 * prefill.shape["block_size"] + 1
    into = decode.fetch("r", prefill, [2, 0, 1], tokens, have=1)
    succeed(into, prefill.offer("r", [1, 0, 2], tokens))
    decode.assert_holds(("r", [2, 0, 1], 1, tokens))


def test_thousands_of_requests_in_one_step_each_finish_once(nodes):
    count, options = 3000, {"blocks": 3000, "shape": {"kv_heads": 1, "head_dim": 4}}
    prefill, decode = nodes.prefill(**options), nodes.decode(**options)
    target = random.Random(0).sample(range(count), count)
    intos = [decode.fetch(f"r{i}", prefill, [target[i]], 16) for i in range(count)]
    outs = [prefill.send(f"r{i}", blocks=[i], tokens=16, slot=i) for i in range(count)]
    with prefill.step([(i, 0, 16) for i in range(count)]) as step:
        prefill.write("all", range(count), 0, 16 * count)
        for layer in range(4):
            step.layer_written(layer)
    succeed(*intos, *outs)
    decode.assert_holds(("all", target, 0, 16 * count))
    for worker, transfers in ((prefill, outs), (decode, intos)):
        assert sorted(map(id, worker.finished())) == sorted(map(id, transfers))
        assert worker.finished() == []


def test_finished_reports_a_transfer_that_nobody_waited_for(prefill, decode):
    out, into = prefill.offer("r"), decode.fetch("r", prefill)
    assert eventually(decode.finished) == [into]
    assert eventually(prefill.finished) == [out]
    assert into.done()
    assert decode.finished() == []


def test_finished_has_a_transfer_as_soon_as_its_result_returns(prefill, decode):
    for _ in range(50):
        out, into = prefill.offer("r", tokens=1), decode.fetch("r", prefill, tokens=1)
        succeed(into)
        assert decode.finished() == [into]
        succeed(out)


def test_threads_share_one_connection(prefill, decode):
    errors = []

    def run(index):
        table = list(range(7 * index, 7 * index + 7))
        try:
            for round in range(15):
                request = f"{index}-{round}"
                into = decode.fetch(request, prefill, table)
                out = prefill.send(request, blocks=table, tokens=TOKENS, slot=index)
                prefill.compute(request, table, slot=index)
                succeed(into, out)
        except Exception as error:  # noqa: BLE001
            errors.append(error)

    threads = [threading.Thread(target=run, args=(index,)) for index in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []
    decode.assert_holds(*((f"{i}-14", range(7 * i, 7 * i + 7), 0, TOKENS) for i in range(6)))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_shape_table_and_chunking_equals_a_copy_token_by_token(nodes, data):
    shape = {
        "layers": data.draw(st.integers(1, 3)),
        "kv_heads": data.draw(st.integers(1, 5)),
        "head_dim": data.draw(st.sampled_from([1, 3, 64, 200])),
        "block_size": data.draw(st.sampled_from([1, 5, 16])),
        "dtype": data.draw(st.sampled_from(["int8", "bfloat16", "float32"])),
        "order": data.draw(st.sampled_from(["NHD", "HND"])),
    }
    tokens = data.draw(st.integers(1, 12 * shape["block_size"]))
    written, wanted = data.draw(st.integers(0, tokens)), data.draw(st.integers(1, tokens))
    have = data.draw(st.integers(0, wanted - 1))
    source, target = (data.draw(st.permutations(range(12))) for _ in range(2))
    prefill, decode = nodes.prefill(shape=shape, blocks=12), nodes.decode(shape=shape, blocks=12)
    with prefill.engine, decode.engine:
        into = decode.fetch("r", prefill, target, wanted, have=have)
        prefill.write("r", source, 0, written)
        out = prefill.send("r", blocks=source, tokens=tokens, slot=0, written=written)
        while written < tokens:
            new = data.draw(st.integers(1, tokens - written))
            prefill.compute("r", source, written, new)
            written += new
        succeed(into, out)
    decode.assert_holds(("r", target, have, wanted))


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("layers", {"shape": {"layers": 5}}),
        ("kv_heads", {"shape": {"kv_heads": 2}}),
        ("head_dim", {"shape": {"head_dim": 64}}),
        ("dtype", {"shape": {"dtype": "float16"}}),
        ("model", {"model": "test/another@revision"}),
    ],
)
@pytest.mark.parametrize("receiver_first", [False, True])
def test_another_model_or_layout_is_refused_on_both_sides(nodes, field, options, receiver_first):
    prefill, decode = nodes.prefill(), nodes.decode(**options)
    calls = [lambda: prefill.offer("r"), lambda: decode.fetch("r", prefill)]
    first = calls.pop(receiver_first)()
    assert not first.wait(0.03)
    fail("mismatch", first, calls.pop()(), naming=field)
    decode.assert_holds()


def test_unequal_tags_fail_and_equal_tags_pass(prefill, decode):
    fail(
        "mismatch", prefill.offer("r", tag=b"a"), decode.fetch("r", prefill, tag=b"b"), naming="tag"
    )
    decode.assert_holds()
    succeed(prefill.offer("r", tag=b"a"), decode.fetch("r", prefill, tag="a"))


def test_a_send_serves_one_receiving_engine(nodes, prefill, decode):
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    into, second = decode.fetch("r", prefill), nodes.decode(name="second")
    fail("taken", second.fetch("r", prefill))
    prefill.compute("r", SOURCE)
    succeed(into, out)
    second.assert_holds()
