"""`make bench`: kvxferd beside NIXL, Mooncake and plain C. docs/performance.md has the method."""
