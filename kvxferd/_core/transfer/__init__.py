"""The state machines of sends and receives."""
