"""A Hugging Face model config, read by the usual names of its keys."""

from collections.abc import Mapping
from typing import Any, NoReturn

from kvxferd._core import checks, limits
from kvxferd._core.models import types

_CROSS_ATTENTION = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers")


class ModelConfig:
    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._keys = keys
        self.type = name = _type_of(keys)
        for key, why in types.REFUSED_KEYS.items():
            if self.get(key):
                self.refuse(key, why)
        if name not in types.IMPLIED:
            raise ValueError(
                f"the config's model_type is {checks.brief(name)}, whose cache is not known: use "
                f"Layout.of, or set model_type to a known one with the same cache, such as 'llama'"
            )
        for key in types.FOREIGN_KEYS if name is None else ():
            if keys.get(key):
                self.refuse(key, "whose meaning is not known")
        if name and keys.get("kv_lora_rank") and "kv_lora_rank" not in types.IMPLIED[name]:
            self.refuse("kv_lora_rank", f"and a {name} model is not known to have MLA")
        if keys.get("use_bidirectional_attention") not in (None, False, "vision"):
            self.refuse("use_bidirectional_attention", "so earlier tokens' KV is not final")
        for key, value in types.IMPLIED[name].items():
            if value is ... and self.get(key) is None:
                raise missing(key)

    @classmethod
    def of(cls, config: Any) -> "ModelConfig":
        """That of the language model, if the model has several parts."""
        keys = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(keys, Mapping):
            raise ValueError(
                f"config must be a transformers config or a dict, not {checks.brief(config)}"
            )
        return cls(_language_model(_language_model(keys)))  # an omni model's lies two deep

    def with_keys(self, keys: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig({**self._keys, **keys}) if keys else self

    def get(self, key: str) -> Any:
        """None for a key that is neither given nor implied."""
        given = {name: _at(self._keys, name) for name in _spellings(self.type, key)}
        values = [value for value in given.values() if value is not None]
        if any(value != values[0] for value in values[1:]):
            given = {name: value for name, value in given.items() if value is not None}
            raise ValueError(f"the config contradicts itself: {checks.brief(given)}")
        if values or key in self._keys:
            return values[0] if values else None
        implied = types.IMPLIED.get(self.type, {}).get(key)
        return None if implied is ... else implied

    def size(self, key: str, high: int = limits.INT32_MAX) -> int:
        if (value := self.get(key)) is None:
            raise missing(key)
        return checks.integer(key, value, 1, high)

    def layer_count(self) -> int:
        return self.size("num_hidden_layers", limits.LAYERS_MAX)

    def size_or_none(self, key: str) -> int | None:
        """Only a null counts as None, or a key that the model's type lets its configs omit."""
        if self.get(key) is None and (key in self._keys or key in types.IMPLIED[self.type]):
            return None
        return self.size(key)

    def per_layer(self, key: str, layers: int, meanings: Mapping[Any, Any]) -> list[Any]:
        """What each entry of a list means, or each letter of a pattern."""
        entries = self.get(key)
        if not isinstance(entries, list | tuple | str) or len(entries) != layers:
            self.refuse(key, f"and the model has {layers} layers")
        for entry in entries:
            if not isinstance(entry, str | int) or entry not in meanings:
                self.refuse(key, f"and {checks.brief(entry)} is not known")
        return [meanings[entry] for entry in entries]

    def refuse(self, key: str, why: str) -> NoReturn:
        value = checks.brief(self.get(key))
        raise ValueError(f"the config's {key} is {value}, {why}: use Layout.of")


def missing(key: str) -> ValueError:
    return ValueError(
        f"the config lacks {key}: add it, or pass the config as a transformers object, "
        f"which fills in the model's defaults"
    )


def _type_of(keys: Mapping[str, Any]) -> str | None:
    name = keys.get("model_type") or None
    if not isinstance(name, str | None):
        raise ValueError(f"the config's model_type must be text, not {checks.brief(name)}")
    return name and types.SAME_AS.get(name, name)


def _language_model(keys: Mapping[str, Any]) -> Mapping[str, Any]:
    """With what it takes from the whole model's config, and from its type."""
    text = next((keys[key] for key in types.TEXT_KEYS if isinstance(keys.get(key), Mapping)), None)
    if text is None:
        return keys
    text = {"model_type": keys.get("model_type"), **text}
    if not (text.get("dtype") or text.get("torch_dtype")):
        dtype = keys.get("dtype") or keys.get("torch_dtype")
        text |= {"dtype": dtype, "torch_dtype": dtype}
    if keys.get("model_type") == "paligemma" and text.get("use_bidirectional_attention") is None:
        text["use_bidirectional_attention"] = True
    name = _type_of(text)
    for key, value in types.TEXT_DEFAULTS.get(name, {}).items():
        if text.keys().isdisjoint(_spellings(name, key)):
            text[key] = value
    return text | {key: keys[key] for key in _CROSS_ATTENTION if keys.get(key)}


def _spellings(model_type: str | None, key: str) -> tuple[str, ...]:
    own = types.OWN_SPELLINGS.get(model_type, {}).get(key)
    return key, *types.SPELLINGS.get(key, ()), *([own] if own else [])


def _at(keys: Mapping[str, Any], path: str) -> Any:
    outer, _, inner = path.partition(".")
    value = keys.get(outer)
    if not inner:
        return value
    return value.get(inner) if isinstance(value, Mapping) else None
