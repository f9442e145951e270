"""Reads a YAML file into a Config. Every error names the file, the line and the key."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from kvxferd._core.checks import brief
from kvxferd._daemon.config import Config, Parse, suggestion

_FILE_BYTES_MAX = 1 << 20
_DEPTH_MAX = 16
_NULL = "tag:yaml.org,2002:null"


class ConfigError(Exception):
    pass


def load_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(_FILE_BYTES_MAX + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > _FILE_BYTES_MAX:
        raise ConfigError(f"{path}: a config file may have {_FILE_BYTES_MAX} bytes at most")
    return _Reader(path).read(data)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._nodes: dict[str, yaml.Node] = {}  # where each key stood

    def read(self, data: bytes) -> Config:
        config: Config = self._section(Config, self._compose(data), "")
        if problem := config.contradiction():
            raise self._error(self._nodes[problem[0]], *problem)
        return config

    def _compose(self, data: bytes) -> yaml.Node | None:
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
        return documents[0] if documents else None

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

    def _section(self, kind: Any, node: yaml.Node | None, prefix: str) -> Any:
        if node is None or node.tag == _NULL:
            return kind()
        fields = {field.name: field.metadata for field in dataclasses.fields(kind)}
        if not isinstance(node, yaml.MappingNode):
            problem = f"expected lines of `key: value`, such as `{next(iter(fields))}: ...`"
            raise self._error(node, prefix.rstrip("."), problem)
        values = {}
        for key_node, value_node in node.value:
            name = str(key_node.value) if isinstance(key_node, yaml.ScalarNode) else "?"
            key = prefix + name
            if name not in fields:
                raise self._error(key_node, prefix + _shown(name), _unknown(name, list(fields)))
            if key in self._nodes:
                first = self._nodes[key].start_mark.line + 1
                raise self._error(key_node, key, f"duplicate key; keep it here or on line {first}")
            self._nodes[key] = key_node
            spec = fields[name]
            if "section" in spec:
                values[name] = self._section(spec["section"], value_node, f"{key}.")
            elif value_node.tag == _NULL:
                continue
            elif "list" in spec:
                is_list = isinstance(value_node, yaml.SequenceNode)
                items = value_node.value if is_list else [value_node]
                values[name] = tuple(self._scalar(spec["parse"], item, key) for item in items)
            else:
                values[name] = self._scalar(spec["parse"], value_node, key)
        return kind(**values)

    def _scalar(self, parse: Parse, node: yaml.Node, key: str) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, key, "expected a single value, not a list or a section")
        try:
            return parse(node.value.strip())
        except ValueError as error:
            raise self._error(node, key, str(error)) from None

    def _error(self, where: Any, key: str, problem: str) -> ConfigError:
        place = f"{self._path}:{where.start_mark.line + 1}"
        return ConfigError(": ".join(part for part in (place, key, problem) if part))


def _shown(name: str) -> str:
    return name if name.isprintable() and len(name) < 80 else brief(name)


def _unknown(name: str, siblings: list[str]) -> str:
    """Also spots a key that is right but stands in the wrong section."""
    for field in dataclasses.fields(Config):
        if field.name == name:
            return "unknown key; it belongs at the top level, without indentation"
        section = field.metadata.get("section")
        for inner in dataclasses.fields(section) if section else ():
            if name in (inner.name, f"{field.name}.{inner.name}"):
                return f"unknown key; write `{inner.name}:` indented under `{field.name}:`"
    return f"unknown key; {suggestion(name, siblings)}"
