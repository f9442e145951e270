"""What operators see: metrics, probes, status and traces."""
