"""The prefix pool's tiers and index. They run in vLLM's environment; see docs/performance.md."""
