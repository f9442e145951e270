"""The daemon's helper processes. Only these load Mooncake or MemCache."""
