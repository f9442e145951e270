"""Holds a server's forward pass after its second layer, through SGLang's --forward-hooks."""

import contextlib
import json
import time
from pathlib import Path

from support.waiting import eventually


def hook(config):
    wanted = Path(config["path"])

    def wait(*_):
        if wanted.exists():
            wanted.with_suffix(".reached").touch()
        while wanted.exists():
            time.sleep(0.01)

    return wait


class Stop:
    def __init__(self, folder):
        self._wanted, self._reached = folder / "stop", folder / "stop.reached"
        spec = {"target_modules": ["model.layers.1"], "hook_factory": f"{__name__}:hook"}
        spec["config"] = {"path": str(self._wanted)}
        self.flags = "--forward-hooks " + json.dumps([spec], separators=(",", ":"))

    @contextlib.contextmanager
    def armed(self):
        """Gives a function that waits until a pass has stopped."""
        self._reached.unlink(missing_ok=True)
        self._wanted.touch()
        try:
            yield lambda: eventually(self._reached.exists, "a stopped forward pass")
        finally:
            self._wanted.unlink()
