"""Steps from an engine's attention metadata: their chunks, and their sends' block tables."""
