"""Logs, sockets, tasks and helper processes, for every part of the daemon."""
