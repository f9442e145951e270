"""TCP, on which two engines that both have a direct path read the KV from each other."""
