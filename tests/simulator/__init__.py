"""Runs production daemons on one thread, with a clock and a network that a seed decides."""
