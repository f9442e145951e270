"""One daemon holds 256 links."""

from support.private_network import private_network
from support.waiting import succeed

PEERS = 256


def test_each_of_256_links_carries_its_request_without_a_thread_of_its_own(cluster):
    with private_network():
        near = cluster.daemon(transport="tcp", listen="0.0.0.0:0", allow_unauthenticated_peers=True)
        far = cluster.daemon(transport="tcp")
        prefill, decode = (cluster.worker(daemon, blocks=PEERS) for daemon in (near, far))
        port = near.address.rpartition(":")[2]
        succeed(prefill.offer("warm", [0], 16), decode.fetch("warm", f"127.0.0.1:{port}", [0], 16))
        threads = lambda: [len(list(d.proc("task").iterdir())) for d in (near, far)]  # noqa: E731
        before = threads()
        transfers = []
        for peer in range(PEERS):
            source = f"127.0.{peer // 128}.{1 + peer % 128}:{port}"
            transfers += (
                decode.fetch(f"r{peer}", source, [peer], 16),
                prefill.offer(f"r{peer}", [peer], 16),
            )
        succeed(*transfers)
        decode.assert_holds(*((f"r{peer}", [peer], 0, 16) for peer in range(PEERS)))
        assert near.metric("peers") == far.metric("peers") == PEERS
        assert threads() == before
