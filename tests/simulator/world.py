"""One seed: a cluster under load and faults, then healed, drained and judged."""

import dataclasses
import functools
import random
import re
import zlib

from kvxferd import Layout
from kvxferd import Rank as Position
from kvxferd._core import limits
from kvxferd._core.errors import Reason
from kvxferd._core.layout.layout import stage_layers
from kvxferd._core.layout.rank_descriptor import RankDescriptor
from kvxferd._core.prefix.entry_plan import entry_bytes
from kvxferd._daemon.config.keys import Config, DpConfig, GateConfig, PoolConfig, StagingConfig
from simulator import daemon
from simulator.clock import Clock
from simulator.decode import DecodeRank
from simulator.disk import Disks
from simulator.faults import Faults
from simulator.memory import Memory
from simulator.network import Network
from simulator.pool import Pool, Record
from simulator.prefill import PrefillRank
from simulator.requests import Requests

_SPLITS = ((1, 1),) * 14 + ((2, 1),) * 4 + ((1, 2), (1, 2), (2, 2), (4, 1))  # tp_size, pp_size
_KEYS_PER_TURN = limits.KEYS_PER_TURN
_REQUEST_COUNTS = (1, 1, 2, 2, 2, 3, 4)


class World:
    def __init__(self, seed, kernel):
        self.rng = rng = random.Random(seed)
        self.pool_rng = random.Random(f"pool {seed}")
        self.clock, self.kernel = Clock(), kernel
        self.disks = None
        self.notes = []
        kernel.reset(self.clock)
        lag_max, layer_max = (rng.choice((0.0002, 0.001, 0.004)) for _ in range(2))
        delay_max = rng.choice((0.001, 0.004, 0.008))
        self.lag = _delays(rng, lag_max)
        self.layer_seconds = _delays(rng, layer_max)
        self.trip_seconds = 2 * delay_max + 8 * lag_max
        self.request_seconds = 3 * delay_max + 5 * lag_max + 3 * layer_max
        window_bytes = rng.choice((1 << 30,) * 5 + (1000,))
        self.network = Network(kernel, rng, delay_max, window_bytes)
        daemon.redirect_to(self)
        self.daemons, self.ranks = {}, []
        self._lives = []

    def note(self, what, /, **fields):
        self.notes.append((self.clock.now, what, fields))

    def digest(self):
        """Differs if anything was done at another time, or in another order."""
        events = repr((self.notes, self.clock.events_run, self.rng.random()))
        return zlib.crc32(re.sub(r"/dev/shm/kvxferd-\w+", "", events).encode())  # a random name

    def run(self):
        self._populate()
        requests = Requests(self)
        faults = Faults(self, requests.add_some(self.rng.choice(_REQUEST_COUNTS)))
        self._drain()
        faults.heal()
        self.clock.pass_time(3 * self.trip_seconds)
        requests.judge(faults.excused)
        if self.pool:
            self.pool.judge(faults.excused_on_a_node)
            if faults.struck or self.rng.random() < 0.2 or self.disks:
                self.pool.prove(self._drain)
                self.clock.pass_time(self.trip_seconds)
        if faults.struck:
            last = requests.add("after healing", 0)
            self._drain()
            assert not last.reasons, f"{last} failed: {last.failures(last.reasons)[0]}"
            self.clock.pass_time(self.trip_seconds)
            if any(life.leftovers() for life in self.daemons.values()):  # for a link to resume
                self.clock.pass_time(self.config.heartbeat_timeout_seconds)
        for host, life in self.daemons.items():
            assert not (held := life.leftovers()), f"{host} still holds {held}"
            if Reason.PROTOCOL not in faults.excused:  # a damaged greeting is waited for
                assert not life.spare_connections(), f"{host} has connections of no link"

    def close(self):
        self.notes = []
        for life in self._lives:
            life.dismantle()
        if self.disks:
            self.disks.close()

    def kill(self, host, seconds):
        """Its successor starts so much later."""
        self.note("exit", host=host, seconds=seconds)
        self.kernel.kill(self.daemons[host].process)
        if self.disks:
            self.disks.close(host)
        for attachment in self.daemons[host].attachments:
            attachment.hang_up()
        self.clock.after(seconds, self._start, host)

    def held_until(self):
        """The end of the latest pause of a daemon, or partition."""
        return max(self.network.parted_until, *(life.process.paused_until for life in self._lives))

    def _drain(self):
        seconds = 2 * max(_REQUEST_COUNTS) * self.config.wait_timeout_seconds
        self.clock.run(seconds, until_idle=True)
        stuck = [
            (rank.name, *(handle.id for handle in rank.open)) for rank in self.ranks if rank.open
        ]
        assert not self.clock.pending, f"still open after {seconds} s: {stuck}"

    def _populate(self):
        rng = self.rng
        model = {"layers": 3, "kv_heads": 2, "head_dim": rng.choice((1, 2, 2, 2, 32))}
        shape = _blocks(rng, model)
        small = rng.random() < 0.4
        self.pool = Pool(self, small) if rng.random() < 0.3 else None
        limits.KEYS_PER_TURN = self.pool_rng.choice((_KEYS_PER_TURN, _KEYS_PER_TURN, 1, 2))
        if self.pool and self.pool_rng.random() < (0.7 if small else 0.2):
            self.disks = Disks(self, self.pool_rng)
        # Otherwise a call on the pool takes effect at once, and only evictions lose a block.
        self.pool_is_atomic = not self.disks and limits.KEYS_PER_TURN == _KEYS_PER_TURN
        self.shared_staging_shape = rng.choice((1, 2)), 32 * model["head_dim"]
        near = rng.choice((["a"], ["a"], ["a"], ["a", "c"]))
        far = rng.choice((["b"], ["b"], ["b"], ["b"], ["b", "d"], ["a", "b"]))
        splits = rng.choice(_SPLITS), rng.choice(_SPLITS)
        if crowded := rng.random() < 0.01:  # more links than a ring has slots for
            near, far, splits = ["a"], ["b", "d", "e", "f"], ((1, 1), (4, 1))
        sender = functools.partial(PrefillRank, external=rng.random() < 0.3)
        staged = crowded or rng.random() < 0.25
        self.prefill = self._engine("prefill", sender, shape, near, splits[0], staged)
        self.sources = list(dict.fromkeys(f"{rank.host}:1" for rank in self.prefill))
        shape, staged = rng.choice((shape, _blocks(rng, model))), rng.random() < 0.25
        self.decode = self._engine("decode", DecodeRank, shape, far, splits[1], staged)
        entry = max(entry_bytes(rank.memory.rank_desc.layout, 0) for rank in self.ranks)
        entries = 0 if self.pool is None else rng.randint(1, 6) if small else 64
        self.config = _config(rng, entries * entry)
        self.hosts = list(dict.fromkeys(rank.host for rank in self.ranks))
        for host in self.hosts:
            self._start(host)

    def _engine(self, name, make, shape, hosts, split, staged):
        rng, ranks, ring = self.rng, [], None
        if staged:
            ring = rng.choice((4, 4, 4, 24)), rng.choice((48, 128, 256)) * shape["head_dim"]
        late = staged and rng.random() < 0.7
        dp_size = 2 if rng.random() < (0.3 if staged else 0.03) else 1
        traits = rng.choice((None, None, "renamed")), rng.random() < 0.7
        for index, rank_desc in enumerate(_rank_descs(name, *split, dp_size, *traits, **shape)):
            host = hosts[index % len(hosts)]
            memory = Memory(len(self.ranks), rank_desc, shape, self.pool is not None, ring)
            rank = make(self, f"{name} {rank_desc.shard} on {host}", memory, late)
            rank.host = host
            self.ranks.append(rank)
            ranks.append(rank)
        self.note("engine", name=name, ring=ring, late=late, dp_size=dp_size, **shape)
        return ranks

    def _start(self, host):
        config, record = self.config, Record()
        if self.disks:
            config = dataclasses.replace(config, pool=self.disks.config(config.pool, host))
            record = self.daemons[host].record.after_restart() if host in self.daemons else record
        self.daemons[host] = life = daemon.Daemon(self, host, config, record)
        self._lives.append(life)
        for rank in self.ranks:
            if rank.host == host:
                rank.process.run(rank.find_daemon)


