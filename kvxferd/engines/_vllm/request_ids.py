"""What vLLM's id for a request tells of the HTTP request that it came from.

vLLM calls the n-th sample "n_ID", and the n-th prompt of a completion "cmpl-ID-n". It adds a random
ending unless it is told not to.
"""

import re

_SAMPLE = re.compile(r"(\d+)_(.*)", re.DOTALL)
_PROMPT = re.compile(r"(?:\d+_)?(cmpl-.*?)-(\d{1,7})(?:-[0-9a-f]{8})?", re.DOTALL)
_ENDING = re.compile(r"-[0-9a-f]{8}\Z")


def first_sample(request_id: str) -> str | None:
    """The id of its prompt's first sample, if this is a later one."""
    match = _SAMPLE.fullmatch(request_id)
    return f"0_{match[2]}" if match and match[1].strip("0") else None


def of_samples(request_id: str) -> str | None:
    """What all samples of its prompt have in common, if there are several."""
    match = _SAMPLE.fullmatch(request_id)
    return match[2] if match else None


def prompt_number(request_id: str) -> int:
    match = _PROMPT.fullmatch(request_id)
    return int(match[2]) if match else 0


def of_prompts(request_id: str) -> str | None:
    """What all prompts of its list have in common, if it may be in one. A client can choose it."""
    match = _PROMPT.fullmatch(request_id)
    return match[1] if match else None


def external(request_id: str) -> str:
    """Its prompt's id, as a proxy that has set `X-Request-Id` expects it."""
    return _ENDING.sub("", of_samples(request_id) or request_id)
