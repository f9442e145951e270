"""Names a vLLM engine's model by its weights and by every setting that changes its KV.

tests/serving/judged.yaml says of each of vLLM's settings why it is here or not.
"""

import hashlib
import json
import socket
import time
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig

from kvxferd.engines._naming.checkpoints import KINDS, Checkpoint, files_beside
from kvxferd.engines._naming.digests import ChangedError
from kvxferd.engines._naming.names import config_contents, fingerprint, model_name, own_code
from kvxferd.engines._vllm import ascend, internals

_SETTINGS = {
    "--dtype": "model_config.dtype",
    "--kv-cache-dtype": "cache_config.cache_dtype",
    "--kv-cache-dtype-skip-layers": "cache_config.kv_cache_dtype_skip_layers",
    "--mamba-cache-dtype": "cache_config.mamba_cache_dtype",
    "--mamba-ssm-cache-dtype": "cache_config.mamba_ssm_cache_dtype",
    "--quantization": "model_config.quantization",
    "--quantization-config": "model_config.quantization_config",
    "the sliding window (--disable-sliding-window)": "cache_config.sliding_window",
    "--runner": "model_config.runner_type",
    "--convert": "model_config.convert_type",
    "the architecture (--model-impl)": "model_config.architecture",
    "--model-class-overrides": "model_config.model_class_overrides",
    "indexer_kv_dtype in --attention-config": "attention_config.indexer_kv_dtype",
    "use_non_causal in --attention-config": "attention_config.use_non_causal",
    "canvas_length in --diffusion-config": "diffusion_config.canvas_length",
    "model_options in --diffusion-config": "diffusion_config.model_options",
    "--mm-processor-kwargs": "model_config.multimodal_config.mm_processor_kwargs",
    "--media-io-kwargs": "model_config.multimodal_config.media_io_kwargs",
    "--video-pruning-rate": "model_config.multimodal_config.video_pruning_rate",
    "--video-pruning-method": "model_config.multimodal_config.video_pruning_method",
    "--mm-encoder-attn-dtype": "model_config.multimodal_config.mm_encoder_attn_dtype",
}
_OF_A_DRAFT = "method", "custom_method", "quantization", "kv_cache_dtype", "speculator_options"
_OF_VLLM_ASCEND = "sfa_c8", "sfa_turboquant", "li_c8", "li_c4"

# Of the engine's DeviceConfig. The configs that vLLM derives from an engine's, as for a draft model
# or a child of a MultiConnector, share that object, and other engines do not.
_ATTRIBUTE = "_kvxferd_naming"
_MISTRAL = "consolidated*.safetensors"
# By --load-format. Any other gets its weights from somewhere that we cannot see.
_KINDS: dict[str, Sequence[str]] = {
    "auto": (_MISTRAL, *KINDS),
    "hf": KINDS,
    "mistral": [_MISTRAL],
    "pt": ["*.pt"],
    "npcache": ["*.bin", "*.pt"],
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor"), KINDS[:1]),
    **dict.fromkeys(("runai_streamer", "runai_streamer_sharded", "sharded_state"), KINDS[:1]),
}


class ModelName(NamedTuple):
    model: str
    former: str | None  # what earlier releases called it
    weights: str | None = None  # their digest
    is_certain: bool = True  # or else other weights may have the same name


class Naming:
    """Begins with the engine's config, before anything loads, and travels with it to the workers.

    Its settings are those of that moment, since a model's constructor may edit its config.
    """

    def __init__(self, config: VllmConfig, by_hand: str | None) -> None:
        self.parts = dict(_parts(config))
        self._by_hand, self._host, self._began_ns = by_hand, socket.gethostname(), time.time_ns()
        self._model_type: str = config.model_config.hf_config.model_type or ""
        self._checkpoints = {} if by_hand else _checkpoints(config)
        for checkpoint in filter(None, self._checkpoints.values()):
            checkpoint.read_ahead()

    @classmethod
    def begin(cls, config: VllmConfig, by_hand: str | None) -> "Naming":
        setattr(config.device_config, _ATTRIBUTE, naming := cls(config, by_hand))
        return naming

    @classmethod
    def has_begun(cls, config: VllmConfig) -> bool:
        return hasattr(config.device_config, _ATTRIBUTE)

    @classmethod
    def of(cls, config: VllmConfig, by_hand: str | None) -> "Naming":
        begun: Naming | None = getattr(config.device_config, _ATTRIBUTE, None)
        return begun or cls.begin(config, by_hand)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker on another node, as under Ray, is about to load that node's files."""
        vars(self).update(state, _host=socket.gethostname())
        if self._host != state["_host"]:
            for checkpoint in filter(None, self._checkpoints.values()):
                checkpoint.begin()
                checkpoint.read_ahead()

    def finish_in_worker(self, config: VllmConfig) -> ModelName:
        """Without the worker's model, the name may lack a part."""
        if (worker := internals.worker()) is not None:
            return self.finish(config, worker.get_model())
        return self.finish(config)._replace(is_certain=bool(self._by_hand))

    def finish(self, config: VllmConfig, model: Any = None) -> ModelName:
        """Once `model` is loaded."""
        if self._by_hand:
            return ModelName(self._by_hand, None)
        former = former_name(config.model_config)
        digests = {label: _digest(files) for label, files in self._checkpoints.items()}
        if model is not None and digests:
            digests |= self._further_weights(config, model)
        self.parts |= {label: digest or f"those at {former}" for label, digest in digests.items()}
        self.parts["the model's own code"] = None if model is None else own_code(model)
        name = model_name(self._model_type, self.parts)
        return ModelName(name, former, digests.get("the weights' digest"), all(digests.values()))

    def _further_weights(self, config: VllmConfig, model: Any) -> dict[str, str | None]:
        """Only the model itself knows of these, so they have no version from the start."""
        main, load, found = config.model_config, config.load_config, []
        if patterns := getattr(model, "allow_patterns_overrides", None):
            found.append(checkpoint_of(main.model, main.revision, load, kinds=patterns))
        for source in getattr(model, "secondary_weights", ()):
            place = {"subfolder": source.subfolder, "kinds": source.allow_patterns_overrides}
            found.append(checkpoint_of(source.model_or_path, source.revision, load, **place))
        for checkpoint in filter(None, found):
            for path in checkpoint.files() if Path(checkpoint.source).exists() else ():
                if path.stat().st_ctime_ns > self._began_ns:
                    raise ChangedError(path)
        return {f"further weights {n}": _digest(files) for n, files in enumerate(found, 1)}


