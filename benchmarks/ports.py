"""Ports for servers that must be told theirs, and that bind it only seconds later."""

import collections
import contextlib
import secrets
import socket

# Below those that Linux gives out for port 0, or another server could get one meanwhile.
_PORTS = range(20000, 32768)
_claims = collections.deque[socket.socket]()
_CLAIMS_KEPT = 64


def free_port() -> int:
    """An abstract socket's name keeps other processes that ask here from the same port."""
    for _ in range(1000):
        port, claim = secrets.choice(_PORTS), socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError), socket.socket() as probe:
            claim.bind(f"\0kvxferd-test-port-{port}")
            probe.bind(("127.0.0.1", port))
            _claims.append(claim)
            if len(_claims) > _CLAIMS_KEPT:
                _claims.popleft().close()
            return port
        claim.close()
    raise RuntimeError(f"no port in {_PORTS} is free")
