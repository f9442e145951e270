"""The prefix pool and its tiers."""
