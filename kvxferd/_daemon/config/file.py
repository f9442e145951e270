"""Makes a Config from a YAML file and overrides. Every error names its place and the key."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kvxferd._core.checks import brief
from kvxferd._daemon.config.keys import KEYS, Config
from kvxferd._daemon.config.values import Kind, suggestion

_FILE_BYTES_MAX = 1 << 20
_DEPTH_MAX = 16
_NULL = "tag:yaml.org,2002:null"


class ConfigError(Exception):
    pass


class Override(NamedTuple):
    place: str  # for errors: a variable's name, or a flag
    key: str  # with its section, as pool.host_bytes
    text: str  # empty for the default; a list's items have commas between them


def load_config(
    path: Path | None, overrides: Iterable[Override] = (), whole: bool = True
) -> Config:
    """A later override wins over an earlier one, and each over the file."""
    reader = _Reader(path)
    if path is not None:
        reader.read(_contents(path))
    values, places = reader.values, reader.places
    for override in overrides:
        values[override.key] = _parsed(override)
        places[override.key] = places[override.key.partition(".")[0]] = override.place
    config: Config = _assemble(Config, values, "")
    if whole and (problem := config.contradiction()):
        raise ConfigError(": ".join([places.get(problem[0], "the config"), *problem]))
    return config


def _contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_FILE_BYTES_MAX + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > _FILE_BYTES_MAX:
        raise ConfigError(f"{path}: a config file may have {_FILE_BYTES_MAX} bytes at most")
    return data


def _parsed(override: Override) -> Any:
    place, key, text = override.place, override.key, override.text.strip()
    if key not in KEYS:
        raise ConfigError(f"{place}: {_shown(key)}: unknown key; {suggestion(key, KEYS)}")
    spec = KEYS[key].metadata
    try:
        if not text:
            return KEYS[key].default
        if "list" in spec:
            return tuple(spec["kind"].parse(item.strip()) for item in text.split(","))
        return spec["kind"].parse(text)
    except ValueError as error:
        hint = "; write a list as a,b,c" if "list" in spec and text.startswith("[") else ""
        raise ConfigError(f"{place}: {key}: {error}{hint}") from None


def _assemble(kind: Any, values: dict[str, Any], prefix: str) -> Any:
    given = {}
    for field in dataclasses.fields(kind):
        key = prefix + field.name
        if "section" in field.metadata:
            given[field.name] = _assemble(field.metadata["section"], values, f"{key}.")
        elif key in values:
            given[field.name] = values[key]
    return kind(**given)


class _Reader:
    def __init__(self, path: Path | None) -> None:
        self.values: dict[str, Any] = {}
        self.places: dict[str, str] = {}  # where each key and section stood
        self._path = path

    def read(self, data: bytes) -> None:
        try:
            depth = 0
            for event in yaml.parse(data, yaml.SafeLoader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > _DEPTH_MAX:
                    raise self._error(event, "", f"nested deeper than {_DEPTH_MAX} levels")
            documents = [n for n in yaml.compose_all(data, yaml.SafeLoader) if n.tag != _NULL]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, data) from None
        except yaml.reader.ReaderError as error:
            line = data[: error.position].count(b"\n") + 1
            raise ConfigError(
                f"{self._path}:{line}: {error.reason}; save the file as UTF-8 text"
            ) from None
        if len(documents) > 1:
            raise self._error(documents[1], "", "a second YAML document; remove the --- before it")
        if documents:
            self._section(Config, documents[0], "")

    def _syntax_error(self, error: yaml.MarkedYAMLError, data: bytes) -> ConfigError:
        for number, line in enumerate(data.splitlines(), start=1):
            if "\N{NO-BREAK SPACE}".encode() in line.partition(b"#")[0]:
                return ConfigError(f"{self._path}:{number}: a no-break space; use a plain one")
        mark = error.problem_mark
        if "'\\t'" in str(error.problem):
            hint = "use spaces, not tabs"
        else:
            hint = "check the indentation, and quote a value that starts with [ or holds ': '"
        return ConfigError(f"{self._path}:{mark.line + 1 if mark else 1}: {error.problem}; {hint}")

    def _section(self, kind: Any, node: yaml.Node, prefix: str) -> None:
        if node.tag == _NULL:
            return
        fields = {field.name: field.metadata for field in dataclasses.fields(kind)}
        if not isinstance(node, yaml.MappingNode):
            problem = f"expected lines of `key: value`, such as `{next(iter(fields))}: ...`"
            raise self._error(node, prefix.rstrip("."), problem)
        for key_node, value_node in node.value:
            name = str(key_node.value) if isinstance(key_node, yaml.ScalarNode) else "?"
            key = prefix + name
            if name not in fields:
                raise self._error(key_node, prefix + _shown(name), _unknown(name, list(fields)))
            if key in self.places:
                first = self.places[key].rpartition(":")[2]
                raise self._error(key_node, key, f"duplicate key; keep it here or on line {first}")
            self.places[key] = self._place(key_node)
            spec = fields[name]
            if "section" in spec:
                self._section(spec["section"], value_node, f"{key}.")
            elif value_node.tag == _NULL:
                continue
            elif "list" in spec:
                is_list = isinstance(value_node, yaml.SequenceNode)
                items = value_node.value if is_list else [value_node]
                self.values[key] = tuple(self._scalar(spec["kind"], item, key) for item in items)
            else:
                self.values[key] = self._scalar(spec["kind"], value_node, key)

    def _scalar(self, kind: Kind, node: yaml.Node, key: str) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, key, "expected a single value, not a list or a section")
        try:
            return kind.parse(node.value.strip())
        except ValueError as error:
            raise self._error(node, key, str(error)) from None

    def _error(self, where: Any, key: str, problem: str) -> ConfigError:
        return ConfigError(": ".join(part for part in (self._place(where), key, problem) if part))

    def _place(self, where: Any) -> str:
        return f"{self._path}:{where.start_mark.line + 1}"


def _shown(name: str) -> str:
    return name if name.isprintable() and len(name) < 80 else brief(name)


def _unknown(name: str, siblings: list[str]) -> str:
    """Also spots a key that is right but stands in the wrong section."""
    for key in KEYS:
        outer, _, inner = key.partition(".")
        if name == outer:
            return "unknown key; it belongs at the top level, without indentation"
        if inner and name in (inner, key):
            return f"unknown key; write `{inner}:` indented under `{outer}:`"
    return f"unknown key; {suggestion(name, siblings)}"
