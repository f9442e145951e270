"""The ways in which KV crosses a link. base.py is the interface, and each folder is one way."""
