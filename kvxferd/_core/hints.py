"""What an adapter gives `Step._hints`, as in native/bindings/hints.h."""

WRITTEN, ATTENTION_START, ATTENTION_END = 1, 2, 4
HINTS_PER_LAYER = 8
