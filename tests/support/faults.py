"""For tests that break something while a transfer is open."""

from support.credentials import logged
from support.kv import SOURCE, TOKENS
from support.waiting import WAIT_SECONDS


def start_halfway(prefill, decode, source=None):
    into = decode.fetch("open", source or prefill)
    out = prefill.send("open", blocks=SOURCE, tokens=TOKENS, slot=0)
    step = prefill.step([(0, 0, TOKENS)]).__enter__()
    step.layer_written(0)
    assert into.wait_layer(0, WAIT_SECONDS)
    return out, into, step


def own_queue_keys(daemon):
    keys = (line["queue_key"] for line in logged(daemon, "rank attached"))
    return [int(key, 16) for key in keys]
