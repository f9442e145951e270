"""`kvxferd bench`: how fast this installation is on this host."""
