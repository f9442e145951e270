"""The direct path with slots in an accelerator's memory. The test device's is host memory, which
Mooncake's TCP reads. NIXL needs a real GPU."""

import contextlib
import logging
import re

import pytest
from support.devices import HARDWARE, Cpu, RealAccelerator, one_device
from support.kv import SOURCE, TARGET, TOKENS
from support.private_network import DIRECT, direct_over_tcp, network_for
from support.staged import Placement
from support.waiting import WAIT_SECONDS, fail, succeed

from kvxferd import Rank
from kvxferd._cli.doctor import paths
from kvxferd._daemon.config.keys import Config, DirectConfig, MooncakeConfig

WHOLE = ("r", TARGET, 0, TOKENS)
BYTES = TOKENS * 2048
only = {name: pytest.mark.parametrize("transport", [name], indirect=True) for name in DIRECT}


@pytest.fixture(scope="module", params=list(DIRECT))
def transport(request):
    with network_for(request.param):
        yield request.param


@pytest.fixture
def reachable(late_device, transport):
    """The device, if this library can read its memory."""
    on_a_gpu = isinstance(late_device, RealAccelerator) and late_device.kind == "cuda"
    if transport == "direct-nixl" and not on_a_gpu:
        pytest.skip(f"{HARDWARE}NIXL reads the memory of a real GPU only")
    return late_device


def came_directly(nodes):
    return nodes.far.growth("bytes_total", direction="receive", transport="direct")


@pytest.mark.parametrize(
    "placement", [Placement(), Placement("bhlptd", gaps={"t": 8})], ids=["blocks", "rows"]
)
def test_each_layer_leaves_after_its_event(late_device, reachable, nodes, placement):
    prefill, decode = (
        side(device=reachable, placement=placement) for side in (nodes.prefill, nodes.decode)
    )
    into, came = decode.fetch("r", prefill), came_directly(nodes)
    out = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, 0, TOKENS)]) as step:
        for layer in prefill.layers:
            prefill.write("r", SOURCE, layers=[layer])
            step.layer_written(layer)
            assert into.wait_layer(layer, WAIT_SECONDS)
    succeed(into, out)
    decode.assert_holds(WHOLE)
    assert came() == BYTES


def test_it_reshards_on_the_device(late_device, reachable, nodes):
    senders = [nodes.prefill(device=reachable, rank=Rank(tp, 2)) for tp in range(2)]
    decode, came = nodes.decode(device=reachable, shape={"order": "HND"}), came_directly(nodes)
    succeed(*(sender.offer("r") for sender in senders), decode.fetch("r", nodes.near))
    decode.assert_holds(WHOLE)
    assert came() == BYTES


def test_nothing_is_written_once_a_cancelled_receive_is_done(late_device, reachable, nodes):
    prefill, decode = nodes.prefill(device=reachable), nodes.decode(device=reachable)
    came = came_directly(nodes)
    succeed(prefill.offer("warm"), decode.fetch("warm", prefill))
    assert came() == BYTES
    for round in range(20):
        decode.reset()
        out, into = prefill.offer("r"), decode.fetch("r", prefill)
        into.wait(round * 0.0005)
        into.cancel()
        assert into.wait(WAIT_SECONDS)
        held = reachable.read(decode.memory)
        assert out.wait(WAIT_SECONDS)
        assert reachable.read(decode.memory) == held


@only["direct-mooncake"]
@pytest.mark.parametrize(
    ("refused", "said"),
    [("allocate", "lower direct.ring_bytes"), ("launch", "(cuLaunchKernel|aclnn.*) failed")],
)
def test_a_device_that_cannot_pack_stages(unshared_device, nodes, decode, caplog, refused, said):
    with unshared_device.refusing(refused), caplog.at_level(logging.WARNING, "kvxferd"):
        prefill = nodes.prefill(device=unshared_device)
        came = came_directly(nodes)
        succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(WHOLE)
    (message,) = (m for m in caplog.messages if "the direct path" in m)
    assert re.search(said, message)
    assert came() == 0


@only["direct-nixl"]
def test_memory_that_nixl_cannot_register_is_staged(unshared_device, nodes, decode, caplog):
    with caplog.at_level(logging.WARNING, "kvxferd"):
        prefill = nodes.prefill(device=unshared_device)
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(WHOLE)
    said = {"cuda": "NIXL cannot register", "npu": "set direct.library: mooncake"}
    (message,) = (m for m in caplog.messages if "the direct path" in m)
    assert said[unshared_device.kind] in message


@only["direct-mooncake"]
@one_device
def test_a_device_fault_fails_the_transfer(late_device, nodes, prefill):
    decode = nodes.decode(device=late_device)
    into, out = decode.fetch("r", prefill), prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0)
    with prefill.step([(0, 0, TOKENS)]) as step, contextlib.ExitStack() as stack:
        step.layer_written(0)
        assert into.wait_layer(0, WAIT_SECONDS)
        stack.enter_context(late_device.broken())
        step.layer_written(1)
        fail("device", into, out)


def doctors_config(transport, **direct):
    settings = direct_over_tcp(DIRECT[transport])["direct"] | {"ring_bytes": 32 << 20} | direct
    return Config(direct=DirectConfig(**settings), mooncake=MooncakeConfig(protocol="tcp"))


def test_doctor_names_the_path_and_its_rate(late_device, reachable, transport):
    verdict, text, _ = paths.measure(doctors_config(transport), reachable, "card")
    assert verdict == "ok"
    assert re.fullmatch(
        rf"a rank on card is direct through {DIRECT[transport]}: [\d.]+ GB/s.*", text
    )


@only["direct-nixl"]
def test_doctor_says_why_a_rank_is_staged(transport, monkeypatch):
    assert "is staged" in paths.measure(Config(), Cpu(), "cpu").text
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_99:1")
    verdict, text, fix = paths.measure(doctors_config(transport), Cpu(), "cpu")
    assert (verdict, "is staged" in text, "UCX_NET_DEVICES" in fix) == ("warn", True, True)
