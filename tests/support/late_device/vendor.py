"""The vendors' published headers, sources and compilers. Running this fetches them."""

import fnmatch
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

BUILD = Path(__file__).parents[3] / "build"

# Apart from the compilers, only text is taken from the wheels, which serves on every platform.
_PLATFORM = [
    "--only-binary=:all:",
    "--python-version=3.11",
    "--platform=manylinux1_x86_64",
    "--platform=manylinux2014_x86_64",
    "--platform=manylinux_2_28_x86_64",
]
_ACL = "torch_npu/include/third_party/acl/inc"
_TORCH_NPU = (
    "torch_npu/npu/__init__.py",
    "torch_npu/npu/_format.py",
    "torch_npu/npu/streams.py",
    "torch_npu/npu/utils.py",
    "torch_npu/utils/custom_ops.py",
    "torch_npu/csrc/aten/npu_native_functions.yaml",
    "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml",
    "torch_npu/_init/core/_exports.py",
    "torch_npu/include/torch_npu/csrc/framework/OpCommand.h",
    "torch_npu/include/torch_npu/csrc/framework/OpParamMaker.h",
    "torch_npu/include/third_party/op-plugin/op_plugin/utils/op_api_common*.h",
)


class Wheel(NamedTuple):
    kind: str
    name: str
    version: str
    include: str
    patterns: tuple[str, ...]

    def __str__(self):
        return f"{self.name}-{self.version}"

    @property
    def folder(self):
        return BUILD / "vendor" / str(self)


def _cuda(name, version, include):
    return Wheel("cuda", name, version, include, (f"{include}/cuda.h",))


def _npu(version):
    return Wheel("npu", "torch-npu", version, _ACL, (f"{_ACL}/acl/*.h", *_TORCH_NPU))


# The newest of each kind comes last.
WHEELS = [
    _cuda("nvidia-cuda-runtime-cu12", "12.8.90", "nvidia/cuda_runtime/include"),
    _cuda("nvidia-cuda-runtime", "13.5.76", "nvidia/cu13/include"),
    _npu("2.10.0.post4"),
    _npu("2.14.0"),
]
NEWEST = {wheel.kind: wheel for wheel in WHEELS}


def _compiler(name, folder, *files):
    """An old one, since a driver loads no PTX that is newer than itself."""
    return Wheel("cuda", name, "12.1.105", folder, tuple(f"{folder}/{file}" for file in files))


NVRTC = _compiler("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib", "libnvrtc*")
PTXAS = _compiler("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin", "ptxas")


def fetch(wheel):
    """Unzips, and never installs: without CANN, an installed torch_npu breaks `import torch`."""
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *_PLATFORM]
        subprocess.run([*pip, "--dest", scratch, f"{wheel.name}=={wheel.version}"], check=True)
        shutil.rmtree(wheel.folder, ignore_errors=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as archive:
            for pattern in wheel.patterns:
                archive.extractall(wheel.folder, fnmatch.filter(archive.namelist(), pattern))


if __name__ == "__main__":
    for wheel in (*WHEELS, NVRTC, PTXAS):
        fetch(wheel)
