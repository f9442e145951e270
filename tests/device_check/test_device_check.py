"""`make device-check`: which tests it takes, and what it reports when they go wrong."""

import ast
import os
import re
import sys
from importlib.metadata import packages_distributions, requires

import pytest
import torch
from support.devices import HARDWARE

from device_check import facts, report, selection, wheels
from device_check.parts import Part, Runner

TESTS = wheels.ROOT / "tests"
SAMPLE = """
import ctypes, os, pytest

@pytest.fixture(params=["cpu", "cuda", "npu"])
def device(request):
    return request.param

def test_without_a_device(): assert False
def test_fails(device): assert 1 + 1 == 3
def test_crashes(device): ctypes.string_at(0)
def test_hangs_with_the_gil(device): ctypes.PyDLL(None).sleep(600)
def test_lacks_a_lever(device): pytest.skip("hardware: no such lever")
def test_lacks_a_file(device): pytest.skip("no such file")
@pytest.mark.parametrize("transport", ["mooncake"])
def test_needs_mooncake(device, transport): assert False
def test_passes(device): pass
"""


@pytest.fixture
def runner(tmp_path):
    environment = {"PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Runner(tmp_path, os.environ | environment, 100)


def test_it_goes_on_past_a_failure_a_crash_and_a_hang_and_reports_each(runner, tmp_path):
    (file := tmp_path / "test_sample.py").write_text(SAMPLE)
    part = runner.tests(file, "cuda", 100, seconds_per_test=2)
    assert {test.split("::")[1]: entry.state for test, entry in part.tests.items()} == {
        "test_fails[cuda]": "failed",
        "test_crashes[cuda]": "failed",
        "test_hangs_with_the_gil[cuda]": "failed",
        "test_lacks_a_lever[cuda]": "skipped",
        "test_lacks_a_file[cuda]": "failed",
        "test_passes[cuda]": "passed",
    }
    text = report.render([part], report.verdict([part], "cuda", 1))
    assert "FAILED on cuda. Tests: 1 passed, 4 failed, 1 skipped, 0 not run." in text
    for cause in ("(1 + 1) == 3", "Segmentation fault", "in test_hangs_with", "no such lever"):
        assert cause in text


def test_a_file_that_cannot_be_imported_or_gets_no_time_fails(runner, tmp_path):
    (file := tmp_path / "test_sample.py").write_text("import absent_package")
    part = runner.tests(file, "cuda", 100, 100)
    assert (part.state, "absent_package" in part.output) == ("failed", True)
    part = Runner(tmp_path, {}, 0).tests(file, "cuda", 100, 100)
    assert (part.state, "time was up" in part.output) == ("failed", True)


def test_a_process_that_fails_at_its_exit_fails_its_file(runner, tmp_path):
    passing = SAMPLE.partition("def test")[0] + "def test_passes(device): pass\n"
    file = tmp_path / "test_sample.py"
    file.write_text(passing + "import atexit; atexit.register(os._exit, 1)")
    part = runner.tests(file, "cuda", 100, 100)
    assert (part.state, [entry.state for entry in part.tests.values()]) == ("failed", ["passed"])


def test_a_part_that_hangs_is_stopped(runner):
    part = runner.python("benchmark", 0.5, "-c", "import time; time.sleep(600)")
    assert (part.state, "It was stopped" in part.output) == ("failed", True)


def test_a_run_without_a_passed_test_does_not_pass():
    assert not report.passed([Part("build", "passed")])


def test_the_test_device_never_stands_in_unasked(runner, tmp_path):
    if torch.cuda.is_available():
        pytest.skip(f"{HARDWARE}this machine has a GPU")
    assert not facts.describe("cuda")
    file = tmp_path / "test_sample.py"
    file.write_text("from support.devices import late_device\ndef test_it(late_device): pass")
    ((state, text),) = runner.tests(file, "cuda", 100, 100).tests.values()
    assert (state, "torch sees no cuda device" in text) == ("failed", True)


def test_every_file_with_device_tests_is_found():
    found = {path.name for path in selection.files(TESTS)}
    assert {"test_devices.py", "test_packing.py", "test_torch_devices.py"} <= found
    assert not {"test_transformers.py", "test_vendor_contracts.py"} & found
    assert len(found) == len(selection.files(TESTS)), "the report and the journals go by the name"
    # Through a shared fixture, a file could use a device without naming one.
    for path in (TESTS / "conftest.py", *TESTS.glob("support/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and "fixture" in repr(decorators(node)):
                assert not {each.arg for each in node.args.args} & {*selection.FIXTURES}, node.name


def decorators(function):
    return [ast.unparse(decorator) for decorator in function.decorator_list]


def imported_by(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def canonical(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_the_wheels_cover_all_that_the_check_imports():
    files = [*selection.files(TESTS), TESTS / "conftest.py"]
    files.append(wheels.ROOT / "benchmarks/accelerator.py")
    foreign = set()
    for file in files:
        for name in imported_by(file):
            paths = (top / f"{name.replace('.', '/')}.py" for top in (TESTS, wheels.ROOT))
            files += [path for path in paths if path.exists() and path not in files]
            foreign.add(name.partition(".")[0])
    foreign -= {"benchmarks", "kvxferd", "torch", *sys.stdlib_module_names}
    foreign -= {path.stem for path in TESTS.iterdir()}
    given = {canonical(name) for name in wheels.PACKAGES}
    assert {canonical(need) for need in requires("kvxferd") if "extra" not in need} <= given
    given |= {canonical(need) for name in given for need in requires(name) or () if ";" not in need}
    distributions = packages_distributions()
    assert {canonical(distributions[name][0]) for name in foreign} <= given
