"""All that the release made public is still there."""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from support.kv import SOURCE, TOKENS
from support.stores import Memcache
from support.waiting import succeed

from release.versions import PYTHONS, daemon_of, folder_of, run

# The only defaults that have changed.
NOW_AUTO = {"config.data_threads: default 2", "config.connections_per_peer: default 2"}
SAMPLES = {
    "kvxferd.Engine.send(slot=None)",
    "kvxferd.Engine.address",
    "kvxferd.Layout.attention(block_size=16)",
    "kvxferd.TransferError.reason",
    "kvxferd.gate.AttentionComputeStartGate.wait",
    "kvxferd.ops.gather_kv",
    "kvxferd.engines.transformers.Request.prefill",
    "connector option prefix_pool",
    "kvxferd flush --model",
    "config.pool.host_bytes",
    "config.transport: mooncake",
}


def test_names_arguments_flags_and_config_keys(cluster):
    def surface(version):
        script, daemon = Path(__file__).with_name("surface.py"), daemon_of(version, cluster)
        done = run(version, script, daemon.socket, folder_of("torch").parent)
        assert done.returncode == 0, done.stderr
        return set(done.stdout.splitlines())

    released, current = map(surface, PYTHONS)
    assert SAMPLES - released == set()
    assert released - current == NOW_AUTO


def test_metrics_and_the_fields_of_status(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Memcache.PATH))
    settings = {"pool": {"host_bytes": 1 << 20}, **Memcache(tmp_path).settings}

    def shown(version):
        """With ranks, a link and an open transfer, since each brings series and fields."""
        daemon = daemon_of(version, cluster, **settings)
        prefill, decode = cluster.worker(daemon), cluster.worker(daemon, name="decode")
        succeed(prefill.offer("r"), decode.fetch("r", daemon))
        prefill.send("open", blocks=SOURCE, tokens=TOKENS)
        daemon.await_metric("open_transfers", 1)
        status = run(version, "-m", "kvxferd", "status", "--json", "--socket", daemon.socket)
        return {*metrics(daemon), *fields("status", json.loads(status.stdout))}

    released, current = map(shown, PYTHONS)
    samples = {
        "gauge kvxferd_ranks",
        "kvxferd_dp_tokens dp=0",
        "kvxferd_helper_up helper=store",
        "status.transfers.rank.tp",
    }
    assert samples - released == set()
    assert released - current == set()


def metrics(daemon):
    for family in text_string_to_metric_families(daemon.get("/metrics")[1]):
        yield f"{family.type} {family.name}"
        for sample in family.samples:
            yield " ".join([sample.name, *map("=".join, sorted(sample.labels.items()))])


def fields(path, value):
    yield path
    if isinstance(value, list):
        for item in value:
            yield from fields(path, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from fields(f"{path}.{key}", item)
