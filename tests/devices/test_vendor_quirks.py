"""What the vendors' libraries refuse, fail at late or do slowly, by their manuals and sources."""

import itertools
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.devices import late_accelerator
from support.kv import SOURCE, TARGET, TOKENS
from support.late_device.rig import PIECES, features_lacking, frame_of, noise, open_rig
from support.late_device.vendor import NEWEST
from support.reloading import reloader
from support.staged import Placement
from support.waiting import eventually, fail, settles, succeed

from kvxferd._cli.doctor import device_costs

on_a_gpu = pytest.mark.parametrize("unshared_device", ["cuda"], indirect=True)
on_an_npu = pytest.mark.parametrize("unshared_device", ["npu"], indirect=True)
ALIGNED = Placement(gaps={}, offset=0)
WAYS_TO_PIN = "register_both", "register_pinned", "register_mapped", "register_v1"


@on_an_npu
@pytest.mark.parametrize("works", WAYS_TO_PIN)
def test_an_npu_pins_in_whichever_way_works(unshared_device, works):
    refused = (way for way in WAYS_TO_PIN if way != works)
    with unshared_device.refusing(*refused), open_rig(unshared_device) as rig:
        rig.check_both_ways(PIECES["scattered"])
        assert features_lacking(rig) == []


@pytest.mark.parametrize(
    ("refused", "pieces", "feature", "cause"),
    [
        ("register", PIECES["scattered"], "pinning", "HostRegister"),
        ("batch", PIECES["scattered"], "batch_copies", "MemcpyBatchAsync"),
        ("pitched", [(0, 48, 3, 64)], "pitched_copies", "Memcpy2[dD]Async"),
        ("allocate", frame_of(4096), "packing", r"has no \d+ MiB of memory left"),
        ("launch", frame_of(4096), "packing", "cuLaunchKernel|aclnnIndexSelect"),
        ("kernel_writes", frame_of(4096), "packing", "gave wrong bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_costs_only_speed_and_is_named(unshared_device, refused, pieces, feature, cause):
    with unshared_device.refusing(refused), open_rig(unshared_device) as rig:
        rig.check_both_ways(pieces)
        ((found, why, fix),) = rig.opened.fallbacks()
    assert found == feature
    assert re.search(cause, why)
    assert fix.endswith(".")


def test_packing_that_is_refused_later_is_given_up(unshared_device):
    with open_rig(unshared_device) as rig, unshared_device.refusing("launch"):
        launches = unshared_device.growth("launch")
        rig.check_both_ways(frame_of(4096))
        assert (launches(), features_lacking(rig)) == (1, ["packing"])


@on_a_gpu
def test_a_kernel_that_does_not_load_is_told_to_the_operator(unshared_device, cluster, caplog):
    daemon = cluster.daemon()
    with unshared_device.refusing("module"):
        prefill = cluster.worker(daemon, unshared_device, placement=ALIGNED)
    decode = cluster.worker(daemon, name="decode")
    succeed(prefill.offer("r"), decode.fetch("r", prefill))
    decode.assert_holds(("r", TARGET, 0, TOKENS))
    daemon.await_metric("fallback_ranks", 1, feature="packing")
    for log in (caplog.text, daemon.log_path.read_text()):
        assert len(re.findall("cuModuleLoadData failed.*driver 530", log)) == 1


@on_an_npu
def test_small_pieces_that_an_npu_cannot_pack_are_named(unshared_device):
    with open_rig(unshared_device) as rig:
        rig.check_both_ways(PIECES["with scales"])
        assert features_lacking(rig) == []
        rig.check_both_ways(PIECES["pitched"])
        assert "not multiples of 32 bytes" in rig.opened.fallbacks()[0][1]


def test_a_cann_without_operators_or_task_queue_is_named():
    with late_accelerator(NEWEST["npu"], old=True) as device, open_rig(device) as rig:
        rig.check_both_ways(frame_of(4096))
        assert {"packing", "task_queue"} <= set(features_lacking(rig))


@on_a_gpu
def test_no_batch_gets_a_host_pointer_that_the_gpu_cannot_use(unshared_device):
    with unshared_device.refusing("host_pointers"), open_rig(unshared_device) as rig:
        rig.check_both_ways(PIECES["scattered"])
        assert features_lacking(rig) == ["batch_copies"]


@on_a_gpu
def test_a_batch_overlaps_compute_and_reads_only_the_host_in_any_order(unshared_device):
    with open_rig(unshared_device) as rig:
        counts = [unshared_device.growth(f"{kind}_batch") for kind in ("overlapping", "any_order")]
        rig.check_both_ways(PIECES["scattered"])
        assert [count() for count in counts] == [2, 1]


@pytest.mark.parametrize("piece_bytes", [256 << n for n in range(10)])
def test_a_frame_takes_four_calls_at_most_and_few_pieces_cross_the_bus(
    unshared_device, piece_bytes
):
    """The calls are those that queue work on the stream, with the event that ends the frame."""
    with open_rig(unshared_device) as rig:
        calls, pieces = unshared_device.growth("queued"), unshared_device.growth("piece")
        rig.check_both_ways(frame_of(piece_bytes))
        assert calls() <= 2 * 4
        assert pieces() <= 2 * (2 if piece_bytes <= 32 << 10 else 8)
        assert features_lacking(rig) == []


def test_large_pieces_are_copied_without_a_kernel(unshared_device):
    with open_rig(unshared_device) as rig:
        launches = unshared_device.growth("launch")
        rig.check_both_ways(frame_of(256 << 10, 3 << 20))
        assert launches() == 0


def test_a_copy_that_fails_late_does_not_count_as_done(unshared_device, cluster):
    daemon = cluster.daemon()
    prefill, decode = cluster.worker(daemon), cluster.worker(daemon, unshared_device, name="d")
    with unshared_device.refusing("copy_lands"):
        prefill.offer("r")
        fail("device", decode.fetch("r", prefill))
        decode.engine.close()
    assert unshared_device.controls.late_reset()


@on_an_npu
def test_a_failure_that_no_query_shows_ends_a_wait(unshared_device):
    device = unshared_device
    with open_rig(device) as rig, device.refusing("copy_lands", "failed_query"):
        with device.copies_stalled():
            rig.native.copy_to_host(rig.stream, rig.copies(PIECES["one"]))
            event = rig.native.record(rig.stream)
        with pytest.raises(RuntimeError, match="aclrtSynchronizeEvent failed"):
            event.wait(math.inf)
    assert device.controls.late_reset()


@on_an_npu
def test_waiting_for_an_npu_does_not_spin(unshared_device):
    spins = unshared_device.growth("spin")
    with open_rig(unshared_device) as rig, ThreadPoolExecutor() as pool:
        with unshared_device.copies_stalled():
            waiting = pool.submit(rig.native.record(rig.stream).wait, math.inf)
            settles(waiting.done, False)
        assert waiting.result(30)
    assert spins() == 0


@on_an_npu
def test_the_doctor_names_a_fallback_and_a_wait_that_spins(unshared_device, monkeypatch):
    with unshared_device.refusing("register"), open_rig(unshared_device) as rig:
        monkeypatch.setattr(device_costs, "_TELLING_SECONDS", 0)
        monkeypatch.setattr(time, "thread_time", itertools.count(step=1000).__next__)
        lacking, waiting = device_costs.examine(rig.opened, lambda: None)
    assert (lacking.verdict, waiting.verdict) == ("warn", "warn")
    assert "without pinned host memory: aclrtHostRegister failed" in lacking.text
    assert waiting.text.endswith("so waiting spins a core")


def test_the_copier_queues_its_next_batch_while_one_runs(unshared_device, cluster):
    daemon = cluster.daemon(staging={"ring_bytes": "16MiB"})
    prefill, decode = cluster.worker(daemon, unshared_device), cluster.worker(daemon, name="d")
    batches = unshared_device.growth("record")
    with unshared_device.copies_stalled():
        transfers = [t for r in "abcd" for t in (prefill.offer(r), decode.fetch(r, prefill))]
        eventually(lambda: daemon.metric("ring_used_bytes") >= 4 * (512 << 10) and batches())
        settles(lambda: batches() <= 2, True)
        finishing = batches()
        unshared_device.controls.late_release_copies()
        settles(batches, finishing + 2)
    succeed(*transfers)


def test_a_hook_records_one_event_and_waits_for_no_task_queue(unshared_device, cluster):
    device, daemon = unshared_device, cluster.daemon()
    prefill, decode = cluster.worker(daemon, device), cluster.worker(daemon, name="decode")
    out, into = prefill.send("r", blocks=SOURCE, tokens=TOKENS, slot=0), decode.fetch("r", prefill)
    device.synchronize()
    events, drains = device.growth("engine_record"), getattr(device.framework, "drains", 0)
    with prefill.step([(0, 0, TOKENS)]) as step:
        for layer in prefill.layers:
            prefill.write("r", SOURCE, layers=[layer])
            step.attention_start(layer, written=True)
    succeed(into, out)
    decode.assert_holds(("r", TARGET, 0, TOKENS))
    device.synchronize()
    assert getattr(device.framework, "drains", 0) == drains
    assert events() == len(prefill.layers) + 1


@on_a_gpu
def test_attention_costs_events_only_while_something_may_be_gated(unshared_device, cluster):
    def events_of_a_step(worker):
        with worker.step([(0, 0, TOKENS)]) as step:
            events = unshared_device.growth("engine_record")
            step.attention_start(0)
            step.attention_end(0)
            return events()

    daemon, with_a_pool = cluster.daemon(), cluster.daemon(pool={"host_bytes": "1MiB"})
    worker, reload = cluster.worker(daemon, unshared_device), reloader(daemon)
    assert events_of_a_step(worker) == 0
    reload(gate={"sends": True})
    assert events_of_a_step(worker) == 2
    reload()
    assert events_of_a_step(worker) == 0
    assert events_of_a_step(cluster.worker(with_a_pool, unshared_device)) == 2


@on_an_npu
def test_an_event_is_not_reached_while_it_is_in_the_task_queue(unshared_device):
    framework, data = unshared_device.framework, noise(4096)
    framework.submit_after_seconds = 60
    with open_rig(unshared_device) as rig:
        rig.opened.current_stream()
        unshared_device.write(rig.memory, 0, data)
        event = rig.engine_event()
        assert not event.wait(0.05)
        framework.drops_tasks = True
        dropped = rig.engine_event()
        framework.drain(0)
        assert event.wait(math.inf)
        assert unshared_device.read(rig.memory).startswith(data)
        with pytest.raises(RuntimeError, match="task queue has dropped"):
            dropped.wait(math.inf)
