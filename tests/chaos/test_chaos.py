"""A short chaos run, and one that shows that its checks can fail. `make chaos` is the long one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.private_network import DIRECT, DIRECT_IN_LONG_SUITES, require

TESTS = Path(__file__).parents[1]
UNSHARE = ["unshare", "--map-root-user"]


@pytest.fixture(scope="module")
def chaos():
    if missing := [
        tool for tool in ("unshare", "nsenter", "mount", "ip") if not shutil.which(tool)
    ]:
        pytest.skip(f"the chaos run needs {', '.join(missing)}: install util-linux and iproute2")
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}

    def python(*arguments):
        command = [*UNSHARE, sys.executable, *arguments]
        return subprocess.run(
            command, cwd=TESTS.parent, env=environment, capture_output=True, text=True
        )

    trial = python("-c", "from chaos import network; network.isolate(); network.Host(1)")
    if trial.returncode:
        pytest.skip(f"the chaos run needs user and network namespaces: {trial.stderr[-300:]}")
    return lambda *arguments: python("-m", "chaos", *arguments)


def test_no_fault_breaks_a_guarantee(chaos):
    run = chaos("--faults=20", "--transfers=2000")
    assert run.returncode == 0, run.stdout + run.stderr


def test_no_fault_breaks_a_guarantee_over_mooncake(chaos):
    require("mooncake", "mooncake")
    run = chaos("--mooncake", "--faults=12", "--transfers=600")
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("library", [DIRECT[name] for name in DIRECT_IN_LONG_SUITES])
def test_no_fault_breaks_a_guarantee_on_the_direct_path(chaos, library):
    require(library, library)
    run = chaos(f"--direct={library}", "--faults=12", "--transfers=600")
    assert run.returncode == 0, run.stdout + run.stderr


def test_eight_nodes_go_on_while_two_are_killed_and_replaced(chaos):
    run = chaos("--fleet=15")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "2 replace_node" in run.stdout


def test_the_checks_can_fail(chaos):
    run = chaos("--faults=40", "--transfers=40", "--only=flip_kv", "--sabotage")
    assert run.returncode == 1
    for violation in (
        "wrong bytes reported as success",
        "write after done",
        "leak: daemon a: held_blocks is 1",
        "leak: 1 left in /proc/sysvipc/msg",
        "crash: daemon d",
    ):
        assert f"VIOLATION {violation}" in run.stdout, run.stdout + run.stderr
