"""One seed: a cluster under load and faults, then healed, drained and judged."""

import functools
import random
import zlib

from kvxferd import Layout
from kvxferd import Rank as Position
from kvxferd._core.errors import Reason
from kvxferd._core.layout import stage_layers
from kvxferd._core.party import Party
from kvxferd._daemon.config import Config, DpConfig, GateConfig
from simulator import daemon
from simulator.clock import Clock
from simulator.decode import DecodeRank
from simulator.faults import Faults
from simulator.memory import Memory
from simulator.network import Network
from simulator.prefill import PrefillRank
from simulator.requests import Requests

_SPLITS = ((1, 1),) * 14 + ((2, 1),) * 4 + ((1, 2), (1, 2), (2, 2), (4, 1))  # tp_size, pp_size
_REQUEST_COUNTS = (1, 1, 2, 2, 2, 3, 4)


class World:
    def __init__(self, seed, kernel):
        self.rng = rng = random.Random(seed)
        self.clock, self.kernel = Clock(), kernel
        self.notes = []
        self.open_count = 0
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
        self.config = _config(rng)
        self.daemons, self.ranks = {}, []
        self._lives, self._homes = [], {}

    def note(self, what, **fields):
        self.notes.append((self.clock.now, what, fields))

    def digest(self):
        """Differs if anything was done at another time, or in another order."""
        return zlib.crc32(repr((self.notes, self.clock.events_run, self.rng.random())).encode())

    def run(self):
        self._populate()
        requests = Requests(self)
        faults = Faults(self, requests.add_some(self.rng.choice(_REQUEST_COUNTS)))
        self._drain()
        faults.heal()
        self.clock.pass_time(3 * self.trip_seconds)
        requests.judge(faults.excused)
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

    def kill(self, host, seconds):
        """Its successor starts so much later."""
        self.note("exit", host=host, seconds=seconds)
        self.kernel.kill(self.daemons[host].process)
        noticed = self.lag()
        for rank in self._homes[host]:
            self.clock.after(noticed, rank.lose_daemon)
        self.clock.after(max(seconds, noticed), self._start, host)

    def held_until(self):
        """The end of the latest freeze or partition."""
        return max(self.network.parted_until, *(life.process.frozen_until for life in self._lives))

    def _drain(self):
        seconds = 2 * max(_REQUEST_COUNTS) * self.config.wait_timeout_seconds
        self.clock.run(seconds, until=lambda: not self.open_count)
        stuck = [(rank.name, *rank.open) for rank in self.ranks if rank.open]
        assert not stuck, f"still open after {seconds} s: {stuck}"

    def _populate(self):
        rng = self.rng
        model = {"layers": 3, "kv_heads": 2, "head_dim": rng.choice((1, 2, 2, 2, 32))}
        shape = _blocks(rng, model)
        near = rng.choice((["a"], ["a"], ["a"], ["a", "c"]))
        far = rng.choice((["b"], ["b"], ["b"], ["b"], ["b", "d"], ["a", "b"]))
        sender = functools.partial(PrefillRank, external=rng.random() < 0.3)
        self.prefill = self._engine("prefill", sender, shape, near)
        self.sources = [f"{host}:1" for host in self._homes]
        self.decode = self._engine(
            "decode", DecodeRank, rng.choice((shape, _blocks(rng, model))), far
        )
        self.hosts = list(self._homes)
        for host in self.hosts:
            self._start(host)

    def _engine(self, name, make, shape, hosts):
        ranks = []
        for index, party in enumerate(_parties(name, *self.rng.choice(_SPLITS), **shape)):
            host = hosts[index % len(hosts)]
            rank = make(
                self, f"{name} {party.shard} on {host}", Memory(len(self.ranks), party, shape)
            )
            self._homes.setdefault(host, []).append(rank)
            self.ranks.append(rank)
            ranks.append(rank)
        return ranks

    def _start(self, host):
        self.daemons[host] = life = daemon.Daemon(self, host, self.config)
        self._lives.append(life)
        for rank in self._homes[host]:
            rank.connect(life)


def _delays(rng, seconds_max):
    """Mostly short, so that a long one is overtaken by much."""
    draw = rng.random
    return lambda: seconds_max * draw() ** 3


def _blocks(rng, model):
    return {**model, "block_size": rng.choice((2, 3, 4)), "order": rng.choice(("NHD", "HND"))}


@functools.cache
def _parties(name, tp_size, pp_size, **shape):
    layout = Layout.attention(dtype="float32", **shape)
    positions = [
        Position(tp, tp_size, pp, pp_size) for pp in range(pp_size) for tp in range(tp_size)
    ]
    stages = [(position, stage_layers(layout, position)) for position in positions]
    return [Party("m", name, at, layout, layers.start, len(layers)) for at, layers in stages]


def _config(rng):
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
        gate=GateConfig(sends=rng.random() < 0.15, window_bytes=4096, deadline_seconds=0.01),
        dp=DpConfig(rng.choice(("auto", "equal"))),
    )
