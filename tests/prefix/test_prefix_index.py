"""The pool's index of its memory, as the daemon's saves, lookups and loads use it."""

import hashlib
import random

import pytest

from kvxferd import Layout, Rank, _native
from kvxferd._core import limits
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.prefix import hits
from kvxferd._core.protocol import client
from kvxferd._daemon.prefix import lookups, saves
from kvxferd._daemon.prefix.host import HostPool
from kvxferd._daemon.prefix.placements import Placement

LAYOUT = Layout.attention(layers=2, kv_heads=2, head_dim=16)
WIDE = Layout.attention(layers=2, kv_heads=2, head_dim=48)
ENTRY = 4096


def chain(name, length):
    return [hashlib.md5(f"{name}{depth}".encode()).digest() for depth in range(length)]


class Pool:
    """It records the largest slice of work, and the sum of all."""

    def __init__(self, entries):
        self.host = HostPool(0, lambda: None)  # with no memory behind its index
        self.host.index = self.index = _native.HostIndex(entries * ENTRY, limits.POOL_ENTRIES_MAX)
        self.longest = self.work = 0

    def run(self, work):
        while True:
            try:
                step = next(work)
            except StopIteration as end:
                return end.value
            self.longest, self.work = max(self.longest, step), self.work + step

    def placed(self, layout=LAYOUT, model="m"):
        (placement := Placement()).add(RankDescriptor(model, "n", Rank(), layout, 0, layout.layers))
        return placement

    def save(self, keys, first_block=0, slot=None, **engine):
        placement, blocks = self.placed(**engine), list(range(len(keys)))
        (desc,) = placement.ranks.values()
        call = client.Save(1, 0, b"".join(keys), blocks, first_block, slot, None, 0, [])
        spans = saves.spans_of(desc, call)
        (group,) = saves.groups_of_save(self.host, desc, placement.groups, frozenset(), call, spans)
        self.run(saves.reserve(self.host, [group], desc.engine, call))
        self.run(self.host.commit(group.local, group.reservation, lambda keys: None))
        self.run(self.host.release([group.reservation]))
        return group.reservation.keys

    def lookup(self, keys):
        return self.run(lookups.look_up(self.host, [], self.placed(), b"".join(keys))).host

    def held(self, keys):
        """Without using them."""
        places = self.run(self.host.find(self.placed().groups[0], b"".join(keys), False))
        return "".join("x" if place == hits.HERE else "." for place in places)


def test_the_least_recently_used_prefix_loses_its_tail_first():
    pool, a, b = Pool(6), chain("a", 3), chain("b", 3)
    pool.save(a)
    pool.save(b)
    assert pool.lookup(a) == 3
    pool.save(chain("c", 2))
    assert (pool.held(a), pool.held(b), pool.index.evictions) == ("xxx", "x..", 2)


@pytest.mark.parametrize("link", ["slot", "lookup"])
def test_a_later_chunk_goes_before_the_chunk_that_it_continues(link):
    pool, a = Pool(6), chain("a", 4)
    pool.save(a[:2], slot=1)
    pool.save(chain("b", 2), slot=2)
    if link == "lookup":
        pool.lookup(a)
    pool.save(a[2:], first_block=2, slot=1 if link == "slot" else 9)
    pool.save(chain("c", 3))
    assert pool.held(a) == "xxx."


def test_a_beginning_is_as_young_as_its_latest_continuation():
    pool, a, b = Pool(5), chain("a", 3), chain("b", 2)
    pool.save(a[:2], slot=1)
    pool.save(b, slot=2)
    pool.save(a[2:], first_block=2, slot=1)
    pool.save(chain("c", 4))
    assert (pool.held(a), pool.held(b)) == ("x..", "..")


@pytest.mark.parametrize("slot", [None, 0])
@pytest.mark.parametrize("room", [32, 35])
def test_a_prompt_larger_than_the_pool_keeps_its_beginning_however_it_is_chunked(slot, room):
    pool, a = Pool(room), chain("a", 80)
    for first in range(0, 80, 8):
        pool.save(a[first : first + 8], first, slot)
    assert pool.lookup(a) == room


def test_a_block_too_large_for_the_pool_evicts_nothing():
    pool = Pool(2)
    pool.save(chain("a", 2))
    assert pool.save(chain("b", 1), layout=WIDE) == 0
    assert pool.lookup(chain("a", 2)) == 2


def test_the_number_of_entries_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "POOL_ENTRIES_MAX", 3)
    pool = Pool(9)
    pool.save(chain("a", 2))
    assert (pool.save(chain("b", 5)), pool.index.entries) == (3, 3)


def test_the_longest_call_and_a_flush_go_in_slices():
    pool, keys = Pool(limits.KEYS_MAX), chain("a", limits.KEYS_MAX)
    assert pool.save(keys) == pool.lookup(keys) == limits.KEYS_MAX
    huge = Layout.attention(layers=512, kv_heads=64, head_dim=256)  # evicts 131,072 entries
    assert pool.save(keys[:1], layout=huge) == 1
    assert pool.lookup(keys) == limits.KEYS_MAX // 2
    assert pool.run(pool.host.flush("m")) == (limits.KEYS_MAX // 2 + 1, pool.index.size)
    assert (pool.index.used_bytes, pool.index.entries, pool.host.models()) == (0, 0, [])
    assert pool.longest <= 2 * limits.KEYS_PER_TURN


def test_scopes_that_have_emptied_are_forgotten():
    pool = Pool(2)
    for model in range(300):
        pool.save(chain("a", 1), model=str(model))
    assert pool.host.models() == ["298", "299"]
    assert len(pool.host._scopes) < 100


@pytest.mark.parametrize("seed", range(3))
def test_the_disks_index_agrees_with_a_dict(seed):
    """Enough keys that its small tables fill, wrap around and grow."""
    rng, index, known, digest = random.Random(seed), _native.DiskIndex(), {}, bytes(16)
    every, files = [rng.randbytes(16) for _ in range(120_000)], {}
    for file in range(1, 13):
        files[file] = keys = rng.sample(every, 30_000)
        assert index.add(file, digest, index.rows(digest, b"".join(keys), 0, 1), 1) == 0
        known = dict.fromkeys(keys, file) | known
        first = rng.randrange(30_000)
        rows = files[victim := rng.choice(list(files))][first : first + 15_000]
        gone = [key for key in rows if known.get(key) == victim and known.pop(key)]
        assert index.forget(victim, first, first + 15_000) == b"".join(gone)
    assert index.find(digest, b"".join(every))[0] == bytes(key in known for key in every)
    assert index.blocks == len(known)
    assert not any(index.find(b"another format..", b"".join(every))[0])
