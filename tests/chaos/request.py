"""What the router asks of both engines of one request."""

from dataclasses import dataclass

LAYERS = 3
TOKENS_MAX = 1200  # several frames in each layer


@dataclass
class Request:
    id: str
    number: int  # unlike the id it is never reused, and it chooses the KV
    source: str
    tokens: int  # that are sent
    wanted: int
    have: int
    written: int
    chunk: int  # tokens in a step
    tagged: bool
    timeout: float | None
    restart_at: int | None  # after so many layers of its steps

    @classmethod
    def random(cls, rng, id, number, source):
        def sometimes(share, value, otherwise=None):
            return value if rng.random() < share else otherwise

        tokens = rng.randint(1, sometimes(0.02, TOKENS_MAX, 100))
        wanted = sometimes(0.1, rng.randint(0, tokens), tokens)
        return cls(
            id=id,
            number=number,
            source=source,
            tokens=tokens,
            wanted=wanted,
            have=sometimes(0.2, rng.randint(0, wanted), 0),
            written=rng.choice([0, tokens, rng.randint(0, tokens)]),
            chunk=sometimes(0.3, rng.randint(tokens // 3 + 1, tokens + 1), tokens),
            tagged=sometimes(0.5, True, False),
            timeout=sometimes(0.02, rng.uniform(0.001, 0.05)),
            restart_at=sometimes(0.1, rng.randint(1, LAYERS)),
        )

    @property
    def options(self):
        return {"tag": self.number if self.tagged else None, "timeout": self.timeout}
