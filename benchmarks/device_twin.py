"""A host array's copy on a device, so that a benchmark fills and verifies it on the host."""

import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


class DeviceTwin:
    """For "cpu" it is the array itself, and the process goes without torch."""

    def __init__(self, host: NDArray[Any], device: str) -> None:
        self.device, self.array, self.address = device, host, int(host.ctypes.data)
        if device == "cpu":
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # NIXL would import it
            return
        if device == "npu":
            importlib.import_module("torch_npu")
        self._torch: Any = importlib.import_module("torch")
        self._host = self._torch.from_numpy(host.view(np.float16))
        self._there = self.array = self._host.to(device)
        self.address = self._there.data_ptr()

    def upload(self) -> None:
        if self.device != "cpu":
            self._there.copy_(self._host)
            getattr(self._torch, self.device).synchronize()

    def download(self) -> None:
        if self.device != "cpu":
            self._host.copy_(self._there)
