"""What lies behind the pool's memory: the node's disk, and a cluster store."""
