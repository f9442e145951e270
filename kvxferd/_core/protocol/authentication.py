"""The messages with which two daemons authenticate a connection, and the proofs in them.

They come between a first `hello` and the `hello` or `join` that says what the connection is for.
"""

import hashlib
import hmac
from typing import Annotated, NamedTuple

from msgspec import Meta

from kvxferd._core.protocol.framing import Grammar, Message, Name, Refused

TLS, SECRET, NONE = "tls", "secret", "none"
SECRETS_MAX = 4
NONCE_BYTES = 32

_Nonce = Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]


class Challenge(Message):
    method: Name
    nonce: _Nonce


class Response(Message):
    """One proof for each of the dialler's secrets, so that any secret in common will do."""

    nonce: _Nonce
    proofs: Annotated[list[bytes], Meta(max_length=SECRETS_MAX)]


class Proof(Message):
    proof: bytes


class Secured(Message):
    """The first message each way inside TLS."""

    local: bool


GRAMMAR = Grammar(Challenge | Response | Proof | Secured | Refused, 16 << 10)


class Exchange(NamedTuple):
    """What a proof is bound to. It is then good for no other connection, kind of socket or role."""

    offered: tuple[str, ...]
    local: bool
    challenge: bytes
    response: bytes

    def proof(self, secret: bytes, role: str) -> bytes:
        label = f"kvxferd {role} {'local' if self.local else 'tcp'} {','.join(self.offered)}"
        return hmac.digest(secret, label.encode() + self.challenge + self.response, hashlib.sha256)

    def secret_behind(
        self, proofs: list[bytes], role: str, secrets: tuple[bytes, ...]
    ) -> bytes | None:
        for secret in secrets:
            expected = self.proof(secret, role)
            if any(hmac.compare_digest(expected, proof) for proof in proofs):
                return secret
        return None
