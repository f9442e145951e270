"""The parts of the transformers adapter."""
