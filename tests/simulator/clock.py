"""Simulated time, and the one queue of events that everything runs from."""

import heapq
import itertools

from simulator import _threads


class Clock:
    def __init__(self):
        self.now = 1000.0
        self.events_run = 0
        self.pending = 0  # calls and transfers that the seed has to wait for
        self._events = []
        self._order = itertools.count()
        _threads.set_clock(self.now)

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, seconds, until_idle=False):
        events, end = self._events, self.now + seconds
        while events and events[0][0] <= end and (self.pending or not until_idle):
            when, _, action, arguments = heapq.heappop(events)
            if when > self.now:
                self.now = when
                _threads.set_clock(when)
            self.events_run += 1
            action(*arguments)

    def pass_time(self, seconds):
        end = self.now + seconds
        self.run(seconds)
        self.now = end
        _threads.set_clock(end)


class Pipe:
    """Delays each thing that goes through it, and keeps their order."""

    def __init__(self, clock, delay):
        self._clock = clock
        self._delay = delay
        self._last = 0.0

    def put(self, action, *arguments, not_before=0.0):
        clock = self._clock
        self._last = when = max(self._last, not_before, clock.now + self._delay())
        heapq.heappush(clock._events, (when, next(clock._order), action, arguments))
