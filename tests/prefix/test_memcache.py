"""Holds the MemCache stand-in, and so our calls, to the published package."""

import inspect
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.private_network import private_network, require
from support.stores import Memcache
from support.waiting import eventually

from kvxferd._cli.child import Child
from kvxferd._cli.launch import ChildError, die_with_parent

# The ports are free: each test has a network of its own.
URLS = {"meta_service_url": "tcp://127.0.0.1:5000"}
META = URLS | {
    "log_output_target": "screen",
    "meta_service.config_store_url": "tcp://127.0.0.1:6000",
    "meta_service.metrics_url": "http://127.0.0.1:8000",
}
LOCAL = URLS | {
    "local_service.config_store_url": "tcp://127.0.0.1:6000",
    "local_service.protocol": "host_tcp",
    "local_service.dram.size": "2MB",
}


@pytest.fixture
def network():
    require("memcache_hybrid", "memcache")
    with private_network():
        yield


@pytest.fixture
def local_config(network, tmp_path):
    """For a client of a real meta service."""
    for name, settings in (("meta", META), ("local", LOCAL)):
        (tmp_path / name).write_text("".join(f"ock.mmc.{k} = {v}\n" for k, v in settings.items()))
    with subprocess.Popen(
        [sys.executable, "-c", "from memcache_hybrid import MetaService; MetaService.main()"],
        env={**os.environ, "MMC_META_CONFIG_PATH": str(tmp_path / "meta")},
        cwd=tmp_path,
        preexec_fn=die_with_parent,
    ) as service:
        try:
            eventually(lambda: _listens(5000) and _listens(6000), "the meta service's start")
            yield str(tmp_path / "local")
        finally:
            service.kill()


def _listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def package(cleanup, config="", first_path=()):
    child = Child(
        "support.memcache_package:Package", first_path, env={"MMC_LOCAL_CONFIG_PATH": config}
    )
    cleanup.enter_context(child).result()
    return child


def test_the_stand_in_has_the_published_signatures_and_answers(local_config, cleanup, tmp_path):
    real = package(cleanup, local_config)
    stand_in = runpy.run_path(Memcache.PATH / "memcache_hybrid.py")
    for kind in ("DistributedObjectStore", "KeyInfo"):
        for name, method in inspect.getmembers(stand_in[kind], inspect.isfunction):
            if name.startswith("_"):
                continue
            line = real.call("signature", kind, name).partition(") ->")[0]
            published = re.findall(r"(\w+): [^=,]+(?:= (\w+))?", line)
            ours = inspect.signature(method).parameters.values()
            assert [(p.name, "" if p.default is p.empty else str(p.default)) for p in ours] == [
                (n.replace("arg0", "keys"), default) for n, default in published
            ]
    config = Memcache(tmp_path).settings["store"]["config_file"]
    ours = package(cleanup, config, [str(Memcache.PATH)])
    assert ours.call("answers_without_memory") == real.call("answers_without_memory")


@pytest.mark.skipif(Path("/dev/davinci_manager").exists(), reason="hardware: this has an NPU")
def test_the_real_package_without_a_driver_stops_the_start(local_config, cluster):
    for file, fix in ((local_config, "needs the Ascend driver"), ("/absent", "store.config_file")):
        store = {"kind": "memcache", "config_file": file, "staging_bytes": "1MiB"}
        with pytest.raises(ChildError, match=fix):
            cluster.daemon(pool={"host_bytes": "1MiB"}, store=store)
