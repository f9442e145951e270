"""What the parts of one daemon have in common."""

import itertools

from kvxferd import _native
from kvxferd._core.transfer.lifecycle import Timeouts
from kvxferd._daemon.config.keys import Config, GateConfig
from kvxferd._daemon.fabric import Fabric
from kvxferd._daemon.observe.metrics import Metrics
from kvxferd._daemon.observe.outcomes import Outcomes
from kvxferd._daemon.peers.auth.credentials import Credentials
from kvxferd._daemon.ranks.own_queues import OwnQueues
from kvxferd._daemon.runtime.affinity import chosen_cpus, threads_on


class Node:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.credentials = Credentials(config)
        self.timeouts = Timeouts(config.stall_timeout_seconds, config.wait_timeout_seconds)
        self.heartbeat_seconds = min(config.heartbeat_timeout_seconds, config.stall_timeout_seconds)
        self.tick_seconds = min(min(self.timeouts) / 10, self.heartbeat_seconds / 20, 0.25)
        self.own_queues = OwnQueues(config.socket)
        self.gate_rules = _gate_rules(config.gate)
        self.data_plane = _native.DataPlane(
            config.send_rate_bytes_per_second,
            config.pool.load_rate_bytes_per_second,
            config.dp.sizing == "auto",
        )
        self.cpus = chosen_cpus(config)
        with threads_on(self.cpus):
            self.workers = _native.Workers(config.data_threads)
        self.fabric: Fabric | None = None  # once it has started
        self.why_no_fabric = ""
        self.metrics = Metrics()
        self.outcomes = Outcomes()
        self.ids = itertools.count(1)  # of transfers, links and attached ranks; none is used twice

    def reconfigure(self, config: Config) -> None:
        """Only keys that a reload may change can differ. The others are read as they are needed."""
        self.config, self.gate_rules = config, _gate_rules(config.gate)
        self.data_plane.set_rates(
            config.send_rate_bytes_per_second, config.pool.load_rate_bytes_per_second
        )


def _gate_rules(gate: GateConfig) -> _native.GateRules:
    return _native.GateRules(
        (gate.loads, gate.saves, gate.sends),
        gate.window_bytes,
        gate.prefetch_layers,
        gate.prefetch_share,
        gate.stagger_seconds,
        gate.deadline_seconds,
    )
