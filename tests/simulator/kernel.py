"""Descriptors, and the system calls that a daemon's Python and C++ make on them."""

import array
import errno
import itertools
import os
import select
import socket

from simulator import _threads
from simulator.process import DataThread


class Bell:
    """An eventfd or a timerfd."""

    error = 0

    def __init__(self):
        self.watchers = {}
        self.due = None

    def readable(self):
        return False  # each ring is an event of its own

    def release(self):
        pass


class Kernel:
    """The one object that the native library calls, so it outlives a seed."""

    def __init__(self):
        # Never used again, since a past seed's objects may close theirs late.
        self._fds = itertools.count(_threads.FIRST_FD)
        self.reset(None)

    def reset(self, clock):
        self.clock = clock
        self.current = None  # the process that is running
        self.files = {}
        self.sleepers = {}  # what to call, by the address of a futex
        self.queues = {}  # what takes a message, by the id of a SysV queue
        self._owners = {}

    def open(self, file, owner=None):
        fd = next(self._fds)
        self.files[fd], self._owners[fd] = file, owner or self.current
        return fd

    def held_by(self, process):
        return {fd: self.files[fd] for fd, owner in self._owners.items() if owner is process}

    def kill(self, process):
        process.alive = False
        for fd in self.held_by(process):
            self.close(fd)

    # For system_calls.cpp. An error is a negative errno.

    def dup(self, fd):
        self.files[fd].references += 1
        return self.open(self.files[fd])

    def close(self, fd):
        if file := self.files.pop(fd, None):
            del self._owners[fd]
            file.watchers.pop(fd, None)
            file.release()
        return 0

    def eventfd(self):
        return self.open(Bell())

    def ring(self, fd):
        if bell := self.files.get(fd):
            for watcher in bell.watchers.values():
                watcher(select.EPOLLIN)
        return 0

    def ring_at(self, fd, when):
        """An earlier setting still rings, which only costs the thread a round."""
        if self.files[fd].due != when:
            self.files[fd].due = when
            self.clock.at(when, self.ring, fd)
        return 0

    def futex_wake(self, address):
        if wake := self.sleepers.get(address):
            wake()
        return 0

    def msgsnd(self, queue, message):
        return self.queues[queue](message)

    def epoll_create(self):
        fd = self.open(None)
        self.files[fd] = DataThread(self.current, fd)
        return fd

    def epoll_add(self, epoll, fd, interest, data):
        self.files[epoll].add(fd, self.files[fd], interest, data)
        return 0

    def epoll_remove(self, epoll, fd):
        self.files[epoll].remove(fd)
        return 0

    def send(self, fd, data):
        return self.files[fd].send_some(data)

    def recv(self, fd, size):
        return self.files[fd].receive(size)


class Socket:
    """As much of socket.socket as the daemon uses."""

    def __init__(self, kernel, fileno):
        self._kernel, self._fd, self._end = kernel, fileno, kernel.files[fileno]
        self.family = self._end.family

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def fileno(self):
        return self._fd

    def close(self):
        self._kernel.close(self._fd)

    def detach(self):
        fd, self._fd = self._fd, -1
        return fd

    def shutdown(self, how):
        self._end.finish()

    def getpeername(self):
        return self._end.peer_name

    def setblocking(self, blocking):
        pass

    def setsockopt(self, level, option, value):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_LINGER):
            self._end.resets_on_close = any(value)

    def getsockopt(self, level, option, size):
        assert option == socket.SO_PEERCRED
        return array.array("I", [0, os.geteuid(), 0]).tobytes()

    def send(self, data, flags=0):
        return _checked(self._end.send(bytes(data)))

    def sendmsg(self, buffers, rights, flags):
        sent = self.send(buffers[0])
        for _, _, fds in rights:  # they come early, which a Wire cannot tell
            self._end.peer.take_fds(map(os.dup, fds))
        return sent

    def recvmsg(self, size, space, flags):
        data = _checked(self._end.receive(size))
        fds, self._end.fds = self._end.fds, []
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        return data, rights, 0, None


def _checked(result):
    if isinstance(result, int) and result < 0:
        raise OSError(-result, errno.errorcode[-result])
    return result
