"""The YAML file: as people save it, and with the mistakes that they make."""

from pathlib import Path

import pytest

from kvxferd._core.address import Address
from kvxferd._daemon.config.file import ConfigError, load_config
from kvxferd._daemon.config.keys import Config

ROOT = Path(__file__).parents[2]
CLEAN = """\
listen: 127.0.0.1:7000
checksums: false
stall_timeout_seconds: 90
data_threads: 4
send_rate_bytes_per_second: 2147483648
queue:
  keys: [16, 17]
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "kvxferd.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


def test_the_clean_file(load):
    config = load(CLEAN)
    assert config.listen == Address("127.0.0.1", 7000)
    assert (config.checksums, config.stall_timeout_seconds, config.data_threads) == (False, 90, 4)
    assert (config.send_rate_bytes_per_second, config.queue.keys) == (2**31, (16, 17))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("90", '"90"').replace(": 4", ": '4'").replace("false", '"False"'),
        CLEAN.replace("2147483648", "2GiB"),
        CLEAN.replace("2147483648", "2 Gi").replace("90", "1.5min").replace("false", "off"),
        CLEAN.replace("2147483648", "2048MiB/s").replace("90", "9e1").replace(": 4", ": 4.0"),
        CLEAN.replace("2147483648", "2_147_483_648").replace("[16, 17]", "\n  - 0x10\n  - '17'"),
        CLEAN + "metrics:\npool: {}\nlog: ~\nadvertise: null\ntransport:\n",
        f"# a comment\n---\n{CLEAN}\n...\n",
        f"{CLEAN}---\n",
        CLEAN.replace("\n", "  \n").rstrip(),
    ],
)
def test_yaml_as_people_save_it_means_what_the_clean_file_does(load, saved):
    assert load(saved) == load(CLEAN)


def test_the_gates_units(load):
    gate = load("gate: {prefetch_share: 25%, stagger_seconds: 50us, window_bytes: 4MiB}").gate
    assert (gate.prefetch_share, gate.stagger_seconds, gate.window_bytes) == (0.25, 5e-5, 1 << 22)


@pytest.mark.parametrize("empty", ["", "# nothing\n", "---\n", "{}", b"\xef\xbb\xbf"])
def test_an_empty_file_gives_the_defaults(load, empty):
    assert load(empty) == Config()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nlisen: 127.0.0.1:1", ":2: lisen: unknown key; did you mean listen?"),
        ("stall-timeout: 3", ":1: stall-timeout: unknown key; did you mean stall_timeout_seconds?"),
        ("queue:\n  pth: /x", ":2: queue.pth: unknown key; did you mean path?"),
        ("queue:\npath: /x", ":2: path: unknown key; write `path:` indented under `queue:`"),
        ("log:\n  transport: tcp", ":2: log.transport: unknown key; it belongs at the top level"),
        ("xyzzy: 1", ":1: xyzzy: unknown key; use one of socket, socket_mode"),
        (
            "transport: tcp\n\ntransport: shm",
            ":3: transport: duplicate key; keep it here or on line 1",
        ),
        ("log:\n  level: info\n  level: info", ":3: log.level: duplicate key"),
        ("transport: tpc", ":1: transport: 'tpc' is not known; did you mean tcp?"),
        ("transport: mooncake", ":1: transport: Mooncake listens on every address"),
        ("mooncake: {protocol: tcp, devices: [mlx5_0]}", "mooncake.devices: only RDMA uses them"),
        ("mooncake: {devices: ['mlx5_0,mlx5_1']}", "give a list of devices"),
        ("mooncake: {host: 'node7:7440'}", "give a host, without a port"),
        ("mooncake: {staging_bytes: 1MiB}", "give 4MiB to 256MiB"),
        ("store: {kind: mooncake}", ":1: store.kind: mooncake also needs store.master"),
        ("store: {master: 'a:1'}", ":1: store.master: only one kind of store uses it"),
        ("store: {kind: memcache, config_file: /x}", "set pool.host_bytes"),
        ("store: {kind: mooncake, master: 'a:1'}\npool: {host_bytes: 1MiB}", "allow_open_ports"),
        ("store: {lookup_timeout_seconds: 1}", "give 0.001 to 0.2 seconds"),
        ("listen: 7440", ":1: listen: '7440' is not an address: write host:port"),
        ("listen: '::1:7440'", ":1: listen: '::1:7440' is not an address"),
        ("listen: [::1]:7440", "quote a value that starts with ["),
        ("listen: localhost:70000", "with a port up to 65535"),
        ("\nlisten: 0.0.0.0:7440", ":2: listen: anyone who reaches 0.0.0.0:7440 could fetch KV"),
        ("advertise: 0.0.0.0:7440", ":1: advertise: 0.0.0.0:7440 cannot be dialled"),
        ("stall_timeout_seconds: -1", ":1: stall_timeout_seconds: '-1' is not understood"),
        ("stall_timeout_seconds: 0", ":1: stall_timeout_seconds: 0 is out of range"),
        ("stall_timeout_seconds: .nan", "is not understood"),
        ("stall_timeout_seconds: 1,5", "is not understood"),
        ("send_rate_bytes_per_second: 10Gb", "'10Gb' is not understood; write bytes"),
        ("data_threads: 2.5", "give an integer from 1 to 256, or auto"),
        ("staging:\n  ring_bytes: 0", ":2: staging.ring_bytes: 0 is out of range; give 64KiB"),
        ("gate:\n  prefetch_share: 50", ":2: gate.prefetch_share: 50 is out of range; give 0 to 1"),
        ("gate:\n  stagger_seconds: 100", "give 0 to 1 seconds"),
        ("checksums: maybe", "write true or false"),
        ("socket: /" + "x" * 200, "give a path of 1 to 107 bytes"),
        ("socket: [a]", ":1: socket: expected a single value"),
        (
            "metrics: 127.0.0.1:9440",
            ":1: metrics: expected lines of `key: value`, such as `listen:",
        ),
        ("queue:\n  base_ids: 8002", ":2: queue.base_ids: it needs queue.scheme: custom_shift"),
        ("queue:\n  devices: [4, 5]", ":2: queue.devices: it needs queue.scheme: ftok_device"),
        ("- a\n- b", ":1: expected lines of `key: value`"),
        ("listen:\xa0localhost:1\ntransport: tcp", ":1: a no-break space"),
        ("queue:\n\tpath: /x", "use spaces, not tabs"),
        ("transport: tcp\n---\ntransport: shm", ":3: a second YAML document"),
        (b"# a\n# caf\xe9\n", "save the file as UTF-8"),
        ("a: " + "[" * 5000, "nested deeper than 16 levels"),
        pytest.param("#" * (2**20 + 1), "1048576 bytes at most", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_a_way_out(load, content, message):
    with pytest.raises(ConfigError, match=r"^\S+kvxferd\.yaml:") as caught:
        load(content)
    assert message in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")


def test_the_examples_can_run_side_by_side():
    prefill, decode = (load_config(ROOT / f"configs/{role}.yaml") for role in ("prefill", "decode"))
    assert prefill.socket != decode.socket
    assert len({prefill.listen, prefill.metrics.listen, decode.listen, decode.metrics.listen}) == 4


def test_the_cluster_examples_turn_their_extras_on():
    mooncake, memcache = (load_config(ROOT / f"configs/{n}.yaml") for n in ("mooncake", "memcache"))
    assert (mooncake.transport, mooncake.store.kind) == ("mooncake", "mooncake")
    assert memcache.store.kind == "memcache"
