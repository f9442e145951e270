"""Faults on real daemons and engines under verified load. docs/reliability.md describes it."""
