"""A process: an asyncio loop and native threads, whose turns the clock gives out."""

import asyncio
import select
from collections import deque


class Handle:
    """Unlike asyncio's, it lets an exception end the seed."""

    __slots__ = ("_arguments", "_callback", "_when")

    def __init__(self, callback, arguments, when=0.0):
        self._callback, self._arguments, self._when = callback, arguments, when

    def cancel(self):
        self._callback = self._arguments = None

    def when(self):
        return self._when

    def run(self):
        if self._callback is not None:
            self._callback(*self._arguments)


class Process(asyncio.AbstractEventLoop):
    def __init__(self, kernel, lag, has_loop=True):
        self.alive = True
        self.paused_at = self.paused_until = 0.0
        self._kernel = kernel
        self._clock = kernel.clock
        self._lag = lag
        self._has_loop = has_loop  # an engine has none, nor any descriptor
        self._ready = deque()
        self._readers = {}
        self._due = False

    def run(self, action, *arguments):
        """As one of its threads: not while it is paused, and never once it is dead."""
        if not self.alive:
            return
        if self._clock.now <= self.paused_until:
            self._clock.at(self.paused_until + 1e-9, self.run, action, *arguments)
            return
        if self._has_loop and self._kernel.current is not self:
            self.enter()
        action(*arguments)

    def enter(self):
        self._kernel.current = self
        asyncio._set_running_loop(self)

    def wake(self, action, *arguments):
        self._clock.after(self._lag(), self.run, action, *arguments)

    def _turn(self):
        self._due = False
        for _ in range(len(self._ready)):
            self._ready.popleft().run()

    def _soon(self, handle):
        self._ready.append(handle)
        if not self._due:
            self._due = True
            self.wake(self._turn)
        return handle

    def _read(self, fd):
        if reader := self._readers.get(fd):
            file, callback = reader
            callback()
            if fd in self._readers and file.readable():
                self.call_soon(self._read, fd)

    # What the daemon asks of a loop.

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *arguments, context=None):
        return self._soon(Handle(callback, arguments))

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._clock.now + delay, callback, *arguments)

    def call_at(self, when, callback, *arguments, context=None):
        handle = Handle(callback, arguments, when)
        self._clock.at(when, self.run, handle.run)
        return handle

    def add_reader(self, fd, callback):
        file = self._kernel.files[fd]
        self._readers[fd] = file, callback
        file.watchers[fd] = lambda events: (
            events & select.EPOLLIN and self.call_soon(self._read, fd)
        )
        if file.readable():
            self.call_soon(self._read, fd)

    def remove_reader(self, fd):
        if reader := self._readers.pop(fd, None):
            reader[0].watchers.pop(fd, None)

    def remove_writer(self, fd):
        pass  # a control connection takes all that it is given

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def run_in_executor(self, executor, function, *arguments):
        """Only page tables are filled in this way, so it is left undone."""
        future = self.create_future()
        future.set_result(None)
        return future

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """A task has died of an exception that nobody awaited."""
        if "exception" in context and self.alive:
            self._clock.after(0, _raise, context["exception"])


def _raise(error):
    raise error


class DataThread:
    """The epoll set of one native Worker, and that worker's turns."""

    def __init__(self, process, fd):
        self._process = process
        self._fd = fd
        self.watchers = {}
        self._turn = None  # takes the ready events, and returns whether there is more to do
        self._ready = {}
        self._due = False

    def add(self, fd, file, interest, data):
        def watcher(events):
            if events := events & (interest | select.EPOLLERR):
                self._ready[fd] = data, events | self._ready.get(fd, (0, 0))[1]
                self._wake()

        file.watchers[fd] = watcher
        if file.error:
            watcher(select.EPOLLERR)

    def remove(self, fd):
        self._ready.pop(fd, None)

    def start(self, turn):
        self._turn = turn
        self._wake()

    def _wake(self):
        if not self._due:
            self._due = True
            self._process.wake(self._run)

    def _run(self):
        ready, self._ready, self._due = list(self._ready.values()), {}, False
        if self._turn(self._fd, ready):
            self._wake()

    def release(self):
        pass


class Thread:
    """A native thread that sleeps on a futex. A turn returns when the next is due, or None."""

    def __init__(self, process, futex, turn):
        self._process = process
        self._turn = turn
        self._timer = None
        self._due = False
        process._kernel.sleepers[futex] = self.wake

    def wake(self):
        if not self._due:
            self._due = True
            self._process.wake(self._run)

    def _run(self):
        self._due = False
        if self._timer is not None:
            self._timer.cancel()
        if (due := self._turn()) is None:
            return
        if due <= self._process.time():
            self.wake()
        else:
            self._timer = self._process.call_at(due + 1e-6, self._run)
