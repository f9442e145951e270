"""What runs in the daemon's helper processes. Only those load Mooncake or MemCache."""
