"""Links the production objects with the C++ here, and loads that as kvxferd._native."""

import hashlib
import importlib.abc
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
_COMPILER = os.environ.get("CXX", "c++")
_FLAGS = ["-std=gnu++20", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fno-access-control"]
_FLAGS.append("-Wno-subobject-linkage")  # of the source files that engine_threads.cpp includes


class Mutation(NamedTuple):
    path: str
    old: str
    new: str


MUTATIONS = {
    "attempt-check": Mutation(
        "native/dataplane/inbound.cpp",
        " || attempt < std::max<uint64_t>(part.attempt, 1)",
        "",
    ),
    "coverage-count": Mutation(
        "native/dataplane/inbound.cpp",
        "missing_bytes_[piece.layer] -= piece.bytes;",
        "if (std::exchange(missing_bytes_[piece.layer], 0) == 0) continue;",
    ),
    "mover-wait": Mutation(
        "native/dataplane/staging/slots.cpp",
        "if (posted_ - queue_.done.load() >= pending_.size()) return",
        "if (pending_.empty()) return",
    ),
    "mover-fence": Mutation(
        "kvxferd/_client/open_transfers.py",
        "copier.writes(state.entry)",
        "False",
    ),
    "whole-entry": Mutation(
        "native/prefix/host_index.cpp",
        "if (heads.within(entry.stored)) return P",
        "if (id) return P",
    ),
    "load-order": Mutation(
        "kvxferd/_daemon/clients/pending_loads.py", "for load in loads if", "for load in () if"
    ),
    "short-patience": Mutation("kvxferd/_core/protocol/liveness.py", "0.025, 0.94", "0.025, 0.75"),
    "endless-loop": Mutation(
        "kvxferd/_daemon/clients/calls.py",
        "        return {",
        "        while True:\n            pass\n        return {",
    ),
}


def load(mutation: str | None = None) -> None:
    """Call before anything imports kvxferd."""
    assert "kvxferd" not in sys.modules
    in_python = mutation is not None and MUTATIONS[mutation].path.endswith(".py")
    path = _library(None if in_python else mutation)
    for name in ("kvxferd._native", "simulator._threads"):
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    if in_python:
        sys.meta_path.insert(0, _MutatedModule(MUTATIONS[mutation]))


class _MutatedModule(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, mutation: Mutation) -> None:
        self._name = mutation.path.removesuffix(".py").replace("/", ".")
        self._code = compile(_mutated(mutation), ROOT / mutation.path, "exec")

    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self) if name == self._name else None

    def exec_module(self, module):
        exec(self._code, vars(module))


def _library(mutation: str | None) -> Path:
    """Needs the objects that `make setup` leaves. It builds only what has changed."""
    # As one unit, since most of each file's time goes to pybind11's own templates.
    source = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.cpp")))
    production = [
        *sorted(_WHEEL.glob("CMakeFiles/_native.dir/**/*.o")),
        _WHEEL / "libkvxferd_core.a",
    ]
    version = str(max(path.stat().st_mtime_ns for path in production))
    includes = [ROOT / "native", pybind11.get_include(), sysconfig.get_path("include")]
    compiling = [*_FLAGS, *(f"-I{path}" for path in includes), "-c", "-xc++", "-"]
    objects = [_make("simulator.o", compiling, version, source)]
    if mutation is not None:  # the linker then has no use for the archive's own copy
        objects.append(_make(f"{mutation}.o", compiling, version, _mutated(MUTATIONS[mutation])))
    wraps = [f"-Wl,--wrap={name}" for name in re.findall(r"__wrap_(\w+)", source)]
    linking = ["-shared", "-pthread", *wraps, *objects, *production]
    return _make(f"{mutation or 'production'}.so", linking, version)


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
