"""Shared memory: the receiving daemon copies straight from the cache of the sending engine."""
