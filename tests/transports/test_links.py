"""A transport is chosen, counted and ended as its abilities say."""

import pytest
from support.cluster import MAPPED
from support.credentials import guarded, logged, new_files
from support.devices import Cpu
from support.faults import start_halfway
from support.kv import SOURCE, TARGET, TOKENS
from support.private_network import DIRECT
from support.waiting import eventually, fail, succeed

from kvxferd._cli.launch import ChildError

WHOLE = ("r", TARGET, 0, TOKENS)


@pytest.mark.parametrize("staged", [(), ("near",), ("far",), ("near", "far")], ids=str)
def test_it_carries_and_counts_the_kv_of_mapped_and_staged_caches(nodes, transport, staged):
    prefill = nodes.prefill(device=Cpu() if "near" in staged else MAPPED)
    decode = nodes.decode(device=Cpu() if "far" in staged else MAPPED)
    ends = (nodes.near, "send"), (nodes.far, "receive")
    transport = "direct" if transport in DIRECT else transport
    counted = "tcp" if transport == "direct" and len(staged) < 2 else transport
    moved = [d.growth("bytes_total", direction=way, transport=counted) for d, way in ends]
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(WHOLE)
    assert [growth() for growth in moved] == [TOKENS * 2048] * 2
    assert [d.metric("peers", direction=way, transport=transport) for d, way in ends] == [1, 1]


def test_a_daemon_that_names_it_takes_no_other(cluster, nodes, prefill, transport):
    transport = "tcp" if transport in DIRECT else transport  # which the direct path runs beside
    other = "shm" if transport == "tcp" else "tcp"
    stranger = cluster.worker(cluster.daemon(transport=other), model=nodes.model)
    naming = f"transport is {other if transport == 'tcp' else transport}"
    fail("mismatch", stranger.fetch("a", prefill), prefill.offer("a"), naming=naming)
    fail("mismatch", prefill.fetch("b", stranger), stranger.offer("b"), naming=naming)


def test_a_transfer_outlives_a_break_in_the_network(nodes, prefill, decode, proxy_to, abilities):
    proxy, resumed = proxy_to(nodes.near), nodes.far.growth("link_resumptions_total")
    prefill.write("open", SOURCE)
    out, into, step = start_halfway(prefill, decode, proxy)
    proxy.cut()
    step.__exit__(None, None, None)
    succeed(into, out)
    decode.assert_holds(("open", TARGET, 0, TOKENS))
    assert bool(resumed()) != abilities.same_host_only


def test_with_tls_no_kv_crosses_a_network_in_the_clear(cluster, transport, abilities):
    files = new_files("tls")
    if not (abilities.encrypts or abilities.same_host_only):
        with pytest.raises(ChildError, match="does not encrypt"):
            guarded(cluster, files, transport=transport)
        return
    near, far = (guarded(cluster, files, transport=transport) for _ in range(2))
    succeed(cluster.worker(near).offer("r"), (decode := cluster.worker(far)).fetch("r", near))
    decode.assert_holds(WHOLE)
    assert logged(far, "connected to a source")[0]["transport"] == transport


@pytest.mark.parametrize("victim", ["near", "far"])
def test_the_death_of_a_peer_ends_the_link_and_frees_its_memory(cluster, transport, victim):
    near, far, prefill, decode = cluster.pair(transport=transport)
    out, into, _ = start_halfway(prefill, decode)
    dead, survivor, transfer = (near, far, into) if victim == "near" else (far, near, out)
    dead.kill()
    fail("peer_lost", transfer)
    survivor.await_metric("peers", 0)
    own = 0 if survivor.is_direct else 1
    eventually(lambda: survivor.proc("maps").read_text().count("kvxferd-pool") == own)