def former_name(model: Any) -> str:
    """The default name of release 0.1.0, whose engines pair by it. It must not change."""
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    text = json.dumps(model.hf_overrides, sort_keys=True, default=lambda _: "a function")
    overrides = model.hf_overrides and hashlib.sha256(text.encode()).hexdigest()[:16]
    return "@".join(filter(None, (model.model, revision, model.quantization, overrides)))


def checkpoint_of(
    source: str, revision: str | None, load: Any, kinds: Sequence[str] | None = None, **options: Any
) -> Checkpoint | None:
    """None where the weights are not files on this machine."""
    if "://" in source or load.load_format not in _KINDS:
        return None
    return Checkpoint(
        source,
        Path(envs.VLLM_CACHE_ROOT),
        revision=revision,
        hub_cache=load.download_dir,
        kinds=kinds or _KINDS[load.load_format],
        **options,
    )


def _digest(files: Checkpoint | None) -> str | None:
    return None if files is None else files.digest()


def _checkpoints(config: VllmConfig) -> dict[str, Checkpoint | None]:
    main, load, found = config.model_config, config.load_config, {}
    if load.load_format != "dummy":
        source = main.model_weights or main.model
        found["the weights' digest"] = checkpoint_of(
            source, main.revision, load, beside=files_beside(main)
        )
    if draft := _draft(config):
        load = config.speculative_config.draft_load_config or load
        if load.load_format != "dummy":
            # Its file and not its object, into which vLLM writes how many tokens to draft.
            found["the draft model's digest"] = checkpoint_of(
                draft.model_weights or draft.model,
                draft.revision,
                load,
                subfolder=config.speculative_config.subfolder,
                beside=["config.json", *files_beside(draft)],
            )
    return found


def _draft(config: VllmConfig) -> Any:
    """The config of a drafter that is a model. Others, such as n-grams, have no KV."""
    draft = getattr(config.speculative_config, "draft_model_config", None)
    has_kv = draft is not None and draft is not config.model_config
    return draft if has_kv and config.speculative_config.method != "medusa" else None


def _parts(config: VllmConfig) -> Iterator[tuple[str, Any]]:
    """Each under a label that an operator knows, for the message of a mismatch."""
    model = config.model_config
    for label, path in _SETTINGS.items():
        owner, _, field = path.rpartition(".")
        section = attrgetter(owner)(config)
        yield label, section and (getattr(section, field) or None)
    by_window = getattr(config.cache_config, "sliding_window_cache_dtype", None)  # from 0.36 on
    yield "--kv-cache-dtype of sliding windows", by_window
    yield "--max-model-len", _length_class(model)
    yield "rope_parameters", getattr(model.hf_text_config, "rope_parameters", None)
    yield "config.json with --hf-overrides", config_contents(model.hf_config)
    dummy = config.load_config.load_format == "dummy"
    yield "--load-format", f"dummy with --seed {model.seed}" if dummy else None
    scales = getattr(model.multimodal_config, "mm_encoder_fp8_scale_path", None)
    yield "--mm-encoder-fp8-scale-path", scales and fingerprint(Path(scales).read_text())
    for field in _OF_A_DRAFT:
        value = _draft(config) and getattr(config.speculative_config, field)
        yield f"{field} in --speculative-config", value or None
    for key in (f"enable_sparse_{kind}" for kind in _OF_VLLM_ASCEND):
        yield f"{key} in --additional-config", ascend.additional(config).get(key) or None


def _length_class(model: Any) -> str | None:
    """Says only as much of --max-model-len as the RoPE depends on."""
    text, length, found = model.hf_text_config, model.max_model_len, set()
    rope = getattr(text, "rope_parameters", None) or {}
    for kind in [entry for entry in rope.values() if isinstance(entry, dict)] or [rope]:
        name, original = str(kind.get("rope_type")), "original_max_position_embeddings"
        most = getattr(text, "max_position_embeddings", 0)
        if name in ("longrope", "su"):
            switch = kind.get(original) or getattr(text, original, most)
            side = "above" if length > switch else "at most"
            found.add(f"{side} LongRoPE's original length of {switch}")
        elif "dynamic" in name:
            found.add(f"{length if length > most else f'at most {most}'}, with dynamic RoPE")
    return " and ".join(sorted(found)) or None
