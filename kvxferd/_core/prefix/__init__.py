"""What counts as a hit in the prefix pool, and how blocks lie in its memory and in its tiers."""
