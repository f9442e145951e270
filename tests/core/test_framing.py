"""The lengths and checksums around control messages, as docs/protocol.md gives them."""

import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvxferd import _native
from kvxferd._core.protocol.framing import DamagedError, Grammar, ProtocolError, Refused
from kvxferd._wire import Parser

GRAMMAR = Grammar(Refused, bytes_max=100)
BODY = b'{"type":"refused","detail":"no"}'


def framed(body, checked):
    length = struct.pack("<I", len(body))
    return length + struct.pack("<II", zlib.crc32(length), zlib.crc32(body)) * checked + body


def messages_in(data, checked):
    parser = Parser(GRAMMAR)
    if checked:
        parser.expect_checksums()
    parser.feed(bytes(data))
    return list(parser.messages())


@given(st.lists(st.binary(max_size=100)), st.booleans(), st.integers(1, 300))
def test_bodies_come_back_however_the_bytes_are_cut(bodies, checked, step):
    writer = _native.MessageWriter(data := bytearray(), encode=bytes)
    writer.checked = checked
    for body in bodies:
        writer.write(body)
    assert data == b"".join(framed(body, checked) for body in bodies)
    splitter, found = _native.MessageSplitter(100), []
    splitter.checked = checked
    for at in range(0, len(data), step):
        splitter.feed(bytes(data[at : at + step]))
        found += iter(splitter.take, None)
    assert found == bodies


def test_a_message_may_turn_checksums_on_for_those_that_came_with_it():
    parser = Parser(GRAMMAR)
    parser.feed(framed(BODY, False) + framed(BODY, True))
    messages = parser.messages()
    assert next(messages) == Refused("no")
    parser.expect_checksums()
    assert list(messages) == [Refused("no")]


def test_any_flipped_bit_is_found():
    data = framed(BODY, True)
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedError):
            messages_in(damaged, checked=True)


@pytest.mark.parametrize("checked", [False, True])
def test_a_length_over_the_limit_is_refused_before_its_body_comes(checked):
    assert messages_in(framed(BODY.ljust(100), checked), checked) == [Refused("no")]
    with pytest.raises(ProtocolError, match="101 bytes is over the limit of 100"):
        messages_in(framed(BODY.ljust(101), checked)[:-101], checked)


@pytest.mark.parametrize("body", [b"", b"{", BODY.replace(b"no", b"\xff"), b'{"type":"ping"}'])
def test_a_body_that_is_no_message_is_refused(body):
    with pytest.raises(ProtocolError, match="malformed"):
        messages_in(framed(body, False), checked=False)
