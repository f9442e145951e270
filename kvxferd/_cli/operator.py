"""Asks a running daemon for something, over its Unix socket. Also `kvxferd flush`."""

import contextlib
from collections.abc import Iterator

from kvxferd._cli.main import CommandError
from kvxferd._client.connection import dial, refusal
from kvxferd._core import checks
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol.framing import (
    Grammar,
    Message,
    Parser,
    ProtocolError,
    Refused,
    encode,
    unexpected,
)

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
                for answer in parser:
                    if isinstance(answer, Refused):
                        raise CommandError(f"the daemon refused: {refusal(answer)}")
                    yield answer
    except TimeoutError:
        raise CommandError(f"the daemon has not answered for {_TIMEOUT_SECONDS:g} s") from None
    except (OSError, ValueError, ProtocolError) as error:
        raise CommandError(error) from None
    raise CommandError("the daemon closed the connection")


def run_flush(socket: str, model: str) -> None:
    try:
        call = messages.Flush(messages.OPERATOR_VERSIONS, checks.text("--model", model))
    except ValueError as error:
        raise CommandError(error) from None
    answer = next(ask(socket, call))
    if not isinstance(answer, messages.Flushed):
        raise CommandError(unexpected(answer))
    print(f"Flushed {answer.blocks} blocks ({answer.size / 2**20:.1f} MiB) of {model!r}.")
    for renamed in answer.renamed:
        print(f"That includes {renamed!r}, whose former name it is.")
    if not answer.blocks:
        others = ", ".join(map(repr, answer.other_models))
        print(f"The pool holds blocks of {others}." if others else "The pool is empty, or off.")
