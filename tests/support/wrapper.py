"""Starts the Python processes of a test through another command."""

import contextlib
import shlex
import sys

import pytest


@contextlib.contextmanager
def python_behind(folder, *command):
    """Inside the block, a new Python process is the last argument of this command."""
    wrapper = folder / "python"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*command, sys.executable])} "$@"\n')
    wrapper.chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", str(wrapper))
        yield
