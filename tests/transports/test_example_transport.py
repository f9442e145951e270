"""How the offers of a transport without fields of its own cross in the greeting."""

import pytest
from support.credentials import logged
from support.waiting import fail, settles, succeed

pytestmark = pytest.mark.parametrize("transport", ["example"], indirect=True)


def test_daemons_whose_offers_do_not_fit_say_why(cluster, nodes, prefill, monkeypatch):
    monkeypatch.setenv("EXAMPLE_ZONE", "b")
    decode = cluster.worker(cluster.daemon(transport="example"), model=nodes.model)
    transfers = decode.fetch("r", prefill), prefill.offer("r")
    fail("mismatch", *transfers, naming="the source is not in zone b")


def test_auto_takes_it_from_a_source_that_names_it(cluster, nodes, prefill):
    decode = cluster.worker(far := cluster.daemon(), model=nodes.model)
    succeed(decode.fetch("r", prefill), prefill.offer("r"))
    (line,) = logged(far, "connected to a source")
    assert (line["transport"], line["because"]) == ("example", "both daemons have it")


@pytest.mark.parametrize(("stream", "offset"), [("to_source", 109), ("from_source", 224)])
def test_a_damaged_offer_is_never_read(nodes, prefill, decode, proxy_to, stream, offset):
    (proxy := proxy_to(nodes.near)).flip(offset, stream)
    succeed(decode.fetch("r", proxy), prefill.offer("r"))
    settles(lambda: proxy.connections, 1 + 4)
