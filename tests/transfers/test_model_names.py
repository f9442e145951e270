"""Which engines and prompts pair, by a model's two names and a prompt's inputs."""

import msgspec
import pytest
from support.cluster import new_cluster
from support.kv import FULL, SOURCE, TARGET, TOKENS, keys
from support.waiting import fail, succeed

import kvxferd
from kvxferd._client.prefix import key_salt, packed_keys
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.protocol import client as messages
from kvxferd._core.protocol.framing import pack_rank_desc

WHOLE = ("r", TARGET, 0, TOKENS)


@pytest.fixture(scope="module")
def daemons():
    with new_cluster() as cluster:
        cluster.daemon(pool={"host_bytes": 8 << 20})
        cluster.daemon()
        yield cluster


@pytest.fixture
def pair(daemons, request):
    """Each side is "model", or "model, former model". Every test has names of its own."""

    def rank(daemon, names, **options):
        model, *former = (f"{name} {request.node.name}" for name in names.split(", "))
        return daemons.worker(daemon, model=model, former_model=next(iter(former), None), **options)

    def make(sender, receiver, sender_options=(), receiver_options=()):
        near, far = daemons.daemons
        return rank(near, sender, **dict(sender_options)), rank(
            far, receiver, **dict(receiver_options)
        )

    yield make
    daemons.close_workers()


@pytest.mark.parametrize("receiver_first", [False, True])
@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        ("weights, /a", "weights, /b"),
        ("weights, /a", "/a"),
        ("/a", "weights, /a"),
        ("weights, /a", "weights"),
    ],
)
def test_engines_pair_by_the_best_name_that_both_have(pair, sender, receiver, receiver_first):
    prefill, decode = pair(sender, receiver)
    calls = [lambda: prefill.offer("r"), lambda: decode.fetch("r", prefill)]
    succeed(*[call() for call in (reversed(calls) if receiver_first else calls)])
    decode.assert_holds(WHOLE)


@pytest.mark.parametrize(
    ("sender", "receiver"), [("old, /a", "new, /a"), ("old, /a", "new, /b"), ("old, /a", "/b")]
)
def test_other_kv_is_refused_also_under_one_former_name(pair, sender, receiver):
    prefill, decode = pair(sender, receiver)
    fail("mismatch", prefill.offer("r"), decode.fetch("r", prefill), naming="model differs")
    decode.assert_holds()


def test_a_mismatch_leads_with_the_settings_that_differ(pair):
    same = {"--block-size": "16"}
    prefill, decode = pair(
        "short, /a",
        "long, /a",
        {"settings": same | {"--max-model-len": "256", "--only-here": "1"}},
        {"settings": same | {"--max-model-len": "1024"}},
    )
    out, into = prefill.offer("r"), decode.fetch("r", prefill)
    out.wait(20)
    with pytest.raises(kvxferd.TransferError) as caught:
        into.result(20)
    expected = "--max-model-len is 256 on the sender and 1024 on the receiver. So model differs"
    assert caught.value.detail.startswith(expected)


def test_settings_alone_refuse_nothing(pair):
    prefill, decode = pair("m", "m", {"settings": {"--tp": "8"}}, {"settings": {"--tp": "1"}})
    succeed(prefill.offer("r"), decode.fetch("r", prefill))


def test_an_input_that_both_sides_name_must_be_equal(pair):
    prefill, decode = pair("m", "m")
    sent = {"adapter": b"1", "media": b"cat"}
    for request, wanted in enumerate([sent | {"media": b"dog"}, sent | {"media": b""}]):
        out = prefill.offer(str(request), inputs=sent)
        into = decode.fetch(str(request), prefill, inputs=wanted)
        fail("mismatch", out, into, naming="media differs")
    decode.assert_holds()
    for wanted in (sent, None, {"media": b"cat", "newer": b"2"}):
        succeed(prefill.offer("r", inputs=sent), decode.fetch("r", prefill, inputs=wanted))
    decode.assert_holds(WHOLE)


def test_the_pool_goes_by_the_new_name(daemons):
    def rank(model, former, name):
        return daemons.worker(daemons.daemons[0], model=model, former_model=former, name=name)

    succeed(rank("old weights", "/a", "first").keep("r", SOURCE))
    assert rank("new weights", "/a", "updated").hits("r") == 0
    moved = rank("old weights", "/b", "moved")
    assert moved.hits("r") == len(SOURCE)
    succeed(moved.recall("r"))
    moved.assert_holds(("r", TARGET, 0, FULL))
    daemons.close_workers()


def test_keys_differ_by_the_new_name_and_are_as_released_without_one():
    """An older daemon keeps both engines' blocks under "/a"."""

    def digest(renamed):
        hello = messages.Attach((3,), "/a", "default", None, "client", None, renamed)
        return packed_keys(keys("r", 1), key_salt(hello)).hex()

    assert digest(None) == "9635b17e36d336fd823b0975f2ee42f4"
    assert len({digest(None), digest("old weights"), digest("new weights")}) == 3


def test_an_older_daemon_reads_the_former_name_as_the_model():
    layout = kvxferd.Layout.attention(layers=1, kv_heads=1, head_dim=1)
    rank_desc = RankDescriptor("/a", "default", kvxferd.Rank(), layout, 0, 1, "weights")
    assert (rank_desc.model, rank_desc.former_model) == ("weights", "/a")
    assert msgspec.json.decode(pack_rank_desc(rank_desc))["model"] == "/a"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"former_model": ""}, "former_model"),
        ({"settings": ["a"]}, "settings must be a dict"),
        ({"settings": {str(n): "" for n in range(65)}}, "at most 64"),
        ({"settings": {"--dtype": 16}}, "a setting has"),
        ({"settings": {"--dtype": "a\nb"}}, "printable"),
        ({"announces": "yes"}, "announces"),
        ({"wait_seconds": -1}, "wait_seconds"),
    ],
)
def test_a_wrong_argument_to_connect_is_named(options, named):
    with pytest.raises(ValueError, match=named):
        kvxferd.connect("/nowhere.sock", model="m", **options)


@pytest.mark.parametrize(
    ("inputs", "named"),
    [
        (b"hash", "inputs must be"),
        ({str(n): b"" for n in range(9)}, "at most 8"),
        ({"a\nb": b""}, "an input's name"),
        ({"media": bytes(257)}, "the input 'media'"),
    ],
)
def test_wrong_inputs_are_named(pair, inputs, named):
    prefill, decode = pair("m", "m")
    with pytest.raises(ValueError, match=named):
        prefill.offer("r", inputs=inputs)
    with pytest.raises(ValueError, match=named):
        decode.fetch("r", prefill, inputs=inputs)
