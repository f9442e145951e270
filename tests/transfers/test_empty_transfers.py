"""A send or receive of no tokens is no request's outcome."""

from support.fixtures import fixed
from support.waiting import fail, succeed

transport = fixed("tcp")


def test_they_count_only_when_something_goes_wrong(nodes, prefill, decode):
    counted = [daemon.growth("transfers_total") for daemon in (nodes.near, nodes.far)]
    empty = {"blocks": [], "tokens": 0}
    succeed(prefill.send("a", **empty), decode.receive("a", source=prefill.address, **empty))
    (out := prefill.send("b", **empty)).cancel()
    fail("cancelled", out)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    for daemon in (nodes.near, nodes.far):
        daemon.await_metric("open_transfers", 0)
    assert [growth() for growth in counted] == [1, 1]
    fail("timeout", prefill.send("c", timeout=0.05, **empty))
    nodes.near.await_metric("open_transfers", 0)
    assert counted[0]() == 2
