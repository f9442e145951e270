"""Installs official vLLM for a CPU into the environment that runs this file, with the test plugin.

Its argument is the series, such as 0.36. vLLM's wheel asks for a CUDA build of torch and for GPU
libraries. They are left out.
"""

import importlib
import io
import site
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib.metadata import requires
from pathlib import Path

EXAMPLES = Path(sys.prefix) / "examples"
ASCEND = Path(sys.prefix) / "vllm-ascend"
PROXIES = {
    "together": "examples/disaggregated/mooncake_connector/mooncake_connector_proxy.py",
    "in turn": "tests/v1/kv_connector/nixl_integration/toy_proxy_server.py",
}
_BALANCER = "examples/disaggregated_prefill_v1/load_balance_proxy_{}server_example.py"
ASCEND_PROXIES = {"ascend": _BALANCER.format(""), "layerwise": _BALANCER.format("layerwise_")}
_ASCEND = "vllm-ascend==0.35.0rc1"
_TOOLS = ["openai==3.76.1", "pytest==9.2.0", "pytest-timeout==2.4.0", "sysv_ipc", "unearth==0.19.0"]
_LIBRARIES = ["nixl==1.5.2", "nixl-cu12==1.5.2", "mooncake-transfer-engine-non-cuda==0.3.13.post1"]
_ROUTER = "vllm-router==0.1.17"
_FOR_GPUS = (
    *("torch", "nvidia", "flashinfer", "tilelang", "apache-tvm", "quack", "humming"),
    *("tokenspeed", "fastsafetensors", "instanttensor", "pynvvideo", "nvtx"),
)


def run(*arguments, stdin=None):
    subprocess.run([sys.executable, "-m", *arguments], check=True, input=stdin, text=True)


def install(*arguments, stdin=None):
    run("uv", "pip", "install", "--quiet", "--python", sys.executable, *arguments, stdin=stdin)


def fetch_examples(release, paths):
    """A project's own proxies are only in its source archive, which pip would start to build."""
    from unearth import PackageFinder

    finder = PackageFinder(no_binary=[release.partition("==")[0]])
    archive = finder.session.get(finder.find_best_match(release).best.link.url).raise_for_status()
    EXAMPLES.mkdir(exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(archive.content), mode="r|gz") as members:
        for member in members:
            if (path := member.name.partition("/")[2]) in paths:
                (EXAMPLES / Path(path).name).write_bytes(members.extractfile(member).read())


def fetch_ascend_sources():
    """Only unzipped, and only from a wheel: to install or build it would bring in torch_npu."""
    platform = "--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_34_x86_64"
    with tempfile.TemporaryDirectory() as folder:
        run("pip", "download", "-q", "--no-deps", *platform, "-d", folder, _ASCEND)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as archive:
            archive.extractall(ASCEND, [n for n in archive.namelist() if n.endswith(".py")])


if __name__ == "__main__":
    vllm = f"vllm=={sys.argv[1]}"  # which takes 0.36 as 0.36.0
    run("pip", "install", "--quiet", "--no-compile", "torch==2.13.0", "uv==0.13.15")
    install("--no-deps", vllm)
    importlib.invalidate_caches()
    wanted = [r for r in requires("vllm") if not r.lower().startswith(_FOR_GPUS)]
    # A marker that is never true keeps a package out, whoever asks for it.
    overrides = "triton; sys_platform == 'none'\ntorch==2.13.0\n"
    needed = [r for r in wanted if "extra ==" not in r]
    install("--overrides", "/dev/stdin", *needed, *_TOOLS, _ROUTER, stdin=overrides)
    install("--no-deps", *_LIBRARIES)  # for the direct path
    install("--no-deps", "--editable", str(Path(__file__).with_name("plugin")))
    # After site-packages, so that `kvxferd` stays the installed one.
    tests = Path(__file__).resolve().parents[1]
    Path(site.getsitepackages()[0], "checkout.pth").write_text(f"{tests}\n{tests.parent}\n")
    importlib.invalidate_caches()
    fetch_examples(vllm, PROXIES.values())
    fetch_examples(_ASCEND, ASCEND_PROXIES.values())
    fetch_ascend_sources()
