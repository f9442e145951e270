"""One-sided reads through the Transfer Engine of Mooncake. See docs/rdma.md."""
