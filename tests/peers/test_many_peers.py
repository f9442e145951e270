"""One daemon holds 256 links."""

import pytest
from support.private_network import OVER_TCP, private_network, require
from support.waiting import succeed

PEERS = 256


def threads(*daemons):
    return [len(list(daemon.proc("task").iterdir())) for daemon in daemons]


@pytest.mark.parametrize("kind", ["tcp", "mooncake"])
def test_each_of_256_links_carries_its_request_without_a_thread_of_its_own(cluster, kind):
    anywhere = {"listen": "0.0.0.0:0", "allow_unauthenticated_peers": True}
    if kind == "mooncake":
        require("mooncake", "mooncake")
        anywhere["mooncake"] = {**OVER_TCP, "host": "127.0.0.1"}
    with private_network():
        near = cluster.daemon(transport=kind, **anywhere)
        far = cluster.daemon(transport=kind)
        prefill, decode = (cluster.worker(daemon, blocks=PEERS) for daemon in (near, far))
        port = near.address.rpartition(":")[2]
        succeed(prefill.offer("warm", [0], 16), decode.fetch("warm", f"127.0.0.1:{port}", [0], 16))
        before = threads(near, far)
        transfers = []
        for peer in range(PEERS):
            source = f"127.0.{peer // 128}.{1 + peer % 128}:{port}"
            transfers += (
                decode.fetch(f"r{peer}", source, [peer], 16),
                prefill.offer(f"r{peer}", [peer], 16),
            )
        succeed(*transfers)
        decode.assert_holds(*((f"r{peer}", [peer], 0, 16) for peer in range(PEERS)))
        assert [d.metric("peers", transport=kind) for d in (near, far)] == [PEERS, PEERS]
        assert threads(near, far) == before
