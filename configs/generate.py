"""Writes schema.json, and the table of keys in docs/configuration.md, from the keys."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from kvxferd._daemon.config.keys import KEYS, Config

ROOT = Path(__file__).parent.parent


def files() -> dict[Path, str]:
    page = ROOT / "docs/configuration.md"
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "kvxferd's config"}
    return {
        ROOT / "configs/schema.json": _formatted(head | _section(Config)) + "\n",
        page: re.sub(r"^\| Key \|.*\n(\|.*\n)+", lambda _: _table(), page.read_text(), flags=re.M),
    }


def _table() -> str:
    rows = ["| Key | Default | Reload | Meaning |", "|---|---|---|---|"]
    for key, field in KEYS.items():
        spec = field.metadata
        default = spec.get("unset") or f"`{spec['default']}`"
        rows.append(f"| `{key}` | {default} | {'yes' * spec['live']} | {spec['meaning']} |")
    return "\n".join(rows) + "\n"


def _section(kind: Any) -> dict[str, Any]:
    specs = {field.name: field.metadata for field in dataclasses.fields(kind)}
    keys = {n: _section(s["section"]) if "section" in s else _key(s) for n, s in specs.items()}
    return {"type": ["object", "null"], "additionalProperties": False, "properties": keys}


def _key(spec: Any) -> dict[str, Any]:
    one = spec["kind"].schema
    meaning = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", spec["meaning"])
    schema = {"description": f"{meaning}. Default: {spec.get('unset') or spec['default']}"} | one
    if "enum" in one:
        return schema | {"enum": [*one["enum"], None]}
    if "list" in spec:
        return schema | {"type": [*one["type"], "array", "null"], "items": one}
    return schema | {"type": [*one["type"], "null"]}


def _formatted(value: Any, indent: str = "") -> str:
    """As json.dumps with an indent, but with each list on one line."""
    if not isinstance(value, dict):
        return json.dumps(value)
    inner = indent + "  "
    lines = (f"{inner}{json.dumps(key)}: {_formatted(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
