"""What is special to TCP."""

import pytest
from support.kv import SOURCE, TARGET, TOKENS
from support.waiting import succeed

WHOLE = ("r", TARGET, 0, TOKENS)


@pytest.mark.parametrize("unchecked", [{"near"}, {"far"}, {"near", "far"}])
def test_checksums_are_off_only_if_both_sides_say_so(cluster, proxy_to, unchecked):
    near, far = (
        cluster.daemon(transport="tcp", checksums=n not in unchecked) for n in ("near", "far")
    )
    prefill, decode, proxy = cluster.worker(near), cluster.worker(far), proxy_to(near)
    proxy.flip(5000)
    succeed(prefill.offer("r"), decode.fetch("r", proxy))
    assert far.metric("link_resumptions_total") == (len(unchecked) < 2)


def test_nothing_outside_the_requested_tokens_goes_on_the_wire(cluster, proxy_to):
    near, _, prefill, decode = cluster.pair({"shape": {"order": "HND"}}, transport="tcp")
    proxy = proxy_to(near)
    prefill.write("r", SOURCE, 37, TOKENS)
    succeed(prefill.send("r", blocks=SOURCE, tokens=TOKENS), decode.fetch("r", proxy, have=37))
    assert len(proxy.data_connection_bytes) > 63 * 2048
    assert b"\xa5" * 8 not in proxy.data_connection_bytes
