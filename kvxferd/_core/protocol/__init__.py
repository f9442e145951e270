"""The control messages. docs/protocol.md is the reference."""
