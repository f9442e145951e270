"""Compiles the CUDA kernel with NVIDIA's wheels, and no GPU. Running this rewrites its PTX."""

import ctypes
import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support.late_device import library, vendor

SOURCES = Path(__file__).parents[2] / "native/devices"
SHIPPED = SOURCES / "cuda_kernel_ptx.inc"
_HEAD, _TAIL = '// `make kernel` writes this from cuda_kernel.cu.\nR"ptx(\n', ')ptx"\n'
# The oldest GPU that it runs on is a V100.
_OPTIONS = "--gpu-architecture=compute_70", "--std=c++17", "-default-device", f"-I{SOURCES}"


def shipped_ptx():
    return SHIPPED.read_text().removeprefix(_HEAD).removesuffix(_TAIL)


def compile_ptx():
    """In a process of its own, since NVRTC changes the locale."""
    folder = library.published(vendor.NVRTC) / vendor.NVRTC.include
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_compile, folder).result()


def _compile(folder):
    """Without comments, empty lines, and the variables for constants, which nothing reads."""
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))  # which it loads by name
    nvrtc, program = ctypes.CDLL(str(folder / "libnvrtc.so.12")), ctypes.c_void_p()

    def output(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text := ctypes.create_string_buffer(size.value))
        return text.value.decode()

    source = (SOURCES / "cuda_kernel.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"cuda_kernel.cu", 0, None, None)
    options = (ctypes.c_char_p * len(_OPTIONS))(*map(str.encode, _OPTIONS))
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    assert (status, output("ProgramLog")) == (0, ""), output("ProgramLog")
    lines = (" ".join(line.partition("//")[0].split()) for line in output("PTX").splitlines())
    return "".join(f"{line}\n" for line in lines if line and "_INTERNAL_" not in line)


def assemble(ptx, architecture, folder):
    """As the driver does when it loads the PTX. Returns what the kernel uses, in ptxas's words."""
    ptxas = library.published(vendor.PTXAS) / vendor.PTXAS.include / "ptxas"
    ptxas.chmod(0o755)
    (source := folder / "kernel.ptx").write_text(ptx)
    command = [ptxas, "-v", "-Werror", f"-arch={architecture}", source, "-o", folder / "kernel"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


if __name__ == "__main__":
    SHIPPED.write_text(_HEAD + compile_ptx() + _TAIL)
