"""Names a model's KV by its contents, for every adapter."""
