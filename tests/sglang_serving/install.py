"""Installs official SGLang for a CPU into the environment that runs this file.

SGLang's wheel asks for a CUDA build of torch and for GPU libraries. They are left out.
"""

import importlib
import site
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

_SGLANG = "sglang==1.0.1"
_BESIDE = ["torchvision==0.28.0", "triton==3.7.1"]  # only imported; each asks for CUDA
_TOOLS = [
    "dill==0.4.1",
    "pytest==9.2.0",
    "pytest-timeout==2.4.0",
    "sglang-router==0.3.2",
    "sysv_ipc",
    "trustme==1.2.1",
]
_NOT_NEEDED = (
    *("torch", "cuda", "nvidia-cutlass", "nvidia-mathdx", "nvshmem", "flashinfer", "humming"),
    *("quack", "sgl-", "sglang-kernel", "tilelang", "tml-renderers", "timm", "py-spy"),
    *("modelscope", "datasets", "outlines"),
)


def run(*arguments, stdin=None):
    subprocess.run([sys.executable, "-m", *arguments], check=True, input=stdin, text=True)


def install(*arguments, stdin=None):
    run("uv", "pip", "install", "--quiet", "--python", sys.executable, *arguments, stdin=stdin)


if __name__ == "__main__":
    run("pip", "install", "--quiet", "--no-compile", "torch==2.13.0", "uv==0.13.15")
    install("--no-deps", _SGLANG, *_BESIDE)
    importlib.invalidate_caches()
    wanted = [r for r in requires("sglang") if not r.lower().startswith(_NOT_NEEDED)]
    needed = [r for r in wanted if "extra ==" not in r]
    install("--overrides", "/dev/stdin", *needed, *_TOOLS, stdin="torch==2.13.0\n")
    # After site-packages, so that `kvxferd` stays the installed one.
    tests = Path(__file__).resolve().parents[1]
    Path(site.getsitepackages()[0], "checkout.pth").write_text(f"{tests}\n{tests.parent}\n")
