"""Fetches what the check needs beyond Python, torch and a compiler, for a host that is offline."""

import argparse
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from support.late_device import vendor

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build/device-wheels"
# At the versions of requirements-dev.txt, so that the host's own do not matter.
PACKAGES = (
    *("aiohttp", "msgspec", "prometheus_client", "pyyaml", "sysv_ipc"),
    *("pybind11", "scikit-build-core"),
    *("hypothesis", "numpy", "pytest", "pytest-timeout", "trustme"),
)
NIXL = "1.5.2"
HEADERS = vendor.NEWEST["cuda"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's (default: %(default)s)")
    parser.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    parser.add_argument("--nixl", choices=["12", "13"], help="also NIXL, for the host's CUDA")
    options = parser.parse_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    pip += [f"--platform={tag}_{options.machine}" for tag in tags]
    pip += [f"--python-version={options.python}", f"--constraint={ROOT}/requirements-dev.txt"]
    subprocess.run([*pip, f"--dest={FOLDER}", *PACKAGES], check=True)
    if options.nixl:  # its own requirements would bring in torch
        nixl = f"nixl=={NIXL}", f"nixl-cu{options.nixl}=={NIXL}"
        subprocess.run([*pip, f"--dest={FOLDER}", "--no-deps", *nixl], check=True)
    if not HEADERS.folder.exists():
        vendor.fetch(HEADERS)
    shutil.copytree(HEADERS.folder, FOLDER / str(HEADERS))
    size = sum(path.stat().st_size for path in FOLDER.rglob("*"))
    print(f"{FOLDER} has {size >> 20} MiB for Python {options.python} on {options.machine}.")


if __name__ == "__main__":
    main()
