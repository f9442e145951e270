"""The daemon. It never imports the client or torch."""
