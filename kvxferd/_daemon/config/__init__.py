"""The daemon's settings, and how they are read."""
