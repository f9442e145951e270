"""All that the release made public is still there."""

from pathlib import Path

from release.versions import PYTHONS, daemon_of, run


def test_names_arguments_flags_and_config_keys():
    def surface(version):
        done = run(version, Path(__file__).with_name("surface.py"))
        assert done.returncode == 0, done.stderr
        return set(done.stdout.splitlines())

    released, current = map(surface, PYTHONS)
    samples = {"kvxferd.Engine.send(slot=None)", "kvxferd flush --model", "config.pool.host_bytes"}
    assert samples < released
    assert released - current == set()


def test_metrics(cluster):
    def series(version):
        daemon = daemon_of(version, cluster, pool={"host_bytes": 1 << 20})
        return {(sample.name, *sorted(sample.labels)) for sample in daemon.samples()}

    released, current = map(series, PYTHONS)
    assert ("kvxferd_ranks",) in released
    assert released - current == set()
