"""The parts of the vLLM connector. Importing any of them checks vLLM's release first."""

from importlib.metadata import version

from kvxferd.engines._vllm import releases

releases.check(version("vllm"))
