"""Real SGLang servers with a real model: `make bench-sglang`."""
