"""Pure logic that both the client and the daemon use: no socket, thread, device or clock."""
