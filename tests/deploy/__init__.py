"""Tests of what is in deploy/, on the real programs that read it."""
