"""Describes the machine. Each fact is printed as it comes, since the next one may hang."""

import hashlib
import importlib.util
import os
import platform
import resource
import subprocess
import sys
from pathlib import Path

from device_check.wheels import ROOT

NO_DEVICE = 3  # the exit status
_FILES = (
    "/proc/sys/kernel/msgmnb",
    "/sys/kernel/mm/transparent_hugepage/shmem_enabled",
    "/sys/fs/cgroup/memory.max",
)
_GPU = "name,driver_version,memory.total,memory.used,pcie.link.gen.max,pcie.link.width.max"
_COMMANDS = (
    "git describe --always --dirty",
    "lscpu | grep -E '^(Model name|Socket|NUMA)'",
    "free -g",
    "c++ --version | head -1",
    "cmake --version | head -1",
    "nvcc --version | tail -1",
)
_VENDORS = {
    "cuda": (f"nvidia-smi --query-gpu={_GPU} --format=csv", "nvidia-smi topo -m"),
    "npu": ("npu-smi info",),
    "test": (),
}


def describe(kind: str) -> bool:
    """Returns whether torch sees such a device."""
    print(f"Sources: {_digest()}")
    print(f"System: {platform.platform()}, {len(os.sched_getaffinity(0))} cores")
    print(f"Python: {platform.python_version()}")
    print(f"RLIMIT_MEMLOCK: {resource.getrlimit(resource.RLIMIT_MEMLOCK)}")
    for path in map(Path, _FILES):
        print(f"{path}: {path.read_text().strip() if path.exists() else 'absent'}")
    _run(*_COMMANDS)
    import torch

    print(f"torch: {torch.__version__}")
    if kind == "test":
        return True
    if kind == "npu" and importlib.util.find_spec("torch_npu"):
        print(f"torch_npu: {importlib.import_module('torch_npu').__version__}")
    api = getattr(torch, kind, None)
    count = api.device_count() if api and api.is_available() else 0
    print(f"Devices of kind {kind} that torch sees: {count}")
    for index in range(count):
        print(api.get_device_properties(index))
    _run(*_VENDORS[kind])
    return count > 0


def _run(*commands: str) -> None:
    for command in commands:
        print(f"$ {command}", flush=True)
        subprocess.run(command, shell=True, cwd=ROOT, check=False)


def _digest() -> str:
    """Tells which code ran where the copy has no git history."""
    patterns = "kvxferd/**/*.py", "native/**/*.cpp", "native/**/*.h"
    files = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


if __name__ == "__main__":
    sys.exit(0 if describe(sys.argv[1]) else NO_DEVICE)
