"""Who may be a peer: credentials, and both ends of the handshake. See docs/security.md."""
