"""The prefix pool's index, and how blocks lie in the pool and in a cluster store."""
