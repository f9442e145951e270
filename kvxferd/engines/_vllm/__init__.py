"""The parts of the vLLM connector. Importing any of them checks vLLM's version first."""

from importlib.metadata import version

_SERIES = "0.35"  # the scheduler's state is no stable interface, so each series is checked anew

if not (_found := version("vllm")).startswith(f"{_SERIES}."):
    raise ImportError(
        f"kvxferd's connector needs vLLM {_SERIES}, and this is {_found}: "
        f"pip install 'vllm=={_SERIES}.*'"
    )
