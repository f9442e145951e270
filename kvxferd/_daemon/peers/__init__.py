"""The links to other daemons."""
