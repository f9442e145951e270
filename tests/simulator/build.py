"""Links the production objects with system_calls.cpp, and loads that as kvxferd._native."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pybind11

ROOT = Path(__file__).parents[2]
_WHEEL, _OUT = ROOT / "build/wheel", ROOT / "build/simulator"
_SYSTEM_CALLS = Path(__file__).with_name("system_calls.cpp")
_COMPILER = os.environ.get("CXX", "c++")
_FLAGS = ["-std=gnu++20", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-access-control"]


class Mutation(NamedTuple):
    path: str
    old: str
    new: str


MUTATIONS = {
    "attempt-check": Mutation(
        "native/transfer/inbound.cpp",
        " || delivery.attempt < std::max<uint64_t>(part.attempt, 1)",
        "",
    ),
    "coverage-count": Mutation(
        "native/transfer/inbound.cpp",
        "missing_bytes_[piece.layer] -= piece.bytes;",
        "if (std::exchange(missing_bytes_[piece.layer], 0) == 0) continue;",
    ),
}


def library(mutation: str | None = None) -> Path:
    """Needs the objects that `make setup` leaves. It builds only what has changed."""
    source = _SYSTEM_CALLS.read_text()
    production = [
        *sorted(_WHEEL.glob("CMakeFiles/_native.dir/**/*.o")),
        _WHEEL / "libkvxferd_core.a",
    ]
    version = str(max(path.stat().st_mtime_ns for path in production))
    includes = [ROOT / "native", pybind11.get_include(), sysconfig.get_path("include")]
    compiling = [*_FLAGS, *(f"-I{path}" for path in includes), "-c", "-xc++", "-"]
    objects = [_make("system_calls.o", compiling, version, source)]
    if mutation is not None:  # the linker then has no use for the archive's own copy
        objects.append(_make(f"{mutation}.o", compiling, version, _mutated(MUTATIONS[mutation])))
    wraps = [f"-Wl,--wrap={name}" for name in re.findall(r"__wrap_(\w+)", source)]
    linking = ["-shared", "-pthread", *wraps, *objects, *production]
    return _make(f"{mutation or 'production'}.so", linking, version)


def load(path: Path) -> None:
    """Call before anything imports kvxferd."""
    assert "kvxferd" not in sys.modules
    for name in ("kvxferd._native", "simulator._threads"):
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _mutated(mutation: Mutation) -> str:
    source = (ROOT / mutation.path).read_text()
    if source.count(mutation.old) != 1:
        raise LookupError(f"{mutation.path} no longer has {mutation.old!r} exactly once")
    return source.replace(mutation.old, mutation.new)


def _make(name: str, arguments: list, version: str, source: str = "") -> Path:
    digest = hashlib.sha256(repr((arguments, version, source)).encode()).hexdigest()
    path = _OUT / f"{digest[:12]}-{name}"
    if not path.exists():
        _OUT.mkdir(exist_ok=True)
        for outdated in _OUT.glob(f"*-{name}"):
            outdated.unlink()
        partial = _OUT / f"{os.getpid()}.partial"
        subprocess.run([_COMPILER, *arguments, "-o", partial], input=source.encode(), check=True)
        partial.replace(path)
    return path
