"""`kvxferd flush`: drops a model's blocks from the prefix pool."""

from kvxferd._cli.errors import CommandError
from kvxferd._cli.operator.ask import ask, checked_text
from kvxferd._core.protocol import operator as messages
from kvxferd._core.protocol.framing import unexpected


def run_flush(socket: str, model: str) -> None:
    call = messages.Flush(messages.OPERATOR_VERSIONS, checked_text("--model", model))
    answer = next(each for each in ask(socket, call) if not isinstance(each, messages.Flushing))
    if not isinstance(answer, messages.Flushed):
        raise CommandError(unexpected(answer))
    print(f"Flushed {answer.blocks} blocks ({answer.size / 2**20:.1f} MiB) of {model!r}.")
    if answer.disk_blocks:
        print(f"Removed {answer.disk_blocks} of its blocks from the disk tier.")
    for renamed in answer.renamed:
        print(f"That includes {renamed!r}, whose former name it is.")
    if not (answer.blocks or answer.disk_blocks):
        others = ", ".join(map(repr, answer.other_models))
        print(f"The pool holds blocks of {others}." if others else "The pool is empty, or off.")
