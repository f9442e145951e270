"""`kvxferd demo` and `kvxferd bench`, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.waiting import WAIT_SECONDS, eventually

from kvxferd._cli.bench.rig import WrongBytesError, rig


def kvxferd(*arguments, cwd, env=()):
    command, env = [sys.executable, "-m", "kvxferd", *arguments], {**os.environ, **dict(env)}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.model
@pytest.mark.timeout(900)
def test_the_demo_answers_with_the_tokens_of_a_single_process(tmp_path):
    result = kvxferd("demo", "--prompt", "What is the capital of France?", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    assert re.findall(r"^ +(\d+) +#+>+ ", result.stdout, re.M) == [str(n) for n in range(30)]
    assert re.search(r"All \d+ tokens equal the single-process run's", result.stdout)
    assert int(re.search(r"(\d+) of its \d+ tokens came from", result.stdout)[1]) >= 16
    assert "Warning" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--model", "."], "with model '.'"),
        (["--model", "./absent"], "no folder"),
        (["--prompt", " "], "--prompt is empty"),
    ],
)
def test_the_demo_names_bad_input(tmp_path, arguments, named):
    result = kvxferd("demo", *arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert named in result.stderr
    assert "Traceback" not in result.stderr


def test_bench_prints_json_and_needs_neither_torch_nor_numpy(tmp_path):
    for name in ("torch", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    arguments = ("bench", "--json", "--mib", "8", "--repeats", "1")
    result = kvxferd(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    results = json.loads(result.stdout)["results"]
    assert set(results) == {"tcp_32k", "tcp_4k", "shm_32k", "last_layer", "paced", "idle"}
    assert all(value > 0 for figures in results.values() for value in figures.values())


def test_bench_notices_wrong_bytes():
    with rig("tcp", 4096, 1 << 20) as bench:
        fds = (entry for entry in os.scandir(f"/proc/{bench._prefill.process.pid}/fd"))
        pool = next(fd.path for fd in fds if "kvxferd-pool" in os.readlink(fd.path))
        with open(pool, "r+b") as file:
            file.write(b"wrong")
        with pytest.raises(WrongBytesError):
            bench.throughput(1 << 20, repeats=1)


def test_bench_cleans_up_after_sigterm_and_names_a_daemon_that_cannot_start():
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), [sys.executable, "-m", "kvxferd", "bench", "--mib", "8"]
        with subprocess.Popen(command, cwd=folder, env={**os.environ, "TMPDIR": name}) as bench:
            eventually(lambda: any("attached" in log.read_text() for log in folder.glob("*/*.log")))
            bench.terminate()
            assert bench.wait(WAIT_SECONDS) == 143
        assert list(folder.iterdir()) == []
        (deep := folder / ("x" * 100)).mkdir()
        result = kvxferd("bench", cwd=folder, env={"TMPDIR": str(deep)})
    assert (result.returncode, "TMPDIR" in result.stderr, "Traceback" in result.stderr) == (
        1,
        True,
        False,
    )
