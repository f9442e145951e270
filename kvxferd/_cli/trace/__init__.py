"""`kvxferd trace`: what a running daemon does, for Perfetto and as a picture."""
