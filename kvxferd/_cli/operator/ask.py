"""Asks a running daemon for something, over its Unix socket."""

import contextlib
from collections.abc import Iterator

from kvxferd._cli.errors import CommandError
from kvxferd._client.connection import dial, refusal
from kvxferd._core import checks
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol.framing import Grammar, Message, ProtocolError, Refused
from kvxferd._wire import Parser, encode

_TIMEOUT_SECONDS = 30.0


def ask(socket: str, call: Message, answers: Grammar = messages.TO_OPERATOR) -> Iterator[Message]:
    """The daemon's answers, for as long as the caller wants more."""
    parser = Parser(answers)
    try:
        with contextlib.closing(dial(socket)) as sock:
            sock.settimeout(_TIMEOUT_SECONDS)
            sock.sendall(encode(call))
            while data := sock.recv(1 << 20):
                parser.feed(data)
                for answer in parser.messages():
                    if isinstance(answer, Refused):
                        raise CommandError(f"the daemon refused: {refusal(answer)}")
                    yield answer
    except TimeoutError:
        raise CommandError(f"the daemon has not answered for {_TIMEOUT_SECONDS:g} s") from None
    except (OSError, ValueError, ProtocolError) as error:
        raise CommandError(error) from None
    raise CommandError("the daemon closed the connection")


def checked_text(name: str, value: str) -> str:
    try:
        return checks.text(name, value)
    except ValueError as error:
        raise CommandError(error) from None
