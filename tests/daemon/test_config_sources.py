"""Overrides from the environment and the command line, the schema and the reference."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from kvxferd._cli.launch import private_daemon
from kvxferd._daemon.config.file import ConfigError
from kvxferd._daemon.config.keys import KEYS, Config
from kvxferd._daemon.config.source import VARIABLES, ConfigSource

ROOT = Path(__file__).parents[2]
SCHEMA = jsonschema.Draft7Validator(json.loads((ROOT / "configs/schema.json").read_text()))


@pytest.fixture
def load(tmp_path):
    def load(text, *settings, **environment):
        (path := tmp_path / "node.yaml").write_text(text)
        return ConfigSource(None, {"KVXFERD_CONFIG": str(path), **environment}, settings).load()

    return load


def test_a_flag_wins_over_a_variable_and_that_over_the_file(load):
    text = "data_threads: 3\nconnections_per_peer: 3\npool: {host_bytes: 3}\nchecksums: false"
    variables = {"KVXFERD_DATA_THREADS": "4", "KVXFERD_POOL_HOST_BYTES": " 4 GiB\n"}
    config = load(text, "data_threads=6", "data_threads = 5", "checksums=", **variables)
    assert (config.data_threads, config.pool.host_bytes) == (5, 4 << 30)
    assert (config.connections_per_peer, config.checksums) == (3, True)


def test_a_list_has_commas_and_means_what_the_files_does(load):
    text = 'allowed_sources: ["[fd00::/8]:7440", "*.svc"]\naffinity: {cpus: [0-3, 8]}'
    config = load("", "affinity.cpus=0-3,8", KVXFERD_ALLOWED_SOURCES="[fd00::/8]:7440, *.svc")
    assert config == load(text)
    assert [list(cpus) for cpus in config.affinity.cpus] == [[0, 1, 2, 3], [8]]


def test_an_empty_variable_leaves_the_files_value(load):
    assert load("allowed_sources: [node7]", KVXFERD_ALLOWED_SOURCES=" ").allowed_sources


def test_an_operators_command_needs_only_the_socket_of_a_file(tmp_path):
    (tmp_path / "open.yaml").write_text("listen: 0.0.0.0:1\nsocket: absent.sock")
    command = [sys.executable, "-m", "kvxferd", "status", "--config", "open.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "absent.sock" in result.stderr


def test_keys_must_fit_each_other_only_after_the_overrides(load):
    assert load("listen: 0.0.0.0:1", KVXFERD_AUTH_SECRET_FILE="s").auth.secret_file == "s"


@pytest.mark.parametrize(
    ("settings", "variables", "message"),
    [
        ([], {"KVXFERD_DATA_THREADS": "0"}, "KVXFERD_DATA_THREADS: data_threads: '0' will not do"),
        ([], {"KVXFERD_LISTEN": "0.0.0.0:1"}, "KVXFERD_LISTEN: listen: anyone who reaches"),
        ([], {"KVXFERD_SOCKET": "/a\udcff"}, "KVXFERD_SOCKET: socket: "),
        ([], {"KVXFERD_CONFIG": "absent.yaml"}, "absent.yaml: No such file"),
        (["auth.tls_key_file=k"], {}, "--set: auth: TLS also needs"),
        (
            ["pool.host_byte=1"],
            {},
            "--set: pool.host_byte: unknown key; did you mean pool.host_bytes?",
        ),
        (["queue.keys=[1, 2]"], {}, "write a list as a,b,c"),
        (["affinity.cpus=3-1"], {}, "give a rising range"),
        (["checksums"], {}, "--set: write KEY=VALUE"),
    ],
)
def test_a_wrong_override_is_named(load, settings, variables, message):
    with pytest.raises(ConfigError) as caught:
        load("", *settings, **variables)
    assert message in str(caught.value)


def test_each_key_has_a_variable_of_its_own_and_kubernetes_own_are_left_alone():
    assert list(VARIABLES.values()) == list(KEYS)
    links = ("PORT", "SERVICE_HOST", "SERVICE_PORT", "PORT_7440_TCP_ADDR", "METRICS_SERVICE_PORT")
    source = ConfigSource(None, {f"KVXFERD_{name}": "tcp://10.0.0.1:1" for name in links})
    assert (source.load(), source.misspelt()) == (Config(), {})


def test_serve_and_status_take_overrides_and_a_private_daemon_takes_none(cluster, monkeypatch):
    monkeypatch.setenv("KVXFERD_SOCKET", path := str(cluster.folder / "s"))
    monkeypatch.setenv("KVXFERD_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("KVXFERD_LOG_LEVL", "debug")
    command = [sys.executable, "-m", "kvxferd"]
    flags = ["--set", "metrics.listen=127.0.0.1:0", "--set", "pool.host_bytes=2MiB"]
    options = {"cwd": cluster.folder, "text": True}
    with subprocess.Popen([*command, "serve", *flags], stderr=subprocess.PIPE, **options) as daemon:
        try:
            assert "did_you_mean=KVXFERD_LOG_LEVEL" in daemon.stderr.readline()
            assert f"ready socket={path} " in daemon.stderr.readline()
            assert "0B of 2.0MiB" in subprocess.check_output([*command, "status"], **options)
            with private_daemon() as private:
                assert os.path.exists(private.socket)
        finally:
            daemon.terminate()


def test_the_schema_and_the_reference_are_up_to_date():
    """If not, run configs/generate.py."""
    files = runpy.run_path(str(ROOT / "configs/generate.py"))["files"]()
    assert [path.name for path, text in files.items() if path.read_text() != text] == []
    SCHEMA.check_schema(SCHEMA.schema)


def test_the_schema_takes_the_examples_and_every_default():
    texts = [path.read_text() for path in (ROOT / "configs").rglob("*.yaml")]
    for key, field in KEYS.items():
        *section, name = key.split(".")
        line = f"{name}: {field.metadata.get('default', '')}"
        texts.append(f"{section[0]}:\n  {line}" if section else line)
    texts += ["affinity: {cpus: [0-3, 8]}\nqueue: {keys: 7}", "gate: {prefetch_share: 25%}\nlog:"]
    assert [e.message for text in texts for e in SCHEMA.iter_errors(yaml.safe_load(text))] == []


@pytest.mark.parametrize(
    "text",
    [
        "lisen: x",
        "gate: {load: true}",
        "transport: tpc",
        "data_threads: 0",
        "checksums: maybe",
        "pool: {host_bytes: 10Gb}",
        "stall_timeout_seconds: 0",
        "queue: {keys: [x]}",
        "metrics: 127.0.0.1:1",
    ],
)
def test_the_schema_and_the_daemon_refuse_the_same_mistakes(load, text):
    assert not SCHEMA.is_valid(yaml.safe_load(text))
    with pytest.raises(ConfigError):
        load(text)
