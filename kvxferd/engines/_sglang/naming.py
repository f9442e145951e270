"""Names an SGLang server's model and prompts by all that makes their KV; see docs/naming.md."""

import array
import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvxferd.engines._naming.checkpoints import KINDS, Checkpoint, files_beside
from kvxferd.engines._naming.names import (
    add_tensor,
    config_contents,
    fingerprint,
    model_name,
    own_code,
)

_SETTINGS = (
    *("kv_cache_dtype", "mamba_ssm_dtype", "mm_process_config", "model_impl", "quantization"),
    *("speculative_draft_model_quantization", "speculative_draft_kv_cache_dtype"),
)
# By --load-format. Any other gets its weights from somewhere that we cannot see.
_KINDS = {
    **dict.fromkeys(("auto", "bitsandbytes", "layered", "npcache"), KINDS),
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor"), KINDS[:1]),
    **dict.fromkeys(("runai_streamer", "sharded_state"), KINDS[:1]),
    "mistral": ("consolidated*.safetensors",),
    "gguf": ("*.gguf",),
    "pt": ("*.pt",),
}


class Naming:
    """Make it before the weights load, from configs that no model has edited."""

    def __init__(self, args: Any, config: Any, draft: Any, by_hand: str | None) -> None:
        self._by_hand, self._model_type = by_hand, config.hf_config.model_type or ""
        self.parts = {f"--{name.replace('_', '-')}": getattr(args, name) for name in _SETTINGS}
        scales = args.quantization_param_path
        self.parts |= {
            "the engine": "SGLang",
            "--dtype": config.dtype,
            "config.json with --json-model-override-args": config_contents(config.hf_config),
            "--quantization-param-path": scales and fingerprint(Path(scales).read_text()),
            "--speculative-algorithm": draft and args.speculative_algorithm,
            "the draft model's config.json": draft and config_contents(draft.hf_config),
        }
        self._files: dict[str, tuple[str, Checkpoint | None]] = {}
        draft_format = args.speculative_draft_load_format or args.load_format
        for label, model, kind in (
            ("the weights' digest", config, args.load_format),
            ("the draft model's digest", draft, draft_format),
        ):
            self.parts[label] = None
            if model is not None and kind == "dummy":
                self.parts[label] = "dummy"
            elif model is not None and not by_hand:
                self._files[label] = model.model_path, _checkpoint(model, kind, args.download_dir)
        self.is_certain = True  # or else other weights may have the same name
        self._loras: dict[str, bytes] = {}  # by SGLang's id, which differs between servers

    def finish(self, model: Any) -> str:
        """The model's name, once it is loaded."""
        for label, (address, files) in self._files.items():
            digest = files and files.digest()
            self.is_certain &= bool(digest)
            self.parts[label] = digest or f"those at {address}"
        return self._by_hand or model_name(self._model_type, self.parts | {"code": own_code(model)})

    def loras_changed(self, refs: Mapping[str, Any]) -> None:
        """Call it right after each load, while the files are still those that were loaded."""
        self._loras = {id: self._loras.get(id) or _lora_digest(ref) for id, ref in refs.items()}

    def all_loras(self) -> str:
        return fingerprint({id: digest.hex() for id, digest in self._loras.items()})

    def prompt(self, req: Any) -> tuple[bytes, dict[str, bytes]]:
        """A transfer's `tag` and `inputs`."""
        tag = hashlib.sha256(array.array("q", req.origin_input_ids))
        tag.update(b"%d" % req.bidir_prefix_len)
        if req.input_embeds is not None:
            tag.update(msgspec.msgpack.encode(req.input_embeds))
        if (overrides := req.positional_embed_overrides) is not None:
            tag.update(array.array("q", overrides.positions))
            add_tensor(tag, overrides.embeds)
        media = b""
        if items := req.multimodal_inputs and req.multimodal_inputs.mm_items:
            media = hashlib.sha256(repr([item.cache_key for item in items]).encode()).digest()
        return tag.digest(), {"LoRA adapter": self._loras.get(req.lora_id, b""), "media": media}


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _checkpoint(model: Any, load_format: str, hub_cache: str | None) -> Checkpoint | None:
    if "://" in model.model_path or load_format not in _KINDS:
        return None
    place = {"revision": model.revision, "hub_cache": hub_cache, "beside": files_beside(model)}
    files = Checkpoint(model.model_path, _cache(), kinds=_KINDS[load_format], **place)
    files.read_ahead()
    return files


def _lora_digest(ref: Any) -> bytes:
    """An adapter that came as tensors has only its name."""
    files = None
    with contextlib.suppress(OSError, ValueError):
        files = Checkpoint(ref.lora_path, _cache(), beside=["adapter_config.json"]).digest()
    return bytes.fromhex(fingerprint([ref.lora_name, files]))
