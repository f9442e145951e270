"""Frames on TCP connections, which every daemon speaks."""
