"""Checks on the operators' arguments. Each raises ValueError with the argument's name."""

from collections.abc import Sequence
from typing import Any

import torch

from kvxferd._core import checks, limits

Lengths = Sequence[int] | torch.Tensor

SEQUENCES_MAX = 1 << 16


def tensor(name: str, value: Any, axes: Sequence[str] | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{name} must be a torch tensor, not {checks.brief(value)}")
    if value.is_nested or value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, not a sparse or nested one")
    if axes is not None and value.ndim != len(axes):
        raise ValueError(f"{name} must be shaped [{', '.join(axes)}], not {list(value.shape)}")


def same_device(**tensors: torch.Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, other in others:
        if other.device != first.device:
            raise ValueError(f"{name} is on {other.device}, but {first_name} on {first.device}")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {checks.brief(value)}")


def lengths(name: str, value: Any) -> list[int]:
    """Reading a tensor that is on a device waits for that device."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise ValueError(f"{name} must hold one integer per sequence, not {checks.brief(value)}")
    if len(value) > SEQUENCES_MAX:
        raise ValueError(f"{name} has {len(value)} sequences: the limit is {SEQUENCES_MAX}")
    clean = [checks.integer(f"{name}[{i}]", n, 0, limits.INT32_MAX) for i, n in enumerate(value)]
    if sum(clean) > limits.INT32_MAX:
        raise ValueError(f"{name} add up to {sum(clean)} tokens: the limit is {limits.INT32_MAX}")
    return clean
