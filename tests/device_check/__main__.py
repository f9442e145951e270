"""Builds the package, runs the device tests and the benchmark, and writes one report."""

import argparse
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from device_check import facts, report, selection
from device_check.journal import PASSED, SKIPPED
from device_check.parts import Part, Runner
from device_check.wheels import ROOT

WORK = ROOT / "build/device-check"
# In seconds. No part outlasts the whole, which leaves room under 9 minutes to stop them.
WHOLE, MACHINE, BUILD, BENCHMARK, FILE, TEST = 510, 60, 300, 100, 200, 45
_CORES_PER_FILE = 4


class Check:
    def __init__(self, device: str, out: Path, scale: float) -> None:
        self._device, self._scale, self._began = device, scale, time.monotonic()
        self._files = selection.files(ROOT / "tests")
        names = "machine", "build", "benchmark", "direct path", *(file.name for file in self._files)
        self._parts = {name: Part(name) for name in names}
        self._path = out / "device-check.md"
        self._remark = " The run has not ended."
        self.runner = Runner(WORK, _environment(), WHOLE * scale)

    def run(self) -> bool:
        self._write()
        machine = self._python("machine", MACHINE, "device_check.facts", self._device)
        self._remark = self._run_parts(machine) or ""
        print(f"{self._write()}\nThe report is {self._path}.")
        return report.passed(list(self._parts.values()))

    def _run_parts(self, machine: Part) -> str | None:
        """Returns why the rest cannot run."""
        if machine.status == facts.NO_DEVICE:
            return f" Torch sees no {self._device} device. For a trial, give DEVICE=test."
        if self._python("build", BUILD, "device_check.build", WORK / "site").state != PASSED:
            return " The build failed."
        # The benchmark needs torch's own operators, which the test device lacks.
        kind = "cpu" if self._device == "test" else self._device
        self._python("benchmark", BENCHMARK, "benchmarks.accelerator", kind)
        if selection.has_library(library := "mooncake" if kind == "npu" else "nixl", WORK / "site"):
            self._python("direct path", BENCHMARK, "benchmarks.direct", kind)
        else:
            self._note(
                Part("direct path", SKIPPED, output=f"This needs {library}: see the manual.")
            )
        limits = FILE * self._scale, TEST * self._scale
        with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // _CORES_PER_FILE, 1)) as pool:
            runs = [pool.submit(self.runner.tests, f, self._device, *limits) for f in self._files]
            for run in as_completed(runs):
                self._note(run.result())
        return None

    def _python(self, name: str, seconds: float, module: str, *arguments: object) -> Part:
        return self._note(self.runner.python(name, seconds * self._scale, "-m", module, *arguments))

    def _note(self, part: Part) -> Part:
        print(f"{part.name}: {part.state} in {part.seconds:.0f} s", flush=True)
        self._parts[part.name] = part
        self._write()
        return part

    def _write(self) -> str:
        """After each part, so that a run which is killed leaves what it has found."""
        parts, seconds = list(self._parts.values()), time.monotonic() - self._began
        summary = report.verdict(parts, self._device, seconds) + self._remark
        self._path.write_text(report.render(parts, summary), errors="replace")
        return summary


def _environment() -> dict[str, str]:
    """Without the host's settings for the daemon and for pytest."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("KVXFERD_", "PYTEST_"))}
    path = [WORK / "site", ROOT / "tests", ROOT, *filter(None, [kept.get("PYTHONPATH")])]
    return kept | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CI": "",
        "OMP_NUM_THREADS": "1",
        # Streams that share one of the GPU's queues would wait for a stream that a test holds.
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="device-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "npu", "test"], default="cuda")
    parser.add_argument("--out", type=Path, default=WORK, help="the report's folder")
    parser.add_argument(
        "--time-scale", type=float, default=1, help="multiplies every time limit, for a slow host"
    )
    options = parser.parse_args()
    if not 0 < options.time_scale <= 100:
        parser.error("--time-scale must be above 0 and at most 100")
    try:
        for folder in (WORK, options.out):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # writing one would take a crash's whole time
    check = Check(options.device, options.out.absolute(), options.time_scale)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: check.runner.stop.set())
    sys.exit(0 if check.run() else 1)


if __name__ == "__main__":
    main()
