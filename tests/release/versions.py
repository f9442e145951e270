"""Runs daemons, ranks and commands of either version."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
RELEASE = Path(os.environ.get("KVXFERD_RELEASE_ENV", TESTS.parent / ".venv-release"))
PYTHONS = {"released": str(RELEASE / "bin/python"), "current": sys.executable}


def daemon_of(version, cluster, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", PYTHONS[version])
        return cluster.daemon(**settings)


def folder_of(package):
    """In today's environment."""
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])


@contextlib.contextmanager
def with_mooncake(folder):
    """Lends today's Mooncake to the release's daemons that start meanwhile."""
    (folder / "lent").mkdir()
    (folder / "lent/mooncake").symlink_to(folder_of("mooncake"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder / "lent"))
        yield


def run(version, *arguments):
    """Outside the checkout, whose package would hide the release's."""
    command = [PYTHONS[version], *map(str, arguments)]
    return subprocess.run(command, cwd="/", capture_output=True, text=True)


class RankProcess:
    """Its methods are those of release.rank.Rank."""

    def __init__(self, version):
        self._process = subprocess.Popen(
            [PYTHONS[version], "-m", "release.rank"],
            cwd=TESTS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        package = Path(self._answer())
        assert (package.parents[1] == TESTS.parent) == (version == "current"), package

    def __getattr__(self, method):
        def call(*arguments):
            print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
            return self._answer()

        return call

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, "the rank has failed; its traceback is on stderr"
        return json.loads(line)

    def stop(self):
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
