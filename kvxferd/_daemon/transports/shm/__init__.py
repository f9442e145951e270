"""Shared memory: the receiving daemon copies straight from the pool of the sending engine."""