def _delays(rng, seconds_max):
    """Mostly short, so that a long one is overtaken by much."""
    draw = rng.random
    return lambda: seconds_max * draw() ** 3


def _blocks(rng, model):
    return {**model, "block_size": rng.choice((2, 3, 4)), "order": rng.choice(("NHD", "HND"))}


@functools.cache
def _rank_descs(name, tp_size, pp_size, dp_size, renamed, announces, **shape):
    layout = Layout.attention(dtype="float32", **shape)
    positions = [
        Position(tp, tp_size, pp, pp_size, 0, dp_size)
        for pp in range(pp_size)
        for tp in range(tp_size)
    ]
    stages = [(position, stage_layers(layout, position)) for position in positions]
    return [
        RankDescriptor(
            "m", name, at, layout, layers.start, len(layers), renamed, announces=announces
        )
        for at, layers in stages
    ]


def _config(rng, pool_bytes):
    gate = GateConfig(
        loads=rng.random() < 0.7,
        saves=rng.random() < 0.7,
        sends=rng.random() < 0.15,
        window_bytes=4096,
        prefetch_layers=rng.choice((0, 2)),
        deadline_seconds=0.01,
    )
    return Config(
        transport=rng.choice(("tcp",) * 5 + ("auto",)),
        checksums=rng.random() < 0.85,
        send_rate_bytes_per_second=rng.choice((0, 0, 0, 2_000_000)),
        connections_per_peer=rng.choice((1, 2, 2, 3)),
        data_threads=rng.choice((1, 2)),
        stall_timeout_seconds=1.4,
        wait_timeout_seconds=1.5,
        heartbeat_timeout_seconds=1.0,
        drain_timeout_seconds=rng.choice((0.0, 0.02)),
        gate=gate,
        pool=PoolConfig(pool_bytes, load_rate_bytes_per_second=rng.choice((0, 0, 0, 1_000_000))),
        staging=StagingConfig(shared_bytes=1 << 16),
        dp=DpConfig(rng.choice(("auto", "equal"))),
    )
