"""Packing, on every device. The test device runs the CUDA kernel's source."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from core.test_plan import pool, rank_descs, streams
from support.late_device.rig import PIECES, SIZE, Frames, frame_of, noise, open_rig, runs_of, same
from support.shapes import random_dcp_pair, random_pair
from support.waiting import settles

from kvxferd import _native
from kvxferd._core.planner import part_between, template_between
from kvxferd._devices import CPU, describe


@pytest.fixture
def frames(device):
    with open_rig(device) as rig:
        yield Frames(rig)


def crc32c(data):
    packer, array = CPU.native.open_packer(0), np.frombuffer(data, np.uint8)
    packer.sum(array.ctypes.data, len(data), 0)
    return packer.checksum(0)


def gathered(content, pieces):
    return b"".join(content[at : at + size] for at, size in runs_of(pieces))


def check_checksum(frames, found, data):
    assert found == frames.checksum(data)
    assert found == crc32c(data) or _native.checksum_name(frames.rig.native) != "crc32c"


@pytest.mark.parametrize(
    ("name", "at"), [*((name, 64) for name in PIECES), ("heads", 3), ("mixed", 8), ("one", 13)]
)
def test_a_frame_is_packed_summed_and_unpacked_exactly(frames, name, at):
    rig, pieces = frames.rig, PIECES[name]
    content, copies = rig.fill(), frames.copies(pieces, at)
    size = len(expected := gathered(content, pieces))
    frames.write(0, b"<" * at)
    frames.write(at + size, b">" * 64)
    frames.packer.pack(copies, 255)
    assert same(frames.read(at, size), expected)
    assert (frames.read(0, at), frames.read(at + size, 64)) == (b"<" * at, b">" * 64)
    assert frames.checksum(expected, at) == frames.packer.checksum(255)
    check_checksum(frames, frames.packer.checksum(255), expected)

    frames.write(at, other := noise(SIZE, seed=2)[:size])
    frames.packer.unpack(copies)
    rig.finish()
    start = 0
    for place, length in runs_of(pieces):
        content[place : place + length] = other[start : (start := start + length)]
    assert same(rig.device.read(rig.memory), content)


@pytest.mark.parametrize("piece_bytes", [256, 4096, 32 << 10])
def test_a_staged_frame_is_packed_and_not_left_to_the_fallback(device, piece_bytes):
    with open_rig(device) as rig:
        rig.check_both_ways(frame_of(piece_bytes, SIZE // 2))
        causes = [cause for feature, cause, _ in rig.opened.fallbacks() if feature == "packing"]
    # Other tests give an NPU such pieces.
    assert [cause for cause in causes if "not multiples of" not in cause] == []


def test_a_stale_torn_or_reordered_frame_has_another_checksum(frames):
    data, old = noise(300_000), noise(300_000, seed=5)
    wrong = [old, data[:-32], data + bytes(32), bytes(len(data))]
    wrong += [data[:cut] + old[cut:] for cut in (4096, 150_000, len(data) - 1)]
    wrong += [data[n : 2 * n] + data[:n] + data[2 * n :] for n in (32, 256, 4096, 65536)]
    wrong += [data[:at] + bytes([data[at] ^ 128]) + data[at + 1 :] for at in (0, 77_779, 299_999)]
    assert len({frames.checksum(each) for each in (data, *wrong)}) == 1 + len(wrong)


def test_large_frames_of_many_copies_are_in_flight_together(device):
    """Together their tables are larger than the memory for those. The last needs several."""
    with open_rig(device) as rig:
        frames, content = Frames(rig, 8 << 20), rig.fill()
        pieces = frame_of(256, SIZE) * 2
        tables = [pieces[n:] + pieces[:n] for n in range(5)] + [frame_of(32, 1 << 19) * 3]
        for index, copies in enumerate([frames.copies(table) for table in tables]):
            frames.packer.pack(copies, index)
        rig.finish()
        found = [frames.packer.checksum(index) for index in range(len(tables))]
        assert len(set(found)) == len(tables)
        for index in (0, 4, 5):
            expected = gathered(content, tables[index])
            frames.write(0, expected[:SIZE])
            frames.write(SIZE, expected[SIZE:])
            frames.packer.sum(frames.memory.address, len(expected), 0)
            rig.finish()
            assert frames.packer.checksum(0) == found[index]


def test_a_table_is_not_reused_before_the_device_has_read_it(unshared_device):
    with open_rig(unshared_device) as rig, ThreadPoolExecutor() as threads:
        frames, content = Frames(rig), rig.fill()
        tables = [[(32 * n, 32, 40_000, 96)] for n in range(15)]
        if rig.device.kind == "cuda":  # whose table has an entry for each copy, and not each row
            tables = [[(at, size, 1, 0) for at, size in runs_of(t)] for t in tables[:6]]
        copies = [frames.copies(table) for table in tables]
        with unshared_device.copies_stalled():
            packing = threads.submit(list, map(frames.packer.pack, copies, range(len(copies))))
            settles(packing.done, False)
        packing.result(30)
        rig.finish()
        found = frames.packer.checksum(0)
        check_checksum(frames, found, gathered(content, tables[0]))


def test_a_frame_takes_pieces_of_several_allocations(frames):
    rig, device = frames.rig, frames.rig.device
    size = 5 << 30 if device.late else SIZE  # beyond any offset in 32 bits
    content, far = rig.fill(), device.allocate(size)
    end = describe(device.view(far, size - 4096, [4096], [1], "uint8")).address
    places = (end, 0), (end - size + 4096, 4096), (rig.address + 512, 8192)
    copies = [(frames.memory.address + at, address, 4096, 1, 0) for address, at in places]
    frames.write(0, data := noise(8192))
    frames.packer.unpack(copies[:2])
    frames.write(0, bytes(8192))
    frames.packer.pack(copies, 0)
    assert same(frames.read(0, 12288), data + content[512:4608])


@pytest.mark.parametrize("scale", [1, 32], ids=["bytes", "aligned"])
def test_the_planners_spans_move_as_its_own_test_has_them(frames, scale):
    """Random pairs of layouts, with `scale` bytes in place of each of theirs."""
    rig, moved = frames.rig, 0
    content = np.frombuffer(rig.fill(), np.uint8).reshape(-1, scale)
    for seed in range(12):
        rng = random.Random(seed)
        sending, receiving, _ = random_dcp_pair(rng) if seed % 3 else random_pair(rng, (1, 2, 4))
        tokens, receiver = rng.randint(1, 40), rng.choice(rank_descs(receiving))
        sender = next(s for s in rank_descs(sending) if part_between(s, receiver))
        part = part_between(sender, receiver)
        reads, read = place(rng, sending, sender, receiver, part, tokens, scale, tokens)
        writes, written = place(rng, receiving, receiver, sender, part, tokens, scale)
        frames.packer.pack(frames.copies(reads), 1)
        frames.packer.unpack(frames.copies(writes))
        rig.finish()
        frame = content[read]
        content[written] = frame
        assert same(rig.device.read(rig.memory), content.tobytes())
        check_checksum(frames, frames.packer.checksum(1), frame.tobytes())
        moved += len(frame)
    assert moved > 1000


def place(rng, shape, own, other, part, tokens, scale, *computed):
    """Lays the rank's blocks out in any order. Returns its plan as pieces, and as elements."""
    its_plan = template_between(own, other, part).plan(0, tokens, *computed)
    starts, end = {}, 0 if computed else SIZE // scale // 2
    for key, blocks in pool(shape, own, 0, tokens).items():
        count, size = blocks.shape
        starts[key] = end + size * np.array(rng.sample(range(count), count))
        end += count * size
    assert end * scale <= (SIZE // 2 if computed else SIZE)
    segments = (segment for kind in its_plan.layer_kinds for segment in its_plan.kinds[kind])
    pieces, elements = [], [np.zeros(0, int)]
    for (key, (entry, offset)), segment in zip(streams(own, its_plan, 40), segments, strict=True):
        elements.append(starts[key][entry] + offset)
        for span in segment.spans:
            for block, row in np.ndindex(span.blocks, span.rows):
                at = (
                    int(starts[key][span.first_block + block]) + span.offset + row * span.row_stride
                )
                pieces.append(
                    (at * scale, span.run_bytes * scale, span.runs, span.run_stride * scale)
                )
    return pieces, np.concatenate(elements)


def test_too_little_memory_and_a_wrong_index_are_named(late_device):
    with open_rig(late_device) as rig:
        with pytest.raises(
            RuntimeError, match=r"no 10485\d\d MiB of memory left\. Have the engine"
        ):
            _native.DeviceMemory(rig.native, 1 << 40)
        with pytest.raises(IndexError, match="no such checksum"):
            Frames(rig).packer.sum(rig.address, 64, 256)


@pytest.mark.parametrize("refused", ["allocate", "launch", "kernel_writes"])
def test_a_packer_that_cannot_work_says_why_and_keeps_nothing(unshared_device, refused):
    with open_rig(unshared_device) as rig, unshared_device.refusing(refused):
        made, freed = unshared_device.growth("allocate"), unshared_device.growth("free")
        with pytest.raises(RuntimeError, match=r".+\. (Have the engine|Report this)"):
            rig.native.open_packer(rig.stream)
        assert freed() == (0 if refused == "allocate" else made())


@pytest.mark.parametrize("piece_bytes", [256, 4096, 128 << 10])
def test_the_calls_for_a_frame_do_not_grow_with_its_pieces(unshared_device, piece_bytes):
    """Those that queue work on the stream, with the event that ends the frame."""
    with open_rig(unshared_device) as rig:
        frames, counts = Frames(rig), []
        copies = frames.copies(frame_of(piece_bytes, 2 << 20))
        frames.packer.pack(copies, 0)  # which may wait for the stream, to enlarge a workspace
        for call in (
            lambda: frames.packer.pack(copies, 0),
            lambda: frames.packer.sum(frames.memory.address, 2 << 20, 0),
            lambda: frames.packer.unpack(copies),
        ):
            calls = unshared_device.growth("queued")
            call()
            rig.finish()
            counts.append(calls())
        assert counts == {"cuda": [2, 2, 2], "npu": [5, 3, 3]}[rig.device.kind]
        assert rig.device.calls("create_argument") == rig.device.calls("destroy_argument")


def test_a_library_on_the_host_can_read_the_test_devices_frames(unshared_device):
    with open_rig(unshared_device) as rig:
        (frames := Frames(rig)).write(0, data := noise(4096))
        assert ctypes.string_at(frames.memory.address, len(data)) == data
