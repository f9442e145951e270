"""The direct path in an engine: its ring in device memory, and the library that reads rings."""
