"""vLLM tells a connector nothing of the objects that make it, but they are on the call stack."""

import inspect
from typing import Any


def calling(kind: type) -> Any:
    """The nearest object of that class with a method under way, or None."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
