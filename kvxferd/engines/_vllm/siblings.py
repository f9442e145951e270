"""The samples and prompts of one HTTP request share its params, and a transfer serves one of them.

vLLM calls the n-th sample "n_ID", and the n-th prompt "cmpl-ID-n", with a random ending or none.
Its reply has the params of whichever sample of the first prompt ends last.
"""

import hashlib
import re
import secrets

_SAMPLE = re.compile(r"(\d+)_(.*)", re.DOTALL)
_PROMPT = re.compile(r"(?:\d+_)?cmpl-.*?-(\d{1,7})(?:-[0-9a-f]{8})?", re.DOTALL)


def is_later_prompt(request_id: str) -> bool:
    match = _PROMPT.fullmatch(request_id)
    return bool(match and match[1].strip("0"))


def first_sample(request_id: str) -> str | None:
    """The id of its prompt's first sample, if this is a later one."""
    match = _SAMPLE.fullmatch(request_id)
    return f"0_{match[2]}" if match and match[1].strip("0") else None


def new_transfer_id(request_id: str) -> str:
    """The same for all samples of a prompt, which may run on different DP ranks."""
    if match := _SAMPLE.fullmatch(request_id):
        return hashlib.sha256(match[2].encode()).hexdigest()[:32]
    return secrets.token_hex(16)
