"""What an engine calls. It never imports the daemon."""
