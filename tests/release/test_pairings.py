"""Each of the two engines and two daemons of a transfer may be of either version."""

import contextlib
import itertools
import json
import secrets

import pytest
from support.cluster import new_cluster
from support.credentials import Volume, new_files
from support.kv import SOURCE, TARGET, TOKENS
from support.private_network import network_for
from support.waiting import WAIT_SECONDS, succeed

from release.versions import PYTHONS, RankProcess, daemon_of, run, with_mooncake

VERSIONS = list(PYTHONS)
POOL = {"pool": {"host_bytes": 8 << 20}}


@pytest.fixture(scope="module", params=["tcp", "shm", "secret", "tls", "mooncake"])
def daemons(request):
    """By side and version."""
    with network_for(request.param), new_cluster() as cluster, contextlib.ExitStack() as stack:
        settings = {"transport": request.param}
        if request.param in ("secret", "tls"):
            auth = Volume(cluster.folder, new_files(request.param)).auth
            settings = {"transport": "tcp", "auth": auth}
        if request.param == "mooncake":
            stack.enter_context(with_mooncake(cluster.folder))
        sides = itertools.product(["prefill", "decode"], VERSIONS)
        yield {side: daemon_of(side[1], cluster, **settings) for side in sides}


@pytest.fixture
def rank(cleanup):
    def start(version):
        cleanup.callback((process := RankProcess(version)).stop)
        return process

    return start


def names(version, former, model="weights"):
    """A current engine uses all that the release lacks."""
    if version == "released":
        return {"model": former}
    new = {"settings": {"--dtype": "half"}, "announces": True}
    return {"model": f"{model} {former}", "former_model": former, **new}


@pytest.mark.parametrize(("sender", "receiver"), list(itertools.product(VERSIONS, repeat=2)))
def test_kv_moves_between_any_versions(daemons, rank, sender, receiver):
    prefill, decode = rank(sender), rank(receiver)
    for near, far, staged in itertools.product(VERSIONS, VERSIONS, [False, True]):
        model, sent, asked = secrets.token_hex(4), {"tag": "t"}, {"tag": "t"}
        if sender == "current":
            sent["inputs"] = {"media": "m"}
        if receiver == "current":
            asked |= {"inputs": {"media": "m"}, "sender_timeout": WAIT_SECONDS}
        source = prefill.connect(daemons["prefill", near].socket, staged, names(sender, model))
        decode.connect(daemons["decode", far].socket, staged, names(receiver, model))
        prefill.send("r", sent)
        if sender == "current" and near == "released":
            prefill.withdraw()  # which that daemon cannot judge, so it must do nothing
        decode.receive("r", source, asked)
        prefill.compute("r")
        outcomes = prefill.outcome(WAIT_SECONDS), decode.outcome(WAIT_SECONDS)
        assert outcomes == ("ok", "ok"), (near, far, staged)
        decode.check("r", False)
        prefill.close()
        decode.close()


@pytest.mark.parametrize("old", ["prefill", "decode"])
def test_a_released_daemon_gets_and_gives_plain_frames(cluster, old):
    ours = cluster.daemon(transport="tcp", compression="always")
    theirs = daemon_of("released", cluster, transport="tcp")
    daemons = (theirs, ours) if old == "prefill" else (ours, theirs)
    prefill, decode = (cluster.worker(daemon, compressible=True) for daemon in daemons)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(("r", TARGET, 0, TOKENS))
    assert ours.metric("wire_bytes_total") > ours.metric("bytes_total") > 0


def test_a_released_daemons_pool_gives_no_hit_on_other_weights(cluster, rank):
    daemon, engine = daemon_of("released", cluster, **POOL), rank("current")
    hits = []
    for weights in ("first", "second", "first"):
        engine.connect(daemon.socket, False, names("current", "/models/a", weights))
        hits.append(engine.hits("r"))
        engine.save("r")
        assert engine.outcome(WAIT_SECONDS) == "ok"
        engine.close()
    assert hits == [0, 0, len(SOURCE)]


@pytest.mark.parametrize(("command", "daemon"), [VERSIONS, VERSIONS[::-1]])
def test_operators_commands_work_with_the_other_daemon(cluster, rank, command, daemon):
    socket, engine = daemon_of(daemon, cluster, **POOL).socket, rank("current")
    engine.connect(socket, False, {"model": "m"})
    engine.save("r")
    assert engine.outcome(WAIT_SECONDS) == "ok"

    def kvxferd(*arguments):
        done = run(command, "-m", "kvxferd", *arguments, "--socket", socket)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert [attached["model"] for attached in json.loads(kvxferd("status", "--json"))["ranks"]] == [
        "m"
    ]
    assert "'m'" in kvxferd("status")
    kvxferd("trace", "--seconds", "0.1", "--out", cluster.folder / "trace")
    kvxferd("flush", "--model", "m")
    assert engine.hits("r") == 0
    engine.close()


@pytest.mark.parametrize("daemons", ["tcp"], indirect=True)
@pytest.mark.parametrize("sharded", ["prefill", "decode"])
def test_a_released_daemon_takes_no_part_in_token_sharding_and_the_error_says_so(
    daemons, rank, sharded
):
    ranks, model = {"prefill": rank("current"), "decode": rank("current")}, secrets.token_hex(4)
    assert "upgrade" in ranks[sharded].connect_one_of(daemons[sharded, "released"].socket, "m", 2)
    addresses = {}
    for side, process in ranks.items():
        version, size = ("current", 2) if side == sharded else ("released", 1)
        addresses[side] = process.connect_one_of(daemons[side, version].socket, model, size)
    ranks["prefill"].send("r", {})
    ranks["decode"].receive("r", addresses["prefill"], {})
    for process in ranks.values():
        assert process.outcome(WAIT_SECONDS) == "mismatch"
        assert "upgrade" in process.detail()


@pytest.mark.parametrize("daemons", ["tcp"], indirect=True)
@pytest.mark.parametrize("old", ["prefill", "decode"])
def test_a_released_daemon_carries_no_payload_and_the_error_says_so(daemons, rank, old):
    ranks, model = {"prefill": rank("current"), "decode": rank("current")}, secrets.token_hex(4)
    addresses = {}
    for side, process in ranks.items():
        daemon = daemons[side, "released" if side == old else "current"]
        addresses[side] = process.connect(daemon.socket, False, {"model": model})
    ranks["prefill"].send("r", {})
    ranks["decode"].receive("r", addresses["prefill"], {"wants_payload": True})
    ranks["prefill"].set_payload("first token")
    for process in ranks.values():
        assert process.outcome(WAIT_SECONDS) == "mismatch"
        assert "upgrade" in process.detail()
