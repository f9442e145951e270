"""Benchmarks on real vLLM servers. They run in vLLM's environment: make bench-vllm."""
