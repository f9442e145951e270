"""Warms an NPU's L2 cache with a weight while other work runs.

Other devices have no such call. The arguments are checked there all the same, so that a mistake
shows before the code reaches an NPU.
"""

import sys
from collections.abc import Mapping
from numbers import Real
from typing import cast

import torch

from kvxferd._core import checks
from kvxferd.ops import _arguments, _npu

_DEFAULT_RATIOS = {
    "attn": {"qkv": 1.0, "o": 1.0},
    "mlp": {"gate_up": 1.0, "down": 1.0},
    "moe": {"gate_up": 0.8},
}


def prefetch(
    tensor: torch.Tensor,
    dependency: torch.Tensor | None,
    max_size: int = 0,
    offset: int = 0,
    enabled: bool = True,
) -> int:
    """Queues a prefetch on the current stream. Returns its bytes: 0 unless enabled and on an NPU.

    It covers `max_size` bytes from byte `offset`; a size of 0, or one that passes the tensor's end,
    means all the rest. In a compiled graph it starts once `dependency` is computed.
    """
    _arguments.tensor("tensor", tensor)
    _check_dependency(dependency)
    _arguments.flag("enabled", enabled)
    max_size = checks.integer("max_size", max_size, 0, sys.maxsize)
    offset = checks.integer("offset", offset, 0, max(tensor.nbytes - 1, 0))
    rest = tensor.nbytes - offset
    if not (enabled and rest and tensor.device.type == "npu"):
        return 0
    size = min(max_size or rest, rest)
    _npu.prefetch(tensor, dependency, size, offset)
    return size


class WeightPrefetcher:
    """Prefetches a share of each weight on a side stream. For the thread that runs the model.

    `ratios` maps "attn", "mlp" and "moe" to a share from 0 to 1 for each weight prefix. It replaces
    the defaults, and a prefix that it leaves out has a share of 0.
    """

    def __init__(
        self,
        device: torch.device | str,
        ratios: Mapping[str, Mapping[str, float]] | None = None,
        *,
        enabled: bool = True,
    ) -> None:
        _arguments.flag("enabled", enabled)
        self._ratios = _checked_ratios(_DEFAULT_RATIOS if ratios is None else ratios)
        place = _checked_device(device)
        self._side = _npu.SideStream(place) if enabled and place.type == "npu" else None

    @property
    def active(self) -> bool:
        """False if it is disabled or the device is no NPU. Its calls then queue nothing."""
        return self._side is not None

    def start(
        self, module: str, prefix: str, weight: torch.Tensor, dependency: torch.Tensor | None
    ) -> int:
        """Call it once `dependency` is queued on the current stream. Returns the bytes queued."""
        _check_module(module)
        ratio = self._ratios.get((module, checks.text("prefix", prefix)), 0.0)
        _arguments.tensor("weight", weight)
        _check_dependency(dependency)
        size = int(weight.nbytes * ratio)
        if self._side is None or not size:  # to `prefetch`, 0 means everything
            return 0
        if weight.device != self._side.device:
            raise ValueError(
                f"weight is on {weight.device}, but the prefetcher on {self._side.device}"
            )
        with self._side.fork():
            return prefetch(weight, dependency, size)

    def stop(self) -> None:
        """Makes the current stream, and not the host, wait for what was started."""
        if self._side is not None:
            self._side.join()


def _check_dependency(dependency: object) -> None:
    if dependency is not None:
        _arguments.tensor("dependency", dependency)


def _check_module(module: object) -> None:
    if not isinstance(module, str) or module not in _DEFAULT_RATIOS:
        raise ValueError(f"a module is attn, mlp or moe, not {checks.brief(module)}")


def _checked_device(device: torch.device | str) -> torch.device:
    if isinstance(getattr(device, "type", None), str):
        return cast(torch.device, device)
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device must be one that torch knows (npu needs `import torch_npu` first), "
            f"not {checks.brief(device)}"
        ) from None


def _checked_ratios(ratios: object) -> dict[tuple[str, str], float]:
    if not isinstance(ratios, Mapping):
        raise ValueError(f"ratios must map modules to their prefixes, not {checks.brief(ratios)}")
    clean = {}
    for module, shares in ratios.items():
        _check_module(module)
        name = f"ratios[{module!r}]"
        if not isinstance(shares, Mapping):
            raise ValueError(f"{name} must map prefixes to ratios, not {checks.brief(shares)}")
        for prefix, ratio in shares.items():
            checks.text(f"a prefix in {name}", prefix)
            if not isinstance(ratio, Real) or isinstance(ratio, bool) or not 0 <= float(ratio) <= 1:
                raise ValueError(
                    f"{name}[{prefix!r}] must be a number from 0 to 1, not {checks.brief(ratio)}"
                )
            clean[module, prefix] = float(ratio)
    return clean
