"""What the daemon keeps for an attached rank: its memory, its thread and its signals."""
