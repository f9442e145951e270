"""A sample of the simulator's seeds, and proof that it replays them and finds faults."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def simulate(*arguments, hash_seed=0):
    """In a process of its own, since it replaces the native module, the clock and the sockets."""
    return subprocess.run(
        [sys.executable, "-m", "simulator", "--failures", "1", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
    )


def digests(*arguments, **options):
    run = simulate("--digests", *arguments, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return dict(re.findall(r"^seed (\d+): (\w+)$", run.stdout, re.MULTILINE))


@pytest.fixture(scope="module")
def sample():
    return digests("--seeds", 600, "--jobs", 1)


def test_a_sample_of_seeds_is_clean(sample):
    assert len(set(sample.values())) == 600


def test_a_seed_replays_alike_whatever_ran_before_it(sample):
    again = digests("--first", 450, "--seeds", 150, "--jobs", 2, hash_seed=1)
    assert len(again) == 150
    assert again.items() <= sample.items()


_RARE = {
    "a send's stall timeout passes while its link is broken": 18171,
    "a save of more layers rewrites a block between its lookup and its load": 22863,
    "a rank withdraws a send after the daemon has forgotten its receiver": 36894,
    "a sender's timeout passes while its engine is not attached": 63385,
    "a link is given up just as a connection is made": 69750,
    "a daemon pauses for longer than it keeps an outcome": 84729,
    "a rank uses an id again on a new link, while the old link seems alive": 206756,
}


@pytest.mark.parametrize("seed", _RARE.values(), ids=_RARE)
def test_a_seed_with_a_rare_event_is_clean(seed):
    assert str(seed) in digests("--first", seed, "--seeds", 1)


@pytest.mark.parametrize(
    ("mutation", "symptoms"),
    [
        ("attempt-check", "bytes of two attempts|repeats bytes"),
        ("coverage-count", "wrong bytes"),
        ("mover-wait", "wrong bytes|a write outside"),
        ("mover-fence", "a write outside|wrong bytes"),
        ("whole-entry", "loaded wrong bytes"),
        ("load-order", "wrong bytes"),
        ("short-patience", "failed without a cause: stalled"),
    ],
)
@pytest.mark.long
def test_it_fails_without_a_check_and_names_the_seed(mutation, symptoms):
    first = 1100 if mutation == "short-patience" else 0  # few seeds show that one
    run = simulate("--mutation", mutation, "--first", first, "--seeds", 2000, "--jobs", 1)
    found = re.search(rf"^seed (\d+) failed: .*({symptoms}).*$", run.stdout, re.MULTILINE)
    assert run.returncode == 1
    assert found, run.stdout + run.stderr
    assert found[0] in simulate("--mutation", mutation, "--first", found[1], "--seeds", 1).stdout


def test_it_goes_on_past_failures_and_lists_them():
    run = simulate("--mutation", "load-order", "--seeds", 100, "--failures", 0)
    seeds = re.findall(r"^seed (\d+) failed", run.stdout, re.MULTILINE)
    assert len(seeds) > 1
    assert f"100 seeds, {len(seeds)} failed" in run.stdout


def test_it_reports_a_seed_that_hangs_and_goes_on():
    run = simulate(
        "--mutation", "endless-loop", "--seeds", 2, "--hang-seconds", 0.3, "--failures", 0
    )
    assert run.returncode == 1
    assert re.findall(r"seed (\d+) failed: it hung", run.stdout) in (["0", "1"], ["1", "0"])
