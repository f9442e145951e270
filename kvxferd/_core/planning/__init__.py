"""Which bytes go from which rank to which, and where they lie in the blocks."""
