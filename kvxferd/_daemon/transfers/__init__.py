"""Runs sends and receives on the data plane."""
