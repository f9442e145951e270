"""Runs a command in this process, which saves the start of an interpreter."""

import contextlib
import io
import re
import signal

from kvxferd._cli.main import main


def run(*arguments):
    """Its exit status, and all that it printed, with single spaces."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = main([str(argument) for argument in arguments])
    except SystemExit as error:
        status = error.code
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status, re.sub(" +", " ", output.buffer.getvalue().decode())
