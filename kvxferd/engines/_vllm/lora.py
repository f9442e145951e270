"""Names each LoRA adapter by the weights that the workers hold for it."""

import contextlib
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from kvxferd.engines._naming.checkpoints import Checkpoint
from kvxferd.engines._naming.names import fingerprint

log = init_logger("vllm.kvxferd")

_KINDS = "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"
_SETTINGS = (
    *("lora_dtype", "target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
    *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
)
_KEPT_MAX = 65536


class _Loaded(NamedTuple):
    files: Checkpoint | None
    digest: bytes | None


class LoraDigests:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config.lora_config
        self._loaded: OrderedDict[int, _Loaded] = OrderedDict()  # by vLLM's id
        self._first: OrderedDict[tuple[str, str], bytes | None] = OrderedDict()  # by name and path
        self._may_evict = False

    def digest(self, lora: Any) -> bytes:
        """Random if nobody can know, so that it equals no other."""
        return self.known_digest(lora) or secrets.token_bytes(32)

    def known_digest(self, lora: Any) -> bytes | None:
        loaded = self._loaded.get(lora.lora_int_id)
        if loaded is None or lora.load_inplace:  # the workers read it for this request
            loaded = self._keep(lora, _files(lora))
        elif self._may_evict and loaded.files and not loaded.files.is_unchanged():
            # A worker reads an adapter again after dropping it, so it may hold either version.
            now = self._read(lora, _files(lora))
            loaded = now if now.digest == loaded.digest else self._keep(lora, None)
            self._loaded[lora.lora_int_id] = loaded
        return loaded.digest

    def was_replaced(self, lora: Any) -> bool:
        """If so, vLLM's own prefix cache may hold KV of other weights under its name and path."""
        return self._first.get((lora.lora_name, lora.lora_path)) is None

    @contextlib.contextmanager
    def loading(self, lora: Any) -> Iterator[None]:
        """Around the workers' loading of it."""
        if lora.lora_int_id in self._loaded and not lora.load_inplace:
            yield
            return
        if files := _files(lora):
            files.read_ahead()
        yield
        self._keep(lora, files)

    def removed(self, lora_id: int) -> None:
        self._loaded.pop(lora_id, None)

    def _keep(self, lora: Any, files: Checkpoint | None) -> _Loaded:
        self._loaded[lora.lora_int_id] = loaded = self._read(lora, files)
        self._may_evict |= len(self._loaded) > self._config.max_cpu_loras
        place = lora.lora_name, lora.lora_path
        if self._first.setdefault(place, loaded.digest) != loaded.digest:
            self._first[place] = None
        for table in (self._loaded, self._first):
            if len(table) > _KEPT_MAX:
                table.popitem(last=False)
        if loaded.digest is None:
            log.warning(
                "The files of LoRA adapter %r cannot be read or have changed, so its KV is not "
                "shared. Load it again",
                lora.lora_name,
            )
        return loaded

    def _read(self, lora: Any, files: Checkpoint | None) -> _Loaded:
        with contextlib.suppress(OSError, ValueError):
            if files and (weights := files.digest()):
                settings = [getattr(self._config, field) for field in _SETTINGS]
                name = fingerprint([weights, lora.is_3d_lora_weight, settings])
                return _Loaded(files, bytes.fromhex(name))
        return _Loaded(None, None)


def _files(lora: Any) -> Checkpoint | None:
    from vllm.lora.utils import get_adapter_absolute_path  # slow to import

    try:
        path, cache = get_adapter_absolute_path(lora.lora_path), Path(envs.VLLM_CACHE_ROOT)
        return Checkpoint(path, cache, kinds=_KINDS, beside=["adapter_config.json"])
    except (OSError, ValueError):
        return None
