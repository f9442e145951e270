"""Counts work, where a test must not time it."""

import sys


def lines_run(action):
    """The lines of Python that this thread runs, each pass of a loop included."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count
