"""Follows the weights of a running engine, in its scheduler's process.

vLLM tells a connector of no update. But each passes through one of a few methods of the engine
core, none of them on a step's path, so those are wrapped.
"""

import contextlib
import functools
import secrets
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig

from kvxferd.engines._naming.checkpoints import Checkpoint, files_beside
from kvxferd.engines._naming.names import fingerprint
from kvxferd.engines._vllm.lora import LoraDigests
from kvxferd.engines._vllm.naming import checkpoint_of

# Any other call with "weight" in its name counts as an update, for the sake of worker extensions.
READS_WEIGHTS = {
    *("compute_weight_checksums", "has_incomplete_weight_update", "supports_draft_weight_updates"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
}
_CONTINUES_AN_UPDATE = "update_weights", "finish_weight_update"


class WeightUpdates:
    def __init__(self, config: VllmConfig) -> None:
        self.loras = LoraDigests(config)
        self.weights = b""  # equal on two engines that have had the same updates
        self.pool_salt = b""
        self.on_change: Callable[[], None] = lambda: None  # after it, pool keys are out of date
        self._config, model = config, config.model_config
        self._source: tuple[str, str | None] = model.model_weights or model.model, model.revision
        self._at_start: str | None = None
        self._version: str | None = None  # the last that is known; None for the start's
        self._count = 0  # of the updates since then

    def follow(self, core: Any, weights: str | None) -> None:
        """`weights` is the digest of those that the engine has started with."""
        self._at_start = weights
        call, name_version = core.collective_rpc, core.set_weight_version
        add, remove = core.add_lora, core.remove_lora

        def collective_rpc(
            method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not isinstance(method, str) or "weight" not in method or method in READS_WEIGHTS:
                return call(method, timeout, args, kwargs)
            files = self._reloaded(*args, **kwargs or {}) if method == "reload_weights" else None
            # First, since a call that fails may have written some.
            self._set(self._version, max(1, self._count + (method not in _CONTINUES_AN_UPDATE)))
            result = call(method, timeout, args, kwargs)
            with contextlib.suppress(OSError, ValueError):
                if files and (digest := files.digest()):
                    self._set(None if digest == self._at_start else digest, 0)
            return result

        def set_weight_version(weight_version: str) -> None:
            name_version(weight_version)
            self._set(weight_version, 0)

        def add_lora(lora_request: Any) -> Any:
            if lora_request.load_inplace:
                self.on_change()
            with self.loras.loading(lora_request):
                return add(lora_request)

        def remove_lora(lora_id: int) -> Any:
            self.loras.removed(lora_id)
            return remove(lora_id)

        wrappers: list[Any] = [collective_rpc, set_weight_version, add_lora, remove_lora]
        for wrapper in wrappers:
            # vLLM decodes a call's arguments by the signature, so that has to stay the method's.
            functools.update_wrapper(wrapper, getattr(core, wrapper.__name__))
            setattr(core, wrapper.__name__, wrapper)

    def hide_pool(self) -> None:
        """Nothing saved so far is a hit here, and nothing saved from now on is one elsewhere."""
        self.pool_salt = secrets.token_bytes(16)
        self.on_change()

    def _set(self, version: str | None, count: int) -> None:
        self._version, self._count = version, count
        as_started = version is None and not count
        self.weights = b"" if as_started else bytes.fromhex(fingerprint([version, count]))
        self.hide_pool()

    def _reloaded(
        self, weights_iterator: Any = None, weights_path: str | None = None, *_: Any, **__: Any
    ) -> Checkpoint | None:
        """The files that `reload_weights` will read, if any."""
        if weights_iterator is None:
            self._source = (weights_path, None) if weights_path else self._source
            beside = files_beside(self._config.model_config)
            with contextlib.suppress(OSError, ValueError):
                if files := checkpoint_of(*self._source, self._config.load_config, beside=beside):
                    files.read_ahead()
                    return files
        return None
