"""The `kvxferd` command."""
