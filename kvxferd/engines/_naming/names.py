"""Names KV by all that made it, for every engine; see docs/naming.md."""

import dataclasses
import hashlib
import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

_FORMAT = "kv1"  # raise it when the same parts would get another name
_OF_NO_EFFECT = "transformers_version", "name_or_path", "use_cache"
_SETTING_CHARS_MAX = 200  # that `kvxferd.connect` takes in a value


def model_name(model_type: str, parts: Mapping[str, Any]) -> str:
    """A part that is None counts as absent, so that a later release can add one."""
    readable = re.sub(r"[^\w.-]", "", model_type, flags=re.ASCII)[:40] or "model"
    return f"{readable}@{_FORMAT}-{fingerprint(parts)[:32]}"


def fingerprint(value: Any) -> str:
    return hashlib.sha256(as_text(value).encode()).hexdigest()


def as_text(value: Any) -> str:
    """The same in every process."""
    return json.dumps(_plain(value), sort_keys=True)


def as_settings(parts: Mapping[str, Any]) -> dict[str, str]:
    """For `kvxferd.connect`, so that a mismatch says which of them differ."""

    def brief(value: Any) -> str:
        text = "not set" if value is None else as_text(value).strip('"')
        fits = len(text) <= _SETTING_CHARS_MAX and not re.fullmatch("[0-9a-f]{64}", text)
        return text if fits else f"#{fingerprint(value)[:12]}"

    return {label: brief(value) for label, value in parts.items()}


def config_contents(config: Any) -> Any:
    """What a transformers config says, apart from where it came from."""

    def without_origin(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: without_origin(entry)
            for key, entry in value.items()
            if not key.startswith("_") and key not in _OF_NO_EFFECT
        }

    return without_origin(_plain(config))


def own_code(model: torch.nn.Module) -> list[str] | None:
    """The digests of the code that came with the model, as by `trust_remote_code`."""
    kinds = {type(module) for module in model.modules()}
    files = {inspect.getfile(k) for k in kinds if k.__module__.startswith("transformers_modules.")}
    return sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files) or None


def add_tensor(digest: Any, tensor: torch.Tensor) -> None:
    digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(as_text, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict())
    if dataclasses.is_dataclass(value):
        return _plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return re.sub(r" at 0x[0-9a-f]+", "", str(value)).removeprefix("torch.")
