"""Stream connections between daemons. Each keeps its own order, and overtakes the others."""

import errno
import os
import select
import socket

from simulator.clock import Pipe
from simulator.kernel import Socket


class End:
    """One end of a connection, with Linux's rules for closes and resets."""

    def __init__(self, network, family, peer_name):
        self.family, self.peer_name = family, peer_name
        self.peer = None
        self.references = 1
        self.watchers = {}
        self.fds = []
        self.error = 0  # the next call reports it, once
        self.sent_bytes = 0
        self.severed = False  # nothing that it sends arrives any more
        self.resets_on_close = False
        self._network = network
        self._pipe = Pipe(network.clock, network.new_path())
        self._inbox = bytearray()
        self._unread_bytes = 0  # of those that it has sent
        self._finished = self._ended = self._reset = False

    def readable(self):
        return bool(self._inbox) or self._ended

    def send_some(self, data):
        room = self._network.window_bytes - self._unread_bytes
        return self.send(data[:room]) if room > 0 or self._reset else -errno.EAGAIN

    def send(self, data):
        if self._reset or self._finished:
            return -(self._take_error() or errno.EPIPE)
        self._transmit(self.peer._arrive, self._network.meddle(self, data))
        self.sent_bytes += len(data)
        self._unread_bytes += len(data)
        return len(data)

    def receive(self, size):
        if not self._inbox:
            return -self._take_error() or (b"" if self._ended else -errno.EAGAIN)
        data = bytes(self._inbox[:size])
        del self._inbox[:size]
        was_full = self.peer._unread_bytes >= self._network.window_bytes
        self.peer._unread_bytes -= len(data)
        if was_full:
            self.peer._notify(select.EPOLLOUT)
        return data

    def take_fds(self, fds):
        self.fds.extend(fds)
        while self.fds and not self.references:
            os.close(self.fds.pop())

    def finish(self):
        if not self._finished:
            self._finished = True
            self._transmit(self.peer.hang_up)

    def release(self):
        self.references -= 1
        if self.references:
            return
        self.take_fds(())
        if self._inbox or self.resets_on_close:
            self._transmit(self.peer.reset)
        else:
            self.finish()

    def hang_up(self):
        self._ended = True
        self._notify(select.EPOLLIN)

    def reset(self):
        if not self._reset:
            self.error = 0 if self._ended else errno.ECONNRESET
            self._reset = self._ended = True
            self._notify(select.EPOLLIN | select.EPOLLOUT | select.EPOLLERR)

    def _arrive(self, data):
        if not self.references:
            self._transmit(self.peer.reset)
        elif not self._ended:
            self._inbox += data
            self._notify(select.EPOLLIN)

    def _transmit(self, action, *arguments):
        if not self.severed:
            held = self._network.parted_until if self.family != socket.AF_UNIX else 0.0
            self._pipe.put(action, *arguments, not_before=held)

    def _take_error(self):
        error, self.error = self.error, 0
        return error

    def _notify(self, events):
        for watcher in self.watchers.values():
            watcher(events)


class Network:
    def __init__(self, kernel, rng, delay_max, window_bytes):
        self.clock = kernel.clock
        self.window_bytes = window_bytes  # of a data connection
        self.meddle = lambda end, data: data
        self.parted_until = 0.0
        self.dialled_at = 0.0
        self.listeners = {}  # by address: a process, and what it does with a new socket
        self._kernel = kernel
        self._draw = rng.random
        self._delay_max = delay_max

    def delay(self):
        return self._delay_max * self._draw() ** 3

    def new_path(self):
        """The delays of one direction of a connection. Some are always slow."""
        draw, seconds = self._draw, self._delay_max * (1 if self._draw() < 0.4 else 0.05)
        return lambda: seconds * draw()

    def stop_listening(self, process):
        self.listeners = {at: door for at, door in self.listeners.items() if door[0] is not process}

    async def dial(self, family, where):
        caller = self._kernel.current
        answered = caller.create_future()
        when = max(self.clock.now + self.delay(), self.parted_until)
        caller.call_at(when, lambda: answered.done() or answered.set_result(None))
        await answered
        self.dialled_at = self.clock.now
        process, adopt = self.listeners.get(where, (None, None))
        if process is None or not process.alive:
            raise ConnectionRefusedError
        near, far = End(self, family, where), End(self, family, ("caller", 1))
        near.peer, far.peer = far, near
        process.wake(adopt, Socket(self._kernel, self._kernel.open(far, process)))
        return Socket(self._kernel, self._kernel.open(near))

    async def dial_tcp(self, address):
        return await self.dial(socket.AF_INET, tuple(address))
