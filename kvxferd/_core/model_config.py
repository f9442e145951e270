"""A Hugging Face model config, read by the usual names of its keys."""

from collections.abc import Mapping
from typing import Any, NoReturn

from kvxferd._core import checks, limits
from kvxferd._core.model_types import FOREIGN_KEYS, IMPLIED, SPELLINGS

_OTHER_CACHES = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers")


class ModelConfig:
    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._keys = keys
        self.type = keys.get("model_type") or None
        if not isinstance(self.type, str | None) or self.type not in IMPLIED:
            self.refuse("model_type", "whose cache is not known")
        for key in _OTHER_CACHES:
            if keys.get(key):
                self.refuse(key, "and cross-attention has another cache")
        for key in FOREIGN_KEYS if self.type is None else ():
            if keys.get(key):
                self.refuse(key, "whose meaning is not known")
        if keys.get("use_bidirectional_attention") not in (None, False, "vision"):
            self.refuse("use_bidirectional_attention", "so earlier tokens' KV is not final")
        for key, value in IMPLIED[self.type].items():
            if value is ... and self.get(key) is None:
                raise _missing(key)

    @classmethod
    def of(cls, config: Any) -> "ModelConfig":
        """That of the language model, if the model has several parts."""
        keys = config.to_dict() if hasattr(config, "to_dict") else config
        if not isinstance(keys, Mapping):
            raise ValueError(
                f"config must be a transformers config or a dict, not {checks.brief(config)}"
            )
        if not isinstance(text := keys.get("text_config"), Mapping):
            return cls(keys)
        others = {key: keys[key] for key in _OTHER_CACHES if keys.get(key)}
        dtype = keys.get("dtype") or keys.get("torch_dtype")
        if not (text.get("dtype") or text.get("torch_dtype")):
            text = {**text, "dtype": dtype, "torch_dtype": dtype}
        return cls({"model_type": keys.get("model_type"), **text, **others})

    def with_keys(self, keys: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig({**self._keys, **keys})

    def get(self, key: str) -> Any:
        """None for a key that is neither given nor implied."""
        given = {name: self._keys.get(name) for name in (key, *SPELLINGS.get(key, ()))}
        values = [value for value in given.values() if value is not None]
        if any(value != values[0] for value in values):
            raise ValueError(f"the config contradicts itself: {checks.brief(given)}")
        if values or key in self._keys:
            return values[0] if values else None
        implied = IMPLIED[self.type].get(key)
        return None if implied is ... else implied

    def size(self, key: str, high: int = limits.INT32_MAX) -> int:
        if (value := self.get(key)) is None:
            raise _missing(key)
        return checks.integer(key, value, 1, high)

    def size_or_none(self, key: str) -> int | None:
        """Only a null counts as None, or a key that the model's type lets its configs omit."""
        if self.get(key) is None and (key in self._keys or key in IMPLIED[self.type]):
            return None
        return self.size(key)

    def per_layer(self, key: str, layers: int, meanings: Mapping[str, Any]) -> list[Any]:
        """What each entry of a list means, or each letter of a pattern."""
        entries = self.get(key)
        if not isinstance(entries, list | tuple | str) or len(entries) != layers:
            self.refuse(key, f"and the model has {layers} layers")
        for entry in entries:
            if not isinstance(entry, str) or entry not in meanings:
                self.refuse(key, f"and {checks.brief(entry)} is not known")
        return [meanings[entry] for entry in entries]

    def refuse(self, key: str, why: str) -> NoReturn:
        value = self.type if key == "model_type" else self.get(key)
        raise ValueError(f"the config's {key} is {checks.brief(value)}, {why}: use Layout.of")


def _missing(key: str) -> ValueError:
    return ValueError(f"the config lacks {key}")
