"""The engine ranks that are attached to this daemon, and their calls."""
