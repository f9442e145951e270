"""A rank's device, and the production device copier and timeline that follow it."""

from functools import partial

from kvxferd import _native
from simulator import _threads
from simulator.clock import Pipe
from simulator.process import Thread

_CPU = _native.open_cpu()


class Device:
    """The CPU, or one that does its work long after the engine has queued it. That one goes on
    while the engine is paused, though no thread then follows it."""

    def __init__(self, world, process, memory, late, after_copies):
        self.native = _threads.open_late_device() if late else _CPU
        self.device_copier = None
        self._stream = Pipe(world.clock, world.layer_seconds) if late else None
        self._rng, self._process, self._memory = world.rng, process, memory
        self._after_copies = after_copies
        self._turns_queued = 0

    def current_stream(self):
        return 0

    def fallbacks(self):
        return []

    def start_timeline(self, device, device_progress):
        self._timeline = _native.Timeline(device, device_progress)
        return self._timeline

    def start_device_copier(self, control_table, device_progress):
        memory = self._memory
        if memory.ring is not None:
            self.device_copier = _native.DeviceCopier(
                self.native, control_table, device_progress, memory.ring, memory.tensors
            )
            for to_device in (False, True):
                pump = _threads.Pump(self.device_copier, to_device)
                Thread(self._process, pump.watch_doorbell(), partial(self._copy, pump, to_device))
        return self.device_copier

    def queue(self, action, *arguments):
        """On the engine's stream."""
        if self._stream is None:
            action(*arguments)
        else:
            self.follow()
            self._stream.put(action, *arguments)

    def follow(self):
        """Call after the client may have recorded events."""
        if self._stream is not None:
            count = _threads.timeline_backlog(self._timeline) - self._turns_queued
            if count:
                self._turns_queued += count
                self._stream.put(self._process.run, self._reach_events, count)

    def _reach_events(self, count):
        self._turns_queued -= count
        for _ in range(count):
            _threads.timeline_turn(self._timeline)

    def _copy(self, pump, to_device):
        busy = pump.turn(self._rng.random() < 0.4)
        if to_device:
            self._after_copies()
        return 0 if busy else None
