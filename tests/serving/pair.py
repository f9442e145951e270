"""A stepped prefill and decode engine, and a plain one that gives the right tokens."""

import itertools

from serving.processes import connector
from serving.stepped import NEW, Stepped, save_model

_ids = itertools.count()


class Pair:
    decode_options = (("sender_timeout_seconds", 300),)  # prefill steps only when a test says so

    def __init__(self, cluster, keep, kind, policy="recompute", prefill=(), decode=(), wrap=dict):
        """`wrap` makes each engine's `kv_transfer_config` from that of the connector alone."""
        if not cluster.daemons:
            cluster.daemon(transport="tcp", pool={"host_bytes": "16MiB"})
            cluster.daemon(transport="tcp")
        self.near, self.far = cluster.daemons[:2]
        self.engine_id = f"kvxferd1@{self.near.address}"
        self.model = save_model(cluster.folder, kind)
        producer = connector("kv_both", self.near)
        self.prefill = keep(Stepped(self.model, wrap(producer), **dict(prefill)))
        consumer = connector("kv_both", self.far, policy, **dict(self.decode_options))
        self.decode = keep(Stepped(self.model, wrap(consumer), **dict(decode)))
        self.plain = keep(Stepped(self.model, None, enable_prefix_caching=False))

    def expected(self, prompt, new=NEW):
        self.plain.add("plain", prompt, new)
        return self.plain.finish("plain")[0]

    def ask_prefill(self, prompt, id=None, **options):
        id = id or f"r{next(_ids)}"
        self.prefill.add(
            id,
            prompt,
            params={"do_remote_decode": True, "transfer_id": id},
            **{"new": 1, **options},
        )
        return id

    def ask_decode(self, id, prompt, **options):
        params = {"do_remote_prefill": True, "transfer_id": id, "remote_engine_id": self.engine_id}
        self.decode.add(id, prompt, params=params, **options)
        self.decode.step()

    def ask_both(self, prompt, id=None, **options):
        self.ask_decode(id := self.ask_prefill(prompt, id, **options), prompt, **options)
        return id

    def check(self, id, prompt):
        """The right tokens, and decode has computed only the prompt's last."""
        self.prefill.finish(id)
        assert self.decode.finish(id)[:2] == (self.expected(prompt), len(prompt) - 1)

    def drained(self):
        self.decode.step()
        assert (self.prefill.drain(), self.decode.drain()) == (0, 0)
        for daemon in (self.near, self.far):
            daemon.await_metric("held_blocks", 0)
