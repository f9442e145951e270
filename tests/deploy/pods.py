"""Runs a pod's spec as a kubelet would: one network and IPC namespace, and for each container a
user, a root and PID and mount namespaces of its own. This checkout stands in for the images."""

import base64
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.waiting import WAIT_SECONDS, eventually
from support.wrapper import python_behind

from deploy.chart import pod_of
from deploy.programs import ROOT, patiently
from kvxferd._cli.launch import die_with_parent

_IMAGE = ("/usr", "/lib", "/lib64", "/bin", "/dev", sys.base_prefix, sys.prefix)
_IMAGE += (ROOT / "kvxferd", ROOT / "tests", *(p for p in sys.path if p.endswith("-packages")))
_GET = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1]); c.request('GET', sys.argv[2]); sys.exit(c.getresponse().status != 200)"  # noqa: E501


class Pod:
    def __init__(self, stack, folder, things, role, address):
        self.address, self._stack, self._folder = address, stack, folder / role
        self._spec = pod_of(things, role)["spec"]
        self._group = self._spec["securityContext"]["fsGroup"]
        (self.sidecar,), (self.engine,) = self._spec["initContainers"], self._spec["containers"]
        self._pause = self._start("unshare", "--net", "--ipc", "sleep", "infinity").pid
        eventually(lambda: Path(f"/proc/{self._pause}/comm").read_text() == "sleep\n")
        self._enter = ["nsenter", "--target", str(self._pause), "--net", "--ipc"]
        (self._folder / "root").mkdir(parents=True)
        for volume in self._spec["volumes"]:
            self._make(volume, things)

    def wire_to(self, other):
        self._ip(f"link add eth0 type veth peer name eth0 netns {other._pause}")
        for pod in (self, other):
            for words in (
                f"addr add {pod.address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                pod._ip(words)

    def start_sidecar(self):
        self.daemon = self._start(*self._kvxferd(*self.sidecar["args"]))

    def await_probes(self):
        for name in ("startupProbe", "readinessProbe", "livenessProbe"):
            patiently(lambda name=name: self._probe(self.sidecar[name]["httpGet"]))

    def kvxferd(self, *arguments):
        """As `kubectl exec -c kvxferd`."""
        command = self._kvxferd(*arguments)
        return subprocess.run(command, capture_output=True, text=True, timeout=3 * WAIT_SECONDS)

    def in_engine(self):
        """Inside this block, a new Python process runs in the engine's container."""
        return python_behind(self._folder, *self._container(self.engine))

    def _kvxferd(self, *arguments):
        return [*self._container(self.sidecar), sys.executable, "-m", "kvxferd", *arguments]

    def _container(self, container):
        root, context = self._folder / "root", container["securityContext"]
        mounts = [
            (self._folder / m["name"], m["mountPath"], m.get("readOnly"))
            for m in container["volumeMounts"]
        ]
        mounts += [(path, path, False) for path in _IMAGE if os.path.exists(path)]
        mounts.sort(key=lambda mount: len(Path(mount[1]).parts))
        steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "root", root]]
        steps.append(["mkdir", root / "proc", root / "opt"])
        for source, target, _ in mounts:
            steps.append(["mount", "--mkdir", "--bind", source, f"{root}{target}"])
        steps.append(["mount", "-t", "proc", "proc", root / "proc"])
        sealed = [f"{root}{target}" for _, target, read_only in mounts if read_only]
        sealed += [root] * context.get("readOnlyRootFilesystem", False)
        steps += [["mount", "-o", "remount,bind,ro", path] for path in sealed]
        script = "; ".join([*(shlex.join(map(str, step)) for step in steps), 'exec "$@"'])
        user = f"--reuid={context['runAsUser']}", f"--regid={context.get('runAsGroup', 0)}"
        walls = "unshare", "--mount", "--pid", "--kill-child"
        return [
            *(*self._enter, *walls, "sh", "-ec", script, "-"),
            *("chroot", str(root), "setpriv", *user, f"--groups={self._group}", "--no-new-privs"),
            *("--bounding-set=-all", "--pdeathsig=keep", "env", "-i", *self._variables(container)),
        ]

    def _variables(self, container):
        found = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        for variable in container["env"]:
            if "valueFrom" in variable:
                assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}
            text = variable.get("value", self.address)
            found[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda name: found[name[1]], text)
        return [f"{name}={value}" for name, value in found.items()]

    def _make(self, volume, things):
        (folder := self._folder / volume["name"]).mkdir()
        os.chown(folder, 0, self._group)
        folder.chmod(0o2777)
        files, mode = {}, 0o644
        if "configMap" in volume:
            files = things["ConfigMap", volume["configMap"]["name"]]["data"]
        elif "secret" in volume:
            packed = things["Secret", volume["secret"]["secretName"]]["data"]
            files = {name: base64.b64decode(text).decode() for name, text in packed.items()}
            mode = volume["secret"].get("defaultMode", mode)
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(mode)

    def _probe(self, get):
        assert self.daemon.poll() is None
        port = next(p["containerPort"] for p in self.sidecar["ports"] if p["name"] == get["port"])
        command = [*self._enter, sys.executable, "-Sc", _GET, f"{self.address}:{port}", get["path"]]
        return subprocess.run(command, capture_output=True).returncode == 0

    def _ip(self, words):
        subprocess.run([*self._enter, "ip", *words.split()], check=True)

    def _start(self, *command):
        process = self._stack.enter_context(subprocess.Popen(command, preexec_fn=die_with_parent))
        self._stack.callback(process.kill)
        return process
