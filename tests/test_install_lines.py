"""kvxferd is not on PyPI, so an install line names the package that is missing."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def texts():
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("this needs a git clone")
    files = [name for name in listed.stdout.split("\0") if (ROOT / name).is_file()]
    return {name: (ROOT / name).read_text(errors="replace") for name in files}


def test_nothing_installs_kvxferd_by_its_name_alone(texts):
    """With a URL, as in `kvxferd @ git+https://...`, pip asks no index for it."""
    with_extra = r"\bkvxferd\[[\w,-]+\](?! ?@)"
    alone = r"\b(?:pip3?|pipx|uv tool) install(?: -\S+)* ['\"]?kvxferd(?![\w./\[-]| ?@)"
    found = {name: re.findall(f"{with_extra}|{alone}", text) for name, text in texts.items()}
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_install_lines_have_the_bounds_of_the_extras(texts):
    tomllib = pytest.importorskip("tomllib")  # new in Python 3.11
    extras = tomllib.loads(texts["pyproject.toml"])["project"]["optional-dependencies"]
    del extras["peers"]  # the benchmarks' exact versions
    bounds = {Requirement(line).name: line for lines in extras.values() for line in lines}
    found = {
        (name, package[0], word)
        for name, text in texts.items()
        if name.startswith(("kvxferd/", "configs/", "deploy/", "docs/", "README"))
        for words in re.findall(r"pip install((?: +(?:'[^'\n]+'|[\w.=-]+))+)", text)
        for word in shlex.split(words)
        if (package := re.match(r"[\w-]+", word)) and package[0] in bounds
    }
    assert {package for _, package, _ in found} == set(bounds)
    assert [(name, word) for name, package, word in found if word != bounds[package]] == []
