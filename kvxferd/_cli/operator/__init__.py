"""`kvxferd status`, `cancel` and `flush`, which call a running daemon."""
