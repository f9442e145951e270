"""Either version loads the objects that the other has written to a cluster store."""

import contextlib

import pytest
from support.cluster import new_cluster
from support.kv import SOURCE
from support.private_network import network_for
from support.stores import Memcache, Mooncake
from support.waiting import WAIT_SECONDS, eventually

from release.versions import PYTHONS, RankProcess, daemon_of, with_mooncake


@pytest.fixture(params=["memcache", "mooncake"])
def store(request, tmp_path, monkeypatch):
    with network_for(request.param), contextlib.ExitStack() as stack:
        if request.param == "memcache":
            monkeypatch.setenv("PYTHONPATH", str(Memcache.PATH))
            yield Memcache(tmp_path)
        else:
            stack.enter_context(with_mooncake(tmp_path))
            yield Mooncake(stack, tmp_path)


def test_each_version_loads_what_the_other_stored_under_a_model_given_by_hand(store):
    settings = {"pool": {"host_bytes": 8 << 20}, **store.settings}
    settings["store"] |= {"timeout_seconds": WAIT_SECONDS, "staging_bytes": "4MiB"}
    with new_cluster() as cluster, contextlib.ExitStack() as stack:
        daemons = [daemon_of(version, cluster, **settings) for version in PYTHONS]
        ranks = [RankProcess(version) for version in PYTHONS]
        for rank in ranks:
            stack.callback(rank.stop)

        # An object's name and its records follow from the layout, so there are two.
        for other_planes in (False, True):
            for rank, daemon in zip(ranks, daemons, strict=True):
                rank.connect(daemon.socket, False, {"model": "/models/a"}, other_planes)
            pass_through_the_store("old", *ranks)
            pass_through_the_store("new", *reversed(ranks))
            for rank in ranks:
                rank.close()


def pass_through_the_store(request, writer, reader):
    writer.save(request)
    assert writer.outcome(WAIT_SECONDS) == "ok"
    eventually(lambda: reader.hits(request) == len(SOURCE))
    reader.reset()
    reader.load(request)
    assert reader.outcome(WAIT_SECONDS) == "ok"
    reader.check(request, True)
