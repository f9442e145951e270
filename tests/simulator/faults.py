"""What goes wrong in one seed, and the reasons of failure that each fault excuses.

Each seed has only some kinds. With all of them at once, hardly a request would get far.
"""

import socket

from kvxferd._core.errors import Reason
from simulator.prefill import Send

_LOST = {Reason.PEER_LOST, Reason.UNREACHABLE}
_SILENT = {Reason.STALLED, Reason.TIMEOUT, *_LOST}
_SHARE_OF_A_TIMEOUT = 0.9  # a silence of up to this much must cost nothing


class Faults:
    def __init__(self, world, seconds):
        self.excused = set()
        self.excused_on_a_node = set()  # for saves and loads, which cross no network
        self.struck = False
        self._silences = []  # the seconds of each, of a daemon or the network
        self._engine_pause = None  # its seconds, its timeout, and what a longer one excuses
        self._stopping = self._flipped = False
        self._damaged_greeting_at = None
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
        for fault in (ending, self._pause_daemon, self._pause_engine, self._part, self._drop_rank):
            if rng.random() < 0.08:
                self.struck = True
                world.clock.after(rng.random() * seconds, fault)

    def heal(self):
        """Returns when every fault is over."""
        self._meddlings_left = self._preemptions_left = 0
        clock = self._world.clock
        while self._stopping or clock.now < self._over_at:
            clock.pass_time(max(self._over_at - clock.now, 0.01))
        silence = sum(self._silences)  # several count as one long one
        if self._damaged_greeting_at and silence:  # a paused dial waits that much longer for it
            over_at = self._damaged_greeting_at + self._world.config.stall_timeout_seconds + silence
            clock.pass_time(max(over_at - clock.now, 0))
        if silence > _SHARE_OF_A_TIMEOUT * self._world.config.heartbeat_timeout_seconds:
            self.excused |= _SILENT
        if self._engine_pause:
            seconds, timeout, reasons = self._engine_pause
            if seconds + silence > _SHARE_OF_A_TIMEOUT * timeout:
                self.excused_on_a_node |= reasons
        self.excused |= self.excused_on_a_node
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
            for transfer in list(rank.open.values()):
                if isinstance(transfer, Send):
                    rank.process.run(rank.restart, transfer)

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
        """As a proxy does. One such close does not pass for the peer's death."""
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
            self._damaged_greeting_at = self._world.clock.now
        self._flipped = True
        damaged = bytearray(data)
        damaged[self._rng.randrange(len(data))] ^= 1 << self._rng.randrange(8)
        return bytes(damaged)

    def _kill(self):
        self.excused |= _LOST
        self.excused_on_a_node.add(Reason.DAEMON_LOST)
        self._exit(self._rng.choice(self._world.hosts))

    def _shut_down(self):
        self.excused |= _LOST
        self.excused_on_a_node |= {Reason.SHUTDOWN, Reason.DAEMON_LOST}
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

    def _drop_rank(self):
        self.excused_on_a_node |= {Reason.DAEMON_LOST, Reason.ENGINE_LOST}
        rank = self._rng.choice(self._world.ranks)
        self._world.note("drop", rank=rank.name)
        if attachment := rank.attachment:
            attachment.daemon.process.run(attachment.drop)

    def _pause_daemon(self):
        config, daemon = (
            self._world.config,
            self._world.daemons[self._rng.choice(self._world.hosts)],
        )
        seconds = self._pause(daemon.process, daemon.host, config.heartbeat_timeout_seconds)
        self._silences.append(seconds)
        if seconds > _SHARE_OF_A_TIMEOUT * config.stall_timeout_seconds:
            self.excused_on_a_node |= {Reason.DAEMON_LOST, Reason.STALLED, Reason.TIMEOUT}

    def _pause_engine(self):
        config, rank = self._world.config, self._rng.choice(self._world.ranks)
        staged = rank.memory.ring is not None
        timeout = config.stall_timeout_seconds if staged else config.wait_timeout_seconds
        seconds = self._pause(rank.process, rank.name, timeout)
        self._engine_pause = seconds, timeout, {Reason.TIMEOUT, *[Reason.DEVICE] * staged}

    def _pause(self, process, name, timeout):
        seconds, now = self._silence(f"pause {name}", timeout), self._world.clock.now
        process.paused_at, process.paused_until = now, now + seconds
        return seconds

    def _part(self):
        seconds = self._silence("partition", self._world.config.heartbeat_timeout_seconds)
        self._silences.append(seconds)
        self._world.network.parted_until = self._world.clock.now + seconds

    def _silence(self, what, timeout):
        """Returns its seconds."""
        draw = self._rng.random
        share = self._rng.choice((0.02 * draw(), 0.2 * draw(), draw(), 1, 1 + 1.3 * draw()))
        seconds = self._lasts(share * _SHARE_OF_A_TIMEOUT * timeout)
        self._world.note(what, seconds=seconds)
        return seconds

    def _lasts(self, seconds):
        self._over_at = max(self._over_at, self._world.clock.now + seconds)
        return seconds
