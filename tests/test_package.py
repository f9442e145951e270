"""The package's shape: who may import whom, and that the stub tells the truth."""

import ast
import re
from pathlib import Path

import pytest

import kvxferd
from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Reason

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "kvxferd"


def imports_of(room):
    for path in (PACKAGE / room).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("room", "forbidden"),
    [
        ("_core", r"kvxferd\.(?!_core)|(socket|threading|time|asyncio|os|torch)\b"),
        ("_devices", r"kvxferd\.(_client|_daemon|_cli\b|engines)"),
        ("_client", r"kvxferd\.(_daemon|_cli\b|engines)"),
        ("_daemon", r"kvxferd\.(_client|_cli\b|engines)|torch|numpy"),
        ("", r"pickle|multiprocessing"),
    ],
)
def test_imports_point_one_way(room, forbidden):
    found = list(imports_of(room))
    assert found
    assert [name for name in found if re.match(forbidden, name)] == []


def public(names):
    return {name for name in names if not name.startswith("_")}


def named(body):
    constants = {node.target.id: node for node in body if isinstance(node, ast.AnnAssign)}
    return constants | {node.name: node for node in body if hasattr(node, "name")}


def test_the_stub_lists_what_the_extension_has():
    stub = named(ast.parse((PACKAGE / "_native.pyi").read_text()).body)
    assert set(stub) == public(dir(_native))
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef):
            assert public(named(node.body)) == public(dir(getattr(_native, name))) - {
                "name",
                "value",
            }
    assert limits.LAYERS_MAX == _native.LAYERS_MAX


def test_the_manual_covers_every_public_name_and_reason():
    manual = (ROOT / "docs/client.md").read_text()
    assert [name for name in kvxferd.__all__ if name not in manual] == []
    manual = (ROOT / "docs/reliability.md").read_text()
    assert [reason for reason in Reason if f"| `{reason.value}` |" not in manual] == []
