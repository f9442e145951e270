"""What `cancel` and `doctor` make of the other version."""

from support.waiting import WAIT_SECONDS

from release.versions import RankProcess, daemon_of, run


def doctor(version, daemon, peer):
    config = daemon.log_path.with_suffix(".yaml")
    return run(
        version, "-m", "kvxferd", "doctor", "--config", config, "--peer", peer.address
    ).stdout


def test_cancel_asks_for_a_newer_daemon(cluster):
    socket = daemon_of("released", cluster).socket
    done = run("current", "-m", "kvxferd", "cancel", "--all", "--socket", socket)
    assert (done.returncode, done.stderr.endswith("; upgrade the daemon\n")) == (1, True)


def test_cancel_reaches_a_released_engine(cluster, cleanup):
    daemon = cluster.daemon()
    cleanup.callback((engine := RankProcess("released")).stop)
    engine.connect(daemon.socket, False, {"model": "m"})
    engine.send("r", {})
    daemon.await_metric("open_transfers", 1)
    assert run("current", "-m", "kvxferd", "cancel", "r", "--socket", daemon.socket).returncode == 0
    assert engine.outcome(WAIT_SECONDS).startswith("cancelled")


def test_either_doctor_examines_the_other_versions_daemons(cluster):
    released, current = daemon_of("released", cluster), cluster.daemon()
    text = doctor("current", released, released)
    assert "verified" in text
    assert "the daemon keeps no record of failures" in text
    assert f"{released.address} is an older daemon, so its engines were not compared" in text
    text = doctor("released", current, current)
    assert "is ready" in text
    assert "verified" in text
