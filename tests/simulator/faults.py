"""What goes wrong in one seed, and the reasons of failure that each fault excuses.

Each seed has only some kinds. With all of them at once, hardly a request would get far.
"""

import socket

from kvxferd._core.errors import Reason

_LOST = {Reason.PEER_LOST, Reason.UNREACHABLE}
_SILENT = {Reason.STALLED, Reason.TIMEOUT, *_LOST}


class Faults:
    def __init__(self, world, seconds):
        self.excused = set()
        self.struck = False
        self._stopping = self._flipped = False
        self._over_at = world.clock.now + seconds
        self._world = world
        self._rng = rng = world.rng
        kinds = (self._reset, self._reset, self._swallow, self._close, self._flip)
        self._meddlings = rng.sample(kinds, rng.choice((0, 1, 1, 2)))
        self._preemptions_left = rng.choice((0, 0, 1, 2))
        self._meddlings_left = rng.randint(1, 6)
        self._odds = rng.choice((0.02, 0.05, 0.15))
        world.network.meddle = self._meddle
        ending = rng.choice((self._kill, self._shut_down))
        for fault in (ending, self._freeze, self._part, self._replace_rank):
            if rng.random() < 0.08:
                self.struck = True
                world.clock.after(rng.random() * seconds, fault)

    def heal(self):
        """Returns when every fault is over."""
        self._meddlings_left = self._preemptions_left = 0
        clock = self._world.clock
        while self._stopping or clock.now < self._over_at:
            clock.pass_time(max(self._over_at - clock.now, 0.01))
        # A death or a long silence may keep the link from resuming.
        if self._flipped and self.excused & {Reason.DAEMON_LOST, Reason.STALLED}:
            self.excused.add(Reason.CHECKSUM)

    def _meddle(self, end, data):
        if self._preemptions_left and data.startswith(b"KVX1") and self._rng.random() < 0.3:
            self._preemptions_left -= 1
            self._world.clock.after(0, self._preempt)
        if not (self._meddlings and self._meddlings_left) or self._rng.random() > self._odds:
            return data
        self._meddlings_left -= 1
        self.struck = True
        meddling = self._rng.choice(self._meddlings)
        self._world.note(meddling.__name__, to=end.peer_name, data=data[:60])
        if end.family == socket.AF_UNIX or self._is_greeting():
            self.excused |= _LOST
        return meddling(end, data)

    def _preempt(self):
        """While a frame is on its way, which a time drawn beforehand seldom hits."""
        for rank in self._world.prefill:
            for send in list(rank.open.values()):
                rank.restart(send)

    def _is_greeting(self):
        """At any other time, a TCP link must outlive a reset or a flipped bit."""
        world = self._world
        return (
            world.clock.now
            <= max(world.network.dialled_at, world.held_until()) + world.trip_seconds
        )

    def _reset(self, end, data):
        self._sever(end, "reset", 0)
        return data

    def _swallow(self, end, data):
        self._sever(end, "reset", 0.1)
        return data

    def _close(self, end, data):
        """As a proxy does. The source cannot tell that from its peer's death, and waits little."""
        self.excused |= _LOST
        self._sever(end, "hang_up", 0)
        return data

    def _sever(self, end, how, seconds_max):
        """Each end finds out at a time of its own."""
        clock = self._world.clock
        for side in (end, end.peer):
            side.severed = True
            seconds = self._lasts(self._rng.random() * seconds_max)
            clock.after(seconds + self._world.network.delay(), getattr(side, how))

    def _flip(self, end, data):
        if end.family == socket.AF_UNIX or not self._world.config.checksums:
            return data
        if self._is_greeting():  # which has no checksum
            self.excused |= {Reason.PROTOCOL, Reason.CHECKSUM, *_SILENT}
        self._flipped = True
        damaged = bytearray(data)
        damaged[self._rng.randrange(len(data))] ^= 1 << self._rng.randrange(8)
        return bytes(damaged)

    def _kill(self):
        self.excused |= {Reason.DAEMON_LOST, *_LOST}
        self._exit(self._rng.choice(self._world.hosts))

    def _shut_down(self):
        self.excused |= {Reason.SHUTDOWN, Reason.DAEMON_LOST, *_LOST}
        daemon = self._world.daemons[self._rng.choice(self._world.hosts)]
        self._world.note("stop", host=daemon.host)
        self._stopping = True
        daemon.process.run(daemon.process.create_task, self._stop(daemon))

    async def _stop(self, daemon):
        await daemon.shut_down()
        self._world.clock.after(0, self._exit, daemon.host)

    def _exit(self, host):
        self._stopping = False
        self._world.kill(host, self._lasts(self._rng.random() * 0.1))

    def _replace_rank(self):
        self.excused |= {Reason.DAEMON_LOST, Reason.ENGINE_LOST}
        rank = self._rng.choice(self._world.ranks)
        self._world.note("replace", rank=rank.name)
        rank.reconnect()

    def _freeze(self):
        daemon = self._world.daemons[self._rng.choice(self._world.hosts)]
        daemon.process.frozen_until = self._silence(f"freeze {daemon.host}")

    def _part(self):
        self._world.network.parted_until = self._silence("partition")

    def _silence(self, what):
        """Returns its end. One that is well within the heartbeat must cost nothing."""
        heartbeat = self._world.config.heartbeat_timeout_seconds
        seconds = self._lasts(
            self._rng.choice((0.02, 0.1, 0.2, 1, 2)) * self._rng.random() * heartbeat
        )
        if seconds > 0.2 * heartbeat:
            self.excused |= _SILENT
        self._world.note(what, seconds=seconds)
        return self._world.clock.now + seconds

    def _lasts(self, seconds):
        self._over_at = max(self._over_at, self._world.clock.now + seconds)
        return seconds
