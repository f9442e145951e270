"""A control connection over a real socket: its handlers, its descriptors and its replay log."""

import asyncio
import os
import socket
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.waiting import LIMIT

from kvxferd import _native
from kvxferd._core.errors import Reason
from kvxferd._core.protocol.framing import Ping, ProtocolError, Refused, reject
from kvxferd._core.protocol.peer import FROM_RECEIVER, Ack, Shared
from kvxferd._daemon.runtime.channel import Channel
from kvxferd._wire import Wire, encode

ACKS = [Ack(number) for number in range(1, 101)]  # several runs of them


class Pair:
    """A channel, and the other end of its socket."""

    def __init__(self):
        ours, theirs = socket.socketpair()
        self.heard, self.failures = [], []
        self.channel = Channel(ours, FROM_RECEIVER, self.heard.append, self._broken)
        self.other = Wire(theirs, FROM_RECEIVER)

    def arrive(self, *messages, then=b""):
        """In one read."""
        self.other.socket.sendall(b"".join(map(encode, messages)) + then)
        self.channel.catch_up()

    async def sent(self, count):
        found = []
        while len(found) < count:
            await asyncio.sleep(0)
            self.other.read()
            found += self.other.messages()
        return found

    def _broken(self, failure):
        self.failures.append(failure)
        self.channel.close()


def with_pair(test):
    async def run():
        pair = Pair()
        try:
            await asyncio.wait_for(test(pair), LIMIT)
        finally:
            pair.other.close()
            if hasattr(pair, "channel"):
                pair.channel.close()

    return lambda: asyncio.run(run())


@with_pair
async def test_each_message_goes_to_the_handler_of_its_type_in_order(pair):
    pair.channel.handle({Ack: lambda ack: pair.heard.append(ack.transfer)}, pair.heard.append)
    pair.arrive(*ACKS[:50], Ping(), *ACKS[50:])
    assert pair.heard == [*range(1, 51), Ping(), *range(51, 101)]


@with_pair
async def test_new_handlers_get_what_came_with_the_message_that_set_them(pair):
    def switch(_):
        pair.channel.handle({}, pair.heard.append)
        pair.channel.on_heard = lambda: pair.heard.append("heard")

    pair.channel.handle({Ping: switch}, reject)
    pair.arrive(Ping(), Ping(), Ack(1))
    assert pair.heard == ["heard", Ping(), Ack(1)]


@with_pair
async def test_nothing_is_handled_after_a_handler_has_closed_the_channel(pair):
    pair.channel.handle({Ping: lambda _: pair.channel.close()}, pair.heard.append)
    pair.arrive(Ack(1), Ping(), Ack(2), then=b"\xff" * 4)
    assert (pair.heard, pair.failures) == ([Ack(1)], [])


@with_pair
async def test_what_came_before_a_bad_message_counts(pair):
    pair.arrive(*ACKS[:40], then=b"\1\0\0\0{")
    assert pair.heard == ACKS[:40]
    assert [failure.reason for failure in pair.failures] == [Reason.PROTOCOL]


@with_pair
async def test_a_handlers_refusal_breaks_the_channel(pair):
    pair.channel.handle({Ack: pair.heard.append}, reject)
    pair.arrive(Ack(1), Ping(), Ack(2))
    assert pair.heard == [Ack(1)]
    assert [failure.detail for failure in pair.failures] == ["a ping message was not expected here"]


@with_pair
async def test_each_turns_messages_go_out_and_none_after_the_finish(pair):
    for some in ACKS[:1], ACKS[1:]:
        for ack in some:
            pair.channel.send(ack)
        assert await pair.sent(len(some)) == some
    pair.channel.finish()
    pair.channel.send(Ping())
    assert pair.channel.wire.unsent_bytes == 0


@with_pair
async def test_a_closed_channel_is_freed_while_a_rank_still_holds_its_send(pair):
    send, channel = pair.channel.send, weakref.ref(pair.channel)
    pair.channel.close()
    del pair.channel
    assert channel() is None
    send(Ping())


@with_pair
async def test_a_replay_log_counts_what_is_heard_but_for_the_kinds_it_leaves_out(pair):
    pair.channel.replay_log = log = _native.ReplayLog([Ping])
    pair.arrive(Ping())
    assert not log.has_news
    pair.arrive(*ACKS, Ping(), Shared(1))
    assert (log.has_news, log.report(), log.has_news) == (True, 101, False)


@with_pair
async def test_a_replay_log_repeats_exactly_what_was_not_heard(pair):
    log, wire = _native.ReplayLog([]), pair.channel.wire
    for ack in ACKS[:4]:
        log.say(ack, wire.writer)
    assert await pair.sent(4) == ACKS[:4]
    log.confirm(1)
    log.interrupt()
    log.say(ACKS[4], wire.writer)
    assert (wire.unsent_bytes, log.unconfirmed) == (0, 4)
    for count in (0, 6):
        with pytest.raises(ValueError, match="never sent, or lost"):
            log.resume(count)
    assert not log.live
    assert log.resume(3) == ACKS[3:5]
    assert log.live


class Narrow(socket.socket):
    """Takes a few bytes at a time."""

    def sendmsg(self, buffers, *others):
        return super().sendmsg([buffers[0][: self.most]], *others)


@given(st.lists(st.integers(0, 4), max_size=12), st.integers(7, 200), st.integers(1, 5))
def test_descriptors_come_with_their_messages_however_the_writes_are_cut(counts, most, each):
    ours, theirs = socket.socketpair()
    sender, receiver = (
        Wire(Narrow(fileno=ours.detach()), FROM_RECEIVER),
        Wire(theirs, FROM_RECEIVER),
    )
    sender.socket.most = most
    files = [[os.memfd_create("test") for _ in range(count)] for count in counts]
    came = []
    for number, fds in enumerate(files, 1):
        sender.queue(Shared(number), fds)
        if number % each == 0 or number == len(files):
            assert sender.flush()
            while receiver.read():
                for message in receiver.messages():
                    came.append([receiver.take_fd() for _ in files[message.share - 1]])
    assert [[os.fstat(fd).st_ino for fd in fds] for fds in came] == [
        [os.fstat(fd).st_ino for fd in fds] for fds in files
    ]
    for fds in files + came:
        for fd in fds:
            os.close(fd)
    sender.close()
    receiver.close()


def test_a_message_that_cannot_be_encoded_leaves_no_descriptor_for_the_next():
    sender, receiver = (Wire(sock, FROM_RECEIVER) for sock in socket.socketpair())
    with pytest.raises(UnicodeEncodeError):
        sender.queue(Refused("\ud800"), [sender.socket.fileno()])
    sender.queue(Ping())
    assert sender.flush()
    assert receiver.read()
    assert list(receiver.messages()) == [Ping()]
    with pytest.raises(ProtocolError, match="without its descriptor"):
        receiver.take_fd()
    sender.close()
    receiver.close()


def test_a_wire_closes_while_a_send_holds_its_bytes_as_in_a_forked_child():
    class Forking(socket.socket):
        def sendmsg(self, buffers, *others):
            with memoryview(buffers[0]):
                wire.close()
            raise BlockingIOError

    wire = Wire(Forking(socket.AF_UNIX), FROM_RECEIVER)
    wire.queue(Ping())
    wire.flush()
    assert (wire.socket.fileno(), wire.unsent_bytes) == (-1, 0)
