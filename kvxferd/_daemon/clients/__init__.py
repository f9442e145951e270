"""The connections from engines: how a rank attaches, and what it may ask for."""
