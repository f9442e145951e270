"""Runs the steps of both Dockerfiles in clean Debian roots, with no container engine, and then
each result as its pod's user. `make test-image` calls it. It needs root and mmdebstrap.

The sidecar's build makes the wheel from the sdist, so this covers both.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# Debian 12 with these packages stands in for each base image.
_BASES = {"debian:12-slim": "apt", "$BASE": "python3-pip,python3-dev"}
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_UNSLIM = ("/usr/share/doc/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/man/*")
_MEGABYTES_MAX = 250
# What a container engine or the build's host would provide.
_ENTER = """
root=$1; user=$2; shift 2
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
exec chroot --userspec "$user" "$root" "$@"
"""


def steps(name):
    text = (_ROOT / "deploy" / name).read_text().replace("\\\n", " ")
    return [line.split(maxsplit=1) for line in text.splitlines() if line and line[0] != "#"]


class Stage:
    def __init__(self, root, base):
        self.root, self.user, self.entry_point = root, "0:0", []
        subprocess.run(["cp", "-a", base, root], check=True)
        # The host's network, and whatever authorities it needs to reach its package indexes.
        for name in ("/etc/resolv.conf", "/etc/hosts"):
            shutil.copy(name, self.path(name))
        shutil.copy("/etc/ssl/certs/ca-certificates.crt", self.path("/tmp/host.crt"))

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def run(self, *command, **options):
        passed = {
            k: v for k, v in os.environ.items() if k.lower().endswith(("_proxy", "index_url"))
        }
        ours = {"PATH": _PATH, "DEBIAN_FRONTEND": "noninteractive", "PIP_CERT": "/tmp/host.crt"}
        namespaces = "unshare", "--mount", "--pid", "--ipc", "--fork", "--kill-child"
        whole = [*namespaces, "sh", "-ec", _ENTER, "-", self.root, self.user, *command]
        return subprocess.run(whole, env=passed | ours, text=True, check=True, **options).stdout

    def copy(self, sources, target):
        for source in sources:
            to = self.path(target) / source.name if target.endswith("/") else self.path(target)
            to.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["cp", "-aT", source, to], check=True)


def bootstrap(folder, image):
    base = folder / "base"
    if not base.exists():
        slim = [f"--dpkgopt=path-exclude={pattern}" for pattern in _UNSLIM]
        clean = '--aptopt=DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; }'
        no_cache = '--aptopt=Dir::Cache::pkgcache ""; Dir::Cache::srcpkgcache ""'
        options = (
            "--quiet",
            "--variant=minbase",
            f"--include={_BASES[image]}",
            *slim,
            clean,
            no_cache,
        )
        subprocess.run(["mmdebstrap", *options, "bookworm", base], check=True)
    return base


def build(folder, name):
    context, stages = folder / "context", {}
    shutil.copytree(
        _ROOT, context, ignore=shutil.ignore_patterns(".*", "build", "__pycache__", "*.so")
    )
    for verb, rest in steps(name):
        print(verb, rest, flush=True)
        words = shlex.split(rest)
        if verb == "FROM":
            stage = stages[words[-1]] = Stage(
                folder / str(len(stages)), bootstrap(folder, words[0])
            )
        elif verb == "RUN":
            stage.run("sh", "-c", rest, stdout=subprocess.DEVNULL)
        elif verb == "COPY" and words[0].startswith("--from="):
            other = stages[words[0].removeprefix("--from=")]
            stage.copy(map(other.path, words[1:-1]), words[-1])
        elif verb == "COPY":
            stage.copy([context / word for word in words[:-1]], words[-1])
        elif verb == "USER":
            stage.user = rest
        elif verb == "ENTRYPOINT":
            stage.entry_point = json.loads(rest)
        elif verb not in ("ARG", "CMD", "EXPOSE"):
            raise ValueError(f"this script does not know {verb}")
    return stage


def check_sidecar(image):
    def output(*command):
        return image.run(*command, stdout=subprocess.PIPE)

    assert output("id", "-u").strip() != "0"
    assert not [path for name in ("torch*", "g++*") for path in image.path("usr").rglob(name)]
    print(output(*image.entry_point, "bench", "--mib", "8", "--repeats", "1"))
    print(output(*image.entry_point, "doctor"))
    megabytes = int(subprocess.check_output(["du", "-sm", image.root]).split()[0])
    print(f"The image has {megabytes} MiB, unpacked.")
    assert megabytes <= _MEGABYTES_MAX


def check_engine(image):
    image.user = "1000:0"
    image.run("kvxferd", "bench", "--mib", "8", "--repeats", "1")
    assert "--service-discovery" in image.run("vllm-router", "--help", stdout=subprocess.PIPE)


if __name__ == "__main__":
    if os.geteuid() != 0 or not shutil.which("mmdebstrap"):
        sys.exit("This needs root, and Debian's mmdebstrap.")
    for name, check in (("Dockerfile", check_sidecar), ("Dockerfile.engine", check_engine)):
        with tempfile.TemporaryDirectory(prefix="kvxferd-image-") as folder:
            check(build(Path(folder), name))
