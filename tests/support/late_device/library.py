"""Compiles a stand-in against a vendor's header, and loads it."""

import ctypes
import functools
import hashlib
import os
import subprocess
from ctypes import c_bool, c_char_p, c_int, c_size_t
from pathlib import Path

import pytest

from support.late_device.vendor import BUILD

SOURCES = Path(__file__).parent
_NATIVE = SOURCES.parents[2] / "native"
_KERNEL = _NATIVE / "devices/cuda_kernel.h", _NATIVE / "tests/host_block.h"

# As in controls.cpp: the result, then the arguments.
_CONTROLS = {
    "allocate": (c_size_t, c_size_t, c_int),
    "free": (None, c_size_t),
    "read": (None, c_size_t, c_char_p),
    "write": (None, c_size_t, c_size_t, c_size_t, c_char_p, c_size_t),
    "open_stream": (None, c_size_t, c_int),
    "synchronize": (None, c_size_t),
    "order": (None, c_size_t, c_size_t),
    "stall": (None, c_size_t, c_bool),
    "stall_copies": (None, c_bool),
    "release_copies": (None,),
    "capture": (None, c_size_t, c_bool),
    "break": (None, c_bool),
    "reset": (c_bool,),
    "refuse": (None, c_char_p, c_bool),
    "calls": (c_size_t, c_char_p),
    "take_misuse": (c_char_p,),
    "set_device": (None, c_int),
    "device": (c_int,),
    "relaxed": (c_bool,),
}


def published(wheel):
    """The folder of the wheel's files."""
    if not wheel.folder.exists():
        pytest.skip(f"the files of {wheel} are missing: `make test` fetches them")
    return wheel.folder


@functools.cache
def load(wheel, old=False):
    """An `old` library lacks the calls that recent releases added, such as batches."""
    parts = ["core", "memory", "controls"]
    operators = [SOURCES / "operators.cpp"] * (wheel.kind == "npu" and not old)
    if operators and (cann := os.environ.get("ASCEND_HOME_PATH")):
        operators += ["-isystem", f"{cann}/include"]
    path = _compile(
        f"{wheel}{'-old' * old}.so",
        # Its own symbols come first, even if the real library is loaded too.
        *("-shared", "-Wl,-Bsymbolic", *["-DLATE_OLD_LIBRARY"] * old),
        # With this, a definition that differs from the header's declaration is an error.
        *("-Werror=missing-declarations", "-isystem", published(wheel) / wheel.include),
        *(f"-I{_NATIVE}", SOURCES / f"{wheel.kind}.cpp", *operators),
        *(_compile(f"{part}.o", "-c", SOURCES / f"{part}.cpp") for part in parts),
    )
    library = ctypes.CDLL(str(path))
    library.path = str(path)
    for name, (result, *arguments) in _CONTROLS.items():
        control = getattr(library, f"late_{name}")
        control.restype, control.argtypes = result, arguments
    return library


def _compile(name, *arguments):
    """Results are kept from run to run, for as long as the sources stay the same."""
    sources = sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h"), *_KERNEL, Path(__file__)])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    output = BUILD / "late_device" / digest[:16] / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_name(f"{os.getpid()}-{name}")
        options = ["-std=c++20", "-O1", "-fPIC", "-pthread", "-Wall", "-Wextra"]
        subprocess.run(["c++", *options, *arguments, "-o", partial], check=True)
        partial.rename(output)
    return output
