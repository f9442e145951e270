"""Builds the package, and unpacks it with the fetched wheels into one folder, without pip."""

import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from device_check.wheels import FOLDER, HEADERS, ROOT


def build(site: Path) -> None:
    wheels = sorted(FOLDER.glob("*.whl"))
    if not wheels:
        sys.exit(f"{FOLDER} has no wheels: run `make device-wheels` where there is a network")
    own = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for wheel in wheels:
        abi = wheel.stem.split("-")[-2]
        if abi not in (own, "abi3", "none"):
            sys.exit(f"{wheel.name} is not for this Python, {own}: give device-wheels --python")
    shutil.rmtree(site, ignore_errors=True)
    for wheel in wheels:
        _unpack(wheel, site)
    if not HEADERS.folder.exists():
        shutil.copytree(FOLDER / str(HEADERS), HEADERS.folder)

    sys.path.insert(0, str(site.absolute()))
    sys.path_importer_cache.clear()
    import pybind11
    from scikit_build_core.build import build_wheel

    settings = {
        "build-dir": str(site.absolute().with_name("native")),
        "cmake.define.pybind11_DIR": pybind11.get_cmake_dir(),
    }
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(Path(scratch, build_wheel(scratch, settings)), site)


def _unpack(wheel: Path, site: Path) -> None:
    """With the wheel's own time, so that a second run finds no new header to compile."""
    modified = wheel.stat().st_mtime
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            os.utime(archive.extract(name, site), (modified, modified))


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
