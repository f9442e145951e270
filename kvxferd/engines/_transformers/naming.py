"""Names a transformers model by its contents, and notices when its weights are changed."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.hub import cached_file

from kvxferd.engines._naming.checkpoints import KINDS, Checkpoint
from kvxferd.engines._naming.names import add_tensor, config_contents, model_name, own_code

_CHOOSE_OTHER_WEIGHTS = "state_dict", "gguf_file", "variant", "adapter_kwargs", "key_mapping"
_OF_THE_HUB = "revision", "cache_dir", "subfolder", "token", "local_files_only"


def load_model(source: str | os.PathLike[str], **options: Any) -> tuple[PreTrainedModel, str]:
    """`AutoModelForCausalLM.from_pretrained`, and a name for `kvxferd.connect` that comes from
    the model's contents. Raises ValueError if the files change while they load."""
    source = os.fspath(source)
    for option in _CHOOSE_OTHER_WEIGHTS:
        if options.get(option) is not None:
            raise ValueError(f"with {option}, load the model yourself and choose its name")
    if not os.path.exists(source):  # pins the commit, which a download elsewhere could move
        found = cached_file(source, "config.json", **_among(options, _OF_THE_HUB))
        options["revision"] = Path(str(found).rpartition("/snapshots/")[2]).parts[0]
    checkpoint = Checkpoint(
        source,
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"),
        hub_cache=options.get("cache_dir"),
        kinds=KINDS[1:] if options.get("use_safetensors") is False else KINDS,
        **_among(options, ("revision", "subfolder")),
    )
    checkpoint.read_ahead()
    model: Any = AutoModelForCausalLM.from_pretrained(source, **options)
    weights = checkpoint.digest()
    if weights is None or getattr(model, "peft_config", None):
        raise ValueError(f"{source} is not a whole model; load it yourself and choose its name")
    parts = {"weights": weights, "config": config_contents(model.config), "dtype": model.dtype}
    return model, model_name(model.config.model_type, parts | {"code": own_code(model)})


class Edits:
    """Torch counts the writes to a tensor, except those through `.data` or in inference mode."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._owners = [own for module in model.modules() if (own := module._parameters)]  # noqa: SLF001
        self._known = self._writes(), b""

    def digest(self) -> bytes:
        """Empty until the weights change, and then a hash of them all."""
        if (writes := self._writes()) != self._known[0]:
            digest = hashlib.sha256()
            for tensor in self._model.parameters():
                add_tensor(digest, tensor)
            self._known = writes, digest.digest()
        return self._known[1]

    def _writes(self) -> list[tuple[int, int]]:
        return [
            (id(tensor), 0 if torch.is_inference(tensor) else tensor._version)  # noqa: SLF001
            for owner in self._owners
            for tensor in owner.values()
            if tensor is not None
        ]


def _among(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
